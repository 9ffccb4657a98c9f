"""The lab: a switch with no uplink, a laptop, and nodes n1, n2 and so on that run sshd."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import tomlkit

from tests.lab.machine import GATEWAY, PATH, REPO, UNSHARE, USERS, Machine, run, start_namespace
from tests.lab.modes import copy_for_all, is_open, open_to_all

# The install that the laptop runs. `make test` points it at one that has neither Ray nor torch.
CONTROL = Path(os.environ.get("CLUSTERCTL_TEST_INSTALL", sys.prefix)).absolute()
HUB = Path(
    os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME", "~/.cache/huggingface"), "hub")
).expanduser()
# What the laptop sees of the checkout.
COPIED = ("clusterctl", "playbooks", "examples", "tests", "ppo.toml", "inventory.toml")

_SWITCH = f"""
ip link set lo up
for net in net0 net1; do ip link add $net type bridge; ip link set $net up; done
ip addr add {GATEWAY}/24 dev net0
nft -f - <<END
table ip lab {{
  counter outside {{}}
  chain arrive {{
    type filter hook prerouting priority 0;
    udp dport 53 counter name outside reject
    ip daddr != 198.18.0.0/23 counter name outside reject
  }}
}}
END
"""


def why_not():
    """What keeps this machine from holding a lab, or None."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the lab needs Linux and root, to make namespaces; run `sudo make test`"
    if missing := [tool for tool in ("sshd", "ssh", "ip", "nft", "ps") if not shutil.which(tool, path=PATH)]:
        return f"the lab needs {', '.join(missing)}; run `make system-packages`"
    if run([*UNSHARE, "true"], check=False).returncode:
        return "the lab needs namespaces, which this container does not allow"
    if not is_open(base := base_of(Path(sys.prefix))):
        return f"the lab's users cannot run this Python; run `chmod -R go+rX {base}`"
    return None


def base_of(environment):
    """The Python installation under a virtual environment."""
    return (environment / "bin/python").resolve().parents[1]


@functools.cache
def _open_environment(environment):
    if environment and (environment / "pyvenv.cfg").exists():
        open_to_all(environment)


