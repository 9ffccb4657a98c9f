"""Runs the programs of docs/python-api.md in the lab, unchanged."""

import re
import subprocess

import pexpect

from tests.lab.lab import CONTROL, REPO, merged
from tests.trainer import tiny

PAGE = (REPO / "docs/python-api.md").read_text()
SWEEP_SCRIPT, FABFILE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_script_sweeps_a_job_prints_its_scores_and_stops_the_cluster(make_lab):
    lab = make_lab(1)
    # In place of the demo: a tiny model and one step, on one CPU so that both runs go side by side.
    smaller = {"train": {"steps": 1}, "placement": {"cpus": 1}}
    lab.write("ppo.toml", merged(tiny.save_task(lab.shared, "/mnt/shared"), smaller))
    lab.write("script.py", SWEEP_SCRIPT)

    said = lab.laptop.sh(f"{CONTROL}/bin/python script.py").stdout

    run_ids = re.findall(r"^(\S+) SUCCEEDED \{.*1: [\d.]+\}$", said, re.MULTILINE)
    assert len(set(run_ids)) == 2, said
    assert lab["n1"].leftovers() == {}


def allow_sudo_and_sftp(node, password):
    hashed = subprocess.check_output(["openssl", "passwd", "-6", password], text=True).strip()
    node.set_login(password_hash=hashed)
    node.write_etc("sudoers", "Defaults !lecture, !syslog, timestamp_timeout=0\nada ALL=(ALL) ALL\n")
    node.sh("mount -t tmpfs none /var/lib/sudo && mount --bind /mnt/etc/sudoers /etc/sudoers", user="root")
    node.sshd("Subsystem sftp internal-sftp")


def test_the_fabfile_prepares_the_chosen_nodes(make_lab):
    lab = make_lab(2)
    nodes = {
        "gpu1": {"host": "n1", "labels": {"rack": "a"}},
        "gpu2": {"host": "n2", "labels": {"rack": "b"}},
    }
    lab.write("inventory.toml", {"nodes": nodes})
    for node in lab.hosts.values():
        allow_sudo_and_sftp(node, "sesame")
        # The nodes share these folders with the real machine, so each gets empty ones of its own.
        node.sh("mount -t tmpfs none /etc/sysctl.d && mount -t tmpfs none /var/log", user="root")
        node.sh(f"echo {node.name} > /var/log/dpkg.log", user="root")
    lab.write("fabfile.py", FABFILE)
    lab.write("tuning.conf", "vm.swappiness = 1\n")

    # The command is the one in the fabfile's comment, typed at a terminal.
    [arguments] = re.findall(r"# fab (.*)", FABFILE)
    program, *words = lab.laptop.argv(CONTROL / "bin/fab", *arguments.split())
    terminal = pexpect.spawn(program, words, encoding="utf-8", timeout=120)
    terminal.expect("password")
    terminal.sendline("sesame")
    said = terminal.read()
    assert terminal.wait() == 0, said

    assert lab["n1"].sh("cat /etc/sysctl.d/tuning.conf").stdout == "vm.swappiness = 1\n"
    assert lab["n2"].sh("ls /etc/sysctl.d").stdout == ""
    assert [log.read_text() for log in lab.home.glob("*/dpkg.log")] == ["n1\n"]
