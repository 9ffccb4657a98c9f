"""One machine of the lab, with its own network, processes, /home, /tmp and /dev/shm."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

REPO = Path(__file__).parents[2]
USERS = {"ada": 41000, "bob": 41001}
PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
GATEWAY = "198.18.0.1"
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount", "--mount-proc"]


def run(command, check=True, timeout=300, **options):
    options.setdefault("input", "")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, f"{command[-6:]}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def until(condition, seconds=60, what=""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {what or condition}"
        time.sleep(0.1)
    return result


def start_namespace(command):
    """Returns the process, and the PID of the namespace's first process. It ends when we do."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, start_new_session=True, **pipes)
    assert process.stdout.readline() == b"ready\n", process.communicate(timeout=30)[0].decode()
    pid = process.pid
    while children := run(["ps", "-o", "pid=", "--ppid", pid], check=False).stdout.split():
        pid = int(children[0])
    return process, pid


class Machine:
    """eth0 is the management network. Nodes also have ib0, ten times as fast, which the laptop cannot see."""

    def __init__(self, lab, name, number, is_node=True):
        self.lab, self.name, self.number, self.is_node = lab, name, number, is_node
        self.ssh_ip, self.ip = f"198.18.0.{number}", f"198.18.1.{number}"
        self.disk = lab.root / name
        self.homes = lab.root / "homes" if is_node and lab.shared_home else self.disk / "home"
        self.home = self.homes / "ada"
        self.process = self.pid = self._sshd = None
        self.sshd_program, self.sshd_options = "/usr/sbin/sshd", []
        self._boots = 0
        for folder in ("etc", "tmp", "bin"):
            (self.disk / folder).mkdir(parents=True)
        for user, uid in USERS.items():
            (self.homes / user).mkdir(parents=True, exist_ok=True)
            os.chown(self.homes / user, uid, uid)
        self.write_etc("hosts", f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        self.write_etc("resolv.conf", f"nameserver {GATEWAY}\noptions timeout:1 attempts:1\n")
        self.write_etc("group", "root:x:0:\n" + "".join(f"{u}:x:{uid}:\n" for u, uid in USERS.items()))
        self.set_login()
        self.new_host_key()

    def write_etc(self, name, text):
        (self.disk / "etc" / name).write_text(text)

    def set_login(self, shell="/bin/bash", password_hash="*"):
        system = "root:x:0:0::/root:/bin/bash\nsshd:x:100:65534::/run/sshd:/bin/false\n"
        users = "".join(f"{user}:x:{uid}:{uid}::/home/{user}:{shell}\n" for user, uid in USERS.items())
        self.write_etc("passwd", system + users)
        self.write_etc(
            "shadow", "root:*:19000::::::\n" + "".join(f"{u}:{password_hash}:19000::::::\n" for u in USERS)
        )

    def new_host_key(self):
        key = self.disk / "etc/host_key"
        key.unlink(missing_ok=True)
        run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
        self.host_key = key.with_suffix(".pub").read_text().strip()

    def write(self, path, text, mode=0o600, user="ada"):
        """A file in the user's home."""
        file = self.homes / user / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        file.chmod(mode)
        for made in [file, *file.parents[: len(Path(path).parts) - 1]]:
            os.chown(made, USERS[user], USERS[user])
        return file

    def install(self, name, script):
        """A program in /usr/local/bin: a stand-in for a vendor's tool."""
        (self.disk / "bin" / name).write_text(script)
        (self.disk / "bin" / name).chmod(0o755)

    def power_on(self):
        shutil.rmtree(self.disk / "tmp")
        (self.disk / "tmp").mkdir()
        (self.disk / "tmp").chmod(0o1777)
        binds = [(self.disk / "tmp", "/tmp", False), (self.homes, "/home", False)]
        binds += [(self.disk / "bin", "/usr/local/bin", False), (self.disk / "etc", "/mnt/etc", False)]
        etc = ("hosts", "resolv.conf", "passwd", "group", "shadow")
        binds += [(self.disk / "etc" / name, f"/etc/{name}", False) for name in etc]
        binds += self.lab.binds(self)
        plan = json.dumps({"name": self.name, "binds": binds, "hidden": [REPO]}, default=str)
        boot = [sys.executable, "-IS", str(Path(__file__).with_name("boot.py")), plan]
        inside_lab = ["nsenter", "-t", str(self.lab.pid), "--net", "--pid", "--mount"]
        self.process, self.pid = start_namespace([*inside_lab, *UNSHARE, "--uts", "--ipc", *boot])
        self._plug_in()
        if self.is_node:
            self.sshd(*self.sshd_options)

    def _plug_in(self):
        self._boots += 1
        cards = [("eth0", 0, self.ssh_ip, 1000), ("ib0", 1, self.ip, 10000)][: 1 + self.is_node]
        script = ["echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6 || true", "ip link set lo up"]
        for card, net, ip, speed in cards:
            port = f"v{net}-{self.number}-{self._boots}"
            mac = f"02:00:00:00:{net:02x}:{self.number:02x}"  # the same after a reboot, as on a real card
            self.lab.switch(
                f"ip link add {port} type veth peer name {card} address {mac} netns {self.pid}"
                f" && ip link set {port} master net{net} up"
            )
            script += [f"ip addr add {ip}/24 dev {card}", f"ip link set {card} up"]
            script += [f"echo {speed} > /run/{card}", f"mount --bind /run/{card} /sys/class/net/{card}/speed"]
        script += [f"ip route add default via {GATEWAY}", "ip link add docker0 type bridge"]
        script += ["ip addr add 198.19.0.1/24 dev docker0", "ip link set docker0 up"]
        self.sh(" && ".join(f"{{ {line}; }}" for line in script), user="root")
        # An ARP query that a peer began while this machine was off would fail its next connection too.
        forget = f"ip neigh flush to {self.ssh_ip} && ip neigh flush to {self.ip}"
        for peer in [self.lab.laptop, *self.lab.hosts.values()] if self._boots > 1 else []:
            if peer.pid:
                peer.sh(forget, user="root")

    def power_off(self):
        if self.process:
            for net in range(1 + self.is_node):  # first, so that no peer is told of the end
                self.lab.switch(f"ip link del v{net}-{self.number}-{self._boots}")
            os.kill(self.pid, signal.SIGKILL)
            self.process.communicate(timeout=60)
            self.process = self.pid = self._sshd = None

    def sshd(self, *options):
        """Start sshd anew with these lines of configuration. Open sessions go on."""
        self.stop_sshd()
        self.sshd_options = list(options)
        base = [
            "HostKey /mnt/etc/host_key",
            "PidFile /run/sshd.pid",
            "UsePAM no",
            "PasswordAuthentication no",
        ]
        base += ["KbdInteractiveAuthentication no", "MaxStartups 100"]
        self.write_etc("sshd_config", "\n".join([*options, *base, ""]))
        self.sh(f"{self.sshd_program} -f /mnt/etc/sshd_config -E /mnt/etc/sshd.log", user="root")
        self._sshd = until(lambda: self.sh("cat /run/sshd.pid", check=False).stdout.strip(), 20, "sshd")

    def stop_sshd(self):
        if self._sshd:
            self.sh(
                f"kill {self._sshd}; while [ -e /proc/{self._sshd} ]; do sleep 0.02; done",
                user="root",
                timeout=20,
            )
            self._sshd = None

    def argv(self, *command, user="ada", env=None):
        """What runs `command` on this machine, in the user's home."""
        home = "/" if user == "root" else f"/home/{user}"
        variables = {"PATH": PATH, "HOME": home, "USER": user, "LANG": "C.UTF-8"} | (env or {})
        uid = USERS.get(user, 0)
        enter = [
            "nsenter",
            "-t",
            self.pid,
            "--net",
            "--pid",
            "--mount",
            "--uts",
            "--ipc",
            "-S",
            uid,
            "-G",
            uid,
        ]
        return list(
            map(
                str,
                [
                    *enter,
                    "env",
                    "--default-signal",
                    "-i",
                    "-C",
                    home,
                    *(f"{k}={v}" for k, v in variables.items()),
                    *command,
                ],
            )
        )

    def sh(self, script, user="ada", env=None, **options):
        done = run(self.argv("bash", "-c", script, user=user, env=env), **options)
        if user == "root" and "mount " in script:
            self._uncover_programs()
        return done

    def _uncover_programs(self):
        """Bring back the runtime and all else of the clone that a mount has covered, wherever it lies."""
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        answer = self.process.stdout.readline()
        assert answer == b"ready\n", (answer + self.process.stdout.read()).decode()

    def processes(self, user="ada"):
        """The command line of each of the user's processes by PID, less SSH's own."""
        lines = self.sh(f"ps -ww -u {user} -o pid=,stat=,args=", user="root", check=False).stdout.splitlines()
        rows = (line.split(None, 2) for line in lines)
        return {int(pid): args for pid, stat, args in rows if stat[0] != "Z" and not args.startswith("sshd")}

    def leftovers(self, user="ada"):
        """The processes that outlast a command. Its agent gets a moment to see that the session has ended."""
        until(lambda: "sys.stdin.buffer.read(" not in str(self.processes(user)), 10, "the agent ends")
        return self.processes(user)

    def sent(self, card):
        return int(self.sh(f"cat /sys/class/net/{card}/statistics/tx_bytes").stdout)