class Lab:
    """Users ada and bob log in from the laptop by key, and know every host key.

    No disk is shared but /mnt/shared (`lab.shared`), which only tests of shared storage use, and the
    read-only model cache. `programs` are further folders that all machines can read. With `runtime=None` the
    nodes have nothing but the system's python3.
    """

    def __init__(
        self,
        hosts=3,
        runtime=Path(sys.prefix),
        shared_home=False,
        control=CONTROL,
        control_on_nodes=False,
        programs=(),
    ):
        os.umask(0o022)
        self.control, self.control_on_nodes = control, control_on_nodes
        self.runtime, self.shared_home = runtime and Path(runtime).absolute(), shared_home
        self.programs = programs
        self._disks = []
        self.root = Path(tempfile.mkdtemp(prefix="clusterctl-lab-", dir="/var/tmp"))
        self.shared = self.root / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o1777)
        (self.root / "checkout").mkdir()
        self._checkout = [copy_for_all(REPO / name, self.root / "checkout") for name in COPIED]
        for environment in (self.control, self.runtime):
            _open_environment(environment)
        self.process, self.pid = start_namespace([*UNSHARE, "sh", "-c", "echo ready; exec cat"])
        self.switch(_SWITCH)
        self.laptop = Machine(self, "laptop", 2, is_node=False)
        self.hosts = {f"n{i}": Machine(self, f"n{i}", 10 + i) for i in range(1, hosts + 1)}
        self.home = self.laptop.home
        self._hand_out_keys()
        for machine in [self.laptop, *self.hosts.values()]:
            machine.power_on()
        self.inventory()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=120)  # ends the outermost namespace, and so all in it
        for machine in [self.laptop, *self.hosts.values()]:
            if machine.process:
                machine.process.communicate(timeout=60)
        shutil.rmtree(self.root, ignore_errors=True)

    def __getitem__(self, name):
        return self.hosts[name]

    def binds(self, machine):
        """What a machine sees of ours: (source, target, read-only)."""
        controls = self.control_on_nodes or not machine.is_node
        environments = [self.control, self.runtime] if controls else [self.runtime]
        folders = [path for found in environments if found for path in (base_of(found), found)]
        seen = [(folder, folder, True) for folder in dict.fromkeys(folders) if folder != Path("/usr")]
        seen += [(folder, folder, True) for folder in self.programs]
        if controls and self.control == CONTROL:
            seen += [(copy, REPO / copy.name, True) for copy in self._checkout]
        seen += [(entry, f"/mnt/hub/{entry.name}", True) for entry in HUB.glob("[!.]*") if is_open(entry)]
        return [*seen, *self._disks, (self.shared, "/mnt/shared", False)]

    def add_shared_disk(self, target, size):
        """Reboot the nodes with a small disk in common at `target`. Returns its path for the test."""
        disk = Path(tempfile.mkdtemp(dir=self.root))
        run(
            ["nsenter", "-t", self.pid, "--mount", "mount", "-t", "tmpfs", "-o", f"size={size}", "disk", disk]
        )
        self._disks.append((disk, target, False))
        for node in self.hosts.values():
            node.power_off()
            node.power_on()
        return Path(f"/proc/{self.pid}/root{disk}")

    def _hand_out_keys(self):
        names = "".join(f"{node.ssh_ip} {name}\n" for name, node in self.hosts.items())
        self.laptop.write_etc("hosts", f"127.0.0.1 localhost\n127.0.1.1 laptop\n{names}")
        known = "".join(f"{name},{node.ssh_ip} {node.host_key}\n" for name, node in self.hosts.items())
        for user in USERS:
            key = self.root / f"{user}-key"
            run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
            self.laptop.write(".ssh/id_ed25519", key.read_text(), user=user)
            self.laptop.write(".ssh/known_hosts", known, user=user)
            for node in self.hosts.values():
                node.write(".ssh/authorized_keys", key.with_suffix(".pub").read_text(), user=user)

    def switch(self, script):
        return run(["nsenter", "-t", self.pid, "--net", "sh", "-ec", script], env={"PATH": PATH})

    def packets_to_outside(self):
        """Those bound for any address beyond the lab, and all name look-ups."""
        counters = json.loads(self.switch("nft -j list counter ip lab outside").stdout)["nftables"]
        return counters[-1]["counter"]["packets"]

    def inventory(self, names=None, file="inventory.toml", user="ada", **tables):
        """Write an inventory on the laptop. `tables` are merged into it, and None removes a key."""
        nodes = {
            name: {"ip": self[name].ip, "cpus": 2, "object_store_memory": "200MiB"}
            for name in names or self.hosts
        }
        document = {
            "cluster": {"name": "lab"},
            "runtime": {"python": f"{self.runtime}/bin/python"} if self.runtime else {},
            "env": {"HF_HUB_CACHE": "/mnt/hub", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            "nodes": nodes,
        }
        self.write(file, merged(document, tables), user=user)

    def write(self, name, content, user="ada"):
        """A file in the home folder on the laptop, where commands run. A dict is written as TOML."""
        text = tomlkit.dumps(content) if isinstance(content, dict) else content
        return self.laptop.write(name, text, 0o644, user)

    def argv(self, *arguments, user="ada", env=None, on=None):
        return (on or self.laptop).argv(self.control / "bin/clusterctl", *arguments, user=user, env=env)

    def run(self, *arguments, code=0, user="ada", env=None, on=None, timeout=600):
        """Run clusterctl on the laptop, with no terminal. `.output` is stdout and stderr together."""
        done = run(self.argv(*arguments, user=user, env=env, on=on), check=False, timeout=timeout)
        done.output = done.stdout + done.stderr
        assert code is None or done.returncode == code, (
            f"clusterctl {arguments}: {done.returncode}\n{done.output}"
        )
        assert str(self.control) + '/bin/clusterctl", line' not in done.stderr, (
            done.stderr
        )  # a traceback of ours
        return done

    def json(self, verb, *arguments, **options):
        return json.loads(self.run(verb, "--json", *arguments, **options).stdout)

    def start(self, *arguments, **options):
        """clusterctl in the background."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(self.argv(*arguments, **options), text=True, start_new_session=True, **pipes)

    def interrupt(self, process, number=signal.SIGINT):
        """Signal the clusterctl that `start` began, and return its output."""
        for pid in run(["ps", "-o", "pid=", "--ppid", process.pid], check=False).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), number)
        return process.communicate(timeout=60)[0]

    def run_dir(self, run_id, cluster="lab"):
        """A run's folder on n1, as a path that the test can read."""
        return self["n1"].home / ".clusterctl" / cluster / "runs" / run_id


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result
