"""No value of a job is on a command line, which every account on a host can read."""

import base64
import contextlib
import os
import re
import threading
from pathlib import Path

import pytest

from tests.control.runs import kit
from tests.control.runtimes.kit import wheel
from tests.lab.machine import until

HUSH = "hush4711"
VALUE = f"{HUSH} $HOME ${{UNSET}} 'é\""
DRIVER = """
import os, ray
ray.init(log_to_driver=False, logging_level="error")
read = ray.remote(lambda: os.environ["WORD"])
own = read.options(runtime_env={"env_vars": {"WORD": "its own"}})
print(*ray.get([read.remote(), own.remote()]), sep="\\n")
"""


@contextlib.contextmanager
def sampled(lab):
    """Yields the set of the command lines seen on the lab's hosts and its laptop during the block."""
    seen, done = set(), threading.Event()
    processes = f"/proc/{lab.pid}/root/proc"

    def sample():
        while not done.wait(0.03):
            for pid in filter(str.isdigit, os.listdir(processes)):  # noqa: PTH208
                with contextlib.suppress(OSError):
                    seen.add(Path(processes, pid, "cmdline").read_text(errors="replace").replace("\0", " "))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def leaks(seen):
    def decoded(line):
        pieces = re.findall("[A-Za-z0-9+/]{40,}", line)
        return str([base64.b64decode(piece[: len(piece) // 4 * 4]) for piece in pieces])

    assert any("--serialized-runtime-env-context" in line for line in seen)
    assert any("bin/clusterctl submit" in line for line in seen)
    return [line for line in seen if HUSH in line + decoded(line)]


def log_of(lab, run_id):
    log = lab["n1"].disk / "tmp/scratch/runs" / run_id / "log.txt"
    return log.read_text() if log.exists() else ""


def submit(lab, command, *options, **keys):
    lab.write("job.toml", {"engine": "command", "command": command} | keys)
    return lab.json("submit", "job.toml", *options)


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(2)
    lab.inventory(nodes={name: {"data_dir": "/tmp/scratch"} for name in lab.hosts})
    lab.run("up")
    return lab


def test_a_command_and_its_workers_get_values_that_no_other_account_can_read(lab):
    lab.write("code/driver.py", DRIVER)
    command = f'echo {HUSH}; echo "$WORD" | tee $CLUSTERCTL_RUN_DIR/result; python driver.py; '
    command += kit.gate("seen")
    keys = {"env": {"WORD": VALUE}, "working_dir": "code", "driver": {"labels": {"clusterctl/node": "n2"}}}
    with sampled(lab) as seen:
        run_id = submit(lab, command, "--no-wait", **keys)["id"]
        until(lambda: "its own" in log_of(lab, run_id), 120)
    assert log_of(lab, run_id).splitlines() == [HUSH, VALUE, VALUE, "its own"]
    assert any("clusterctl.runner.launch.place" in line for line in seen) and not leaks(seen)
    search = f"grep -rlsD skip {HUSH} /tmp /dev/shm /home/ada"
    for node in lab.hosts.values():
        assert node.sh(search, check=False).stdout and not node.sh(search, "bob", check=False).stdout
    kit.open_gate(lab, "seen")
    assert not any(lab["n1"].disk.glob("tmp/scratch/runs/*/code/.clusterctl*"))


@pytest.mark.slow
def test_the_built_in_trainer_shows_none(lab):
    from tests.trainer import tiny

    job = tiny.save_task(lab.shared / HUSH / "task", f"/mnt/shared/{HUSH}/task")
    (lab.shared / HUSH / "task/reward.py").write_text("import os\nos.environ['WORD']\n" + tiny.REWARD)
    job["train"]["steps"] = 1
    lab.write("job.toml", job | {"env": {"WORD": VALUE}, "placement": {"learners": 1}})
    with sampled(lab) as seen:
        assert lab.json("submit", "job.toml")["status"] == "SUCCEEDED"
    assert any("clusterctl.rewards.worker" in line for line in seen) and not leaks(seen)


@pytest.mark.slow
def test_pip_and_a_revived_run_get_them_too(lab):
    wheel(lab.shared / HUSH, "private_helper")
    env = {"WORD": VALUE, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"/mnt/shared/{HUSH}"}
    command = f'python -c "import private_helper" && echo "$WORD $CLUSTERCTL_START"; {kit.gate("revived")}'
    with sampled(lab) as seen:
        run_id = submit(lab, command, "--no-wait", pip=["private_helper"], env=env)["id"]
        until(lambda: f"{VALUE} fresh" in log_of(lab, run_id), 180)
        kit.restart_head(lab)
        until(lambda: f"{VALUE} retry" in log_of(lab, run_id), 180)
        kit.open_gate(lab, "revived")
    assert not leaks(seen)
