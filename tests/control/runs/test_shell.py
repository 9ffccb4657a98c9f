"""`shell`, on nodes whose GPUs are Ray's and a stand-in driver's."""

import fcntl
import json
import os
import random
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from pathlib import Path

import pytest

from clusterctl.control.runs import shell
from clusterctl.errors import BadInput, Error
from clusterctl.node.agent import tunnel
from tests.control.runs.kit import await_whole, listed, pids, restart_head, submit
from tests.lab import vendors
from tests.lab.lab import base_of
from tests.lab.machine import until
from tests.node.test_containers import IMAGE, OWN_DEV

DAEMON = "setsid nohup sleep 98765 >/dev/null 2>&1 &"
HOLD = f"{DAEMON} trap '' TERM HUP INT; echo holding; sleep 98765"


@pytest.mark.parametrize("text", ["", "0", "65536", "80:", "a", "1:2:3", "-1", "\u0663"])
def test_a_bad_port_is_refused(text):
    with pytest.raises(BadInput, match="write it like 8888"), shell.listen([text]):
        pass


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Error, match="as in -L PORT:8888"):
        shell.listen([f"{taken.getsockname()[1]}:8888"]).__enter__()


def test_the_tunnel_holds_back_a_writer_whose_reader_is_slow_and_loses_nothing():
    wires, ends = socket.socketpair(), []
    for wire in wires:
        through, (ours, theirs) = tunnel.Tunnel(wire.makefile("rb").read, wire.sendall), socket.socketpair()
        through.carry(1, theirs)
        ends.append((through, ours))
    for through, _ in ends:
        threading.Thread(target=through.run, args=(print,), daemon=True).start()
    (_, writer), (_, reader) = ends
    data, sent = memoryview(random.Random(0).randbytes(32 << 20)), 0
    while sent < len(data) and select.select([], [writer], [], 0.3)[1]:
        sent += writer.send(data[sent:], socket.MSG_DONTWAIT)
    assert sent < 8 << 20
    threading.Thread(target=lambda: (writer.sendall(data[sent:]), writer.close()), daemon=True).start()
    reader.settimeout(60)
    assert reader.makefile("rb").read() == data
    for wire in wires:
        wire.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def gpus(make_module_lab):
    """n2 has the GPUs 1 and 2 of three. Its sshd forwards no port, and allows no terminal."""
    lab = make_module_lab(2)
    vendors.nvidia(lab["n2"], [vendors.H100] * 3)
    lab["n2"].sshd("AllowTcpForwarding no", "PermitTTY no")
    lab.inventory(nodes={"n1": {"gpus": 0}, "n2": {"gpus": [1, 2]}}, env={"TEXT": "it's $here"})
    lab.run("up")
    return lab


class Terminal:
    def __init__(self, lab, *arguments):
        self.pty, self.end = os.openpty()
        self.resize(31, 97)
        self.mode, self.seen = termios.tcgetattr(self.end), ""
        self.process = subprocess.Popen(
            lab.argv("shell", *arguments, env={"TERM": "xterm"}),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.end),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self.pty, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, text, typed=""):
        os.write(self.pty, typed.encode())
        while text not in self.seen:
            assert select.select([self.pty], [], [], 180)[0], f"no {text!r} in {self.seen!r}"
            self.seen += os.read(self.pty, 1 << 16).decode(errors="replace")
        before, _, self.seen = self.seen.partition(text)
        print(before + text, end="")


def holder(lab, *options):
    process = lab.start("shell", *options, "--", HOLD)
    assert "holding\n" in iter(process.stdout.readline, "")
    return process, [*listed(lab)][-1]


def ended(lab, run_id):
    run = until(lambda: (run := listed(lab)[run_id])["ended"] and run, 240, "the end of the run")
    assert not any(pids(node, "98765") for node in lab.hosts.values())
    return run


@pytest.mark.slow
def test_a_terminal_has_its_gpu_its_size_ctrl_c_and_a_port(gpus):
    gpus["n2"].write(".bashrc", '[ -n "$PS1" ] && export CUDA_VISIBLE_DEVICES=0 PATH=/usr/bin:$PATH\n')
    gpus["n2"].write("page.txt", "from the node")
    terminal = Terminal(gpus, "--gpus", "2", "-L", "9000:8888")
    terminal.expect("(clusterctl) ")
    shown = 'echo $(hostname) $(stty size) $TERM "$TEXT" $(command -v python) $PWD\r'
    terminal.expect(f"n2 31 97 xterm it's $here {gpus.runtime}/bin/python /home/ada", shown)
    terminal.expect("gpus 1 2", "echo gpus $(echo $CUDA_VISIBLE_DEVICES | tr , '\\n' | sort)\r")
    terminal.resize(40, 120)
    terminal.expect("is 2", "until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo is $((1 + 1))\r")
    get = (
        "python3 -c \"import urllib.request as u; print(u.urlopen('http://127.0.0.1:9000/page.txt').read())\""
    )
    assert gpus.laptop.sh(get, check=False).returncode
    terminal.expect("Serving HTTP", "python -m http.server --bind 127.0.0.1 8888\r")
    assert "from the node" in gpus.laptop.sh(get).stdout
    terminal.expect("Keyboard interrupt", "\x03")
    terminal.expect("(clusterctl) ")
    terminal.expect("exit\r\n", f"{DAEMON} exit 3\r")
    assert terminal.process.wait(180) == 3
    assert termios.tcgetattr(terminal.end) == terminal.mode
    assert ended(gpus, [*listed(gpus)][-1])["status"] == "SUCCEEDED"


