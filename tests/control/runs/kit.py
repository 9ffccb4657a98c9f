"""Helpers for the lab tests that submit runs, wait for them and disturb the head."""

import contextlib
import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.lab import REPO
from tests.lab.machine import run, until

RELEASE = "6533e13"  # the commit whose running cluster `up` must take over


def submit(lab, command, *options, code=0, env=None, **keys):
    lab.write("job.toml", {"engine": "command", "command": command} | keys)
    return lab.json("submit", "job.toml", *options, code=code, env=env)


def listed(lab):
    return {run["id"]: run for run in lab.json("jobs")["jobs"]}


def gate(name):
    """Shell text that waits until the test calls `open_gate`."""
    return f"until [ -e /mnt/shared/{name} ]; do sleep 0.1; done"


def open_gate(lab, name):
    (lab.shared / name).touch()


def await_log(lab, run_id, text):
    log = lab.run_dir(run_id) / "log.txt"
    until(lambda: log.exists() and text in log.read_text(), 180, f"{text!r} in the log")


def pids(node, text):
    return [pid for pid, command in node.processes().items() if text in command]


def send(node, signal, numbers):
    node.sh(f"kill -{signal} {' '.join(map(str, numbers))}", check=False)


def runners(lab):
    return [pid for pid, command in lab["n1"].processes().items() if command.endswith("-m clusterctl.runner")]


def restart_head(lab):
    """Kills Ray's GCS server, and waits until it is restarted. Workers may not have joined yet."""
    old = pids(lab["n1"], "gcs_server --")
    send(lab["n1"], "KILL", old)
    until(lambda: pids(lab["n1"], "gcs_server --") not in ([], old), 180, "a new head")


def await_whole(lab):
    until(lambda: lab.run("status", code=None).returncode == 0, 300, "a whole cluster")


def small_home(lab, size="64m"):
    """Put the head's /home on a disk of its own that outlasts a reboot. The head is rebooted for it."""
    head = lab["n1"]
    head.power_off()
    homes = head.homes
    old = head.disk / "old-home"
    script = f"cp -a {homes} {old} && mount -t tmpfs -o size={size} home {homes} && cp -a {old}/. {homes}"
    run(["nsenter", "-t", lab.pid, "--mount", "sh", "-c", script])
    head.power_on()
    head.home = Path(f"/proc/{lab.pid}/root{head.home}")


@contextlib.contextmanager
def full_disk(lab):
    """Fills the head's disk for the length of the block. Call `small_home` first."""
    filler = lab["n1"].home / "filler"
    fill(filler)
    try:
        yield
    finally:
        filler.unlink()


def fill(path):
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


def released(lab, commit=RELEASE):
    """Puts the released code on the laptop. Returns the variables with which `lab.run` runs it."""
    archive = subprocess.run(["git", "-C", REPO, "archive", commit, "clusterctl"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}; run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(lab.home / f"released-{commit}", filter="data")
    return {"PYTHONPATH": f"/home/ada/released-{commit}"}