@pytest.mark.slow
def test_without_a_terminal_the_streams_and_the_status_are_the_commands(gpus):
    assert "use one of n1, n2" in gpus.run("shell", "--node", "n9", code=2).stderr
    assert "--gpus is 1, but n1 has 0" in gpus.run("shell", "--node", "n1", "--gpus", "1", code=2).stderr
    earlier = submit(gpus, "echo a job")["id"]
    data = random.Random(1).randbytes(5 << 20)
    command = 'cat; echo "sees [${CUDA_VISIBLE_DEVICES-all}]" > /dev/stderr; test -d "$TMUX_TMPDIR" && exit 7'
    argv = gpus.argv("shell", "--gpus", "0", "--", command)
    done = subprocess.run(argv, input=data, capture_output=True, timeout=300)
    assert (done.returncode, done.stdout == data) == (7, True), done.stderr
    assert b"sees []\n" in done.stderr
    run = [*listed(gpus).values()][-1]
    assert (run["status"], run["message"]) == ("FAILED", "the shell's command ended with status 7")
    assert gpus.json("stop", "last")["id"] == earlier
    assert "was a shell" in gpus.run("submit", "--resume", run["id"], code=2).stderr


@pytest.mark.slow
def test_a_shell_waits_its_turn_and_ends_with_its_laptop_or_by_stop(gpus):
    first, first_id = holder(gpus, "--gpus", "2")
    second = gpus.start("shell", "--", HOLD)
    assert any(first_id in line for line in iter(second.stdout.readline, "") if line.startswith("QUEUED"))
    gpus.interrupt(first, signal.SIGKILL)
    assert "holding\n" in iter(second.stdout.readline, "")
    assert listed(gpus)[first_id]["message"] == "the shell's connection ended"
    assert len(pids(gpus["n2"], "sleep 98765")) == 2  # the second's
    second_id = gpus.json("stop", "shell")["id"]
    assert f"{second_id} STOPPED" in second.communicate(timeout=180)[0] and second.returncode == 1
    assert ended(gpus, second_id)["status"] == "STOPPED"


@pytest.mark.slow
def test_a_shell_ends_when_the_network_goes_silent(gpus):
    process, run_id = holder(gpus)
    rule = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }"
    gpus["n2"].sh(f"nft '{rule}; add rule ip cut in ip saddr {gpus.laptop.ssh_ip} drop'", user="root")
    try:
        assert ended(gpus, run_id)["message"] == "the shell's connection ended"
        assert "the shell's connection ended" in process.communicate(timeout=180)[0]
        assert process.returncode == 1
    finally:
        gpus["n2"].sh("nft delete table ip cut", user="root")


@pytest.mark.slow
def test_a_shell_is_not_started_again_with_the_head_and_ends_with_down(gpus):
    process, run_id = holder(gpus)
    restart_head(gpus)
    await_whole(gpus)
    assert ended(gpus, run_id)["submission"] == run_id
    assert process.wait(180) != 0
    process, run_id = holder(gpus)
    gpus.run("down", "--force")
    assert ended(gpus, run_id)["status"] == "STOPPED"
    assert process.wait(180) != 0


@pytest.mark.slow
def test_a_shell_is_inside_the_container(make_lab):
    if not shutil.which("podman"):
        pytest.skip("needs podman; run `make system-packages`")
    lab = make_lab(1)
    lab["n1"].sh(OWN_DEV + "mount -t tmpfs -o mode=755 none /sys/fs/cgroup", user="root")
    lab["n1"].sh(IMAGE)
    mounts = [f"{path}:ro" for path in {"/usr", sys.prefix, str(base_of(Path(sys.prefix)))}]
    lab.inventory(runtime={"image": "localhost/tiny", "mounts": mounts})
    lab.run("up")
    terminal = Terminal(lab, "--", "echo $(cat /etc/marker) $FROM_IMAGE $(stty size)")
    terminal.expect("inside kept 31 97")
    assert terminal.process.wait(180) == 0
    done = lab.run("shell", "--json", "--", "no-such-program", "x", code=127)
    assert json.loads(done.stdout)["exit_status"] == 127 and "not found" in done.stderr
