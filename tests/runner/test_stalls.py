"""What counts as progress, and what a stuck run's processes tell. Real processes, and no Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from clusterctl.control.runs.failures import first_cause
from clusterctl.node.host import procs
from clusterctl.node.jobs import stacks
from clusterctl.runner import startup
from clusterctl.runner.stalls import stack_report, watchdog
from clusterctl.runner.stalls.progress import Signs
from clusterctl.trainer.model.zero import wait_for_collective
from tests.lab import REPO
from tests.lab.machine import until

MARK = f"run-{os.urandom(4).hex()}"
READY = "import os, time; ready = lambda: print(os.getpid(), flush=True)\n"
PROGRAMS = {
    "sleeps": "def nap(): ready(); time.sleep(600)\nnap()",
    "spins": "ready()\nwhile True: pass",
    "warns": "import logging; ready()\nwhile True: logging.warning('again'); time.sleep(0.0001)",
    "works": "import ast, difflib, inspect; code = inspect.getsource(difflib); ready()\n"
    "while True: ast.unparse(ast.parse(code))",
    "keeps the GIL": "import ctypes\ndef native():\n  ready()\n"
    "  while True: ctypes.PyDLL(None).sleep(600)\nnative()",
    "forked": "def child(): ready(); time.sleep(600)\nos.wait() if os.fork() else child()",
    "frozen": "from clusterctl.node.jobs import stacks\n"
    "stacks.set_name('learner 3'); ready(); time.sleep(600)",
    "closed its files": "os.closerange(3, 99); own = [open(f'own{n}', 'w') for n in range(4)]\n"
    "ready(); time.sleep(600)",
}


def environment(*more):
    path = ":".join(map(str, [Path(startup.__file__).parent, REPO, *more]))
    return {"PYTHONPATH": path, procs.RUN_MARK: MARK}


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """One insisting sample of all the programs, and of one that is not Python."""
    folder = tmp_path_factory.mktemp("programs")
    options = {"env": environment(), "cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    started = {
        name: subprocess.Popen([sys.executable, "-c", READY + text], **options)
        for name, text in PROGRAMS.items()
    }
    started["shell"] = subprocess.Popen(["/bin/sh", "-c", "echo $$; exec /bin/sleep 600"], **options)
    try:
        pids = {name: int(process.stdout.readline()) for name, process in started.items()}
        os.kill(pids["frozen"], signal.SIGSTOP)
        until(lambda: ") T " in Path(f"/proc/{pids['frozen']}/stat").read_text())
        found = {one["pid"]: one for one in stacks.sample(MARK, insist=True)}
        assert [name for name, process in started.items() if process.poll() is not None] == []
        assert [file.stat().st_size for file in folder.iterdir()] == [0] * 4
    finally:
        procs.end(MARK, [None], mark=procs.RUN_MARK)
        for process in started.values():
            process.communicate()
    return {name: found[pid] for name, pid in pids.items()}


@pytest.mark.long
def test_each_python_gives_its_stack_and_none_is_harmed(sampled):
    for name, function in (("sleeps", "nap"), ("keeps the GIL", "native"), ("forked", "child")):
        [main] = sampled[name]["threads"]
        assert main.splitlines()[0].endswith(f" in {function}")
    assert sampled["shell"]["threads"] == sampled["closed its files"]["threads"] == []
    assert not [*Path("/tmp").glob(f"clusterctl-{MARK}*")]


@pytest.mark.parametrize("main", ['  File "train.py", line 5 in native\n', "  <no Python frame>\n"])
def test_the_answering_thread_is_left_out_before_its_first_frame_too(main):
    own = "  <no Python frame>\n", '  File "sitecustomize.py", line 43 in _answer\n'
    dump = "Thread 0x2 (most recent call first):\n{}\nCurrent thread 0x1 (most recent call first):\n{}"
    for stacks_of_its_own in (own[:1], own[1:], own):
        answers = "".join(dump.format(stack, main) for stack in stacks_of_its_own)
        assert [*stacks._threads(answers).values()] == [main]


def test_only_the_one_at_work_counts_as_working(sampled):
    assert [name for name, one in sampled.items() if one["working"]] == ["works"]


def test_a_frozen_rank_is_named_though_it_cannot_answer(sampled):
    samples = {"n1": [rank(0, GLOO, role="learner")], "n2": [sampled["frozen"]]}
    assert stack_report.blame(samples) == "the others wait for learner 3 on n2, stopped by a signal"


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WORD = 'mine'")
    command = [sys.executable, "-c", "import sitecustomize; print(sitecustomize.WORD)"]
    done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("mine\n", "")


GLOO = "torch/distributed/distributed_c10d.py", "all_reduce"
WAIT = "zero.py", wait_for_collective.__name__
ITEM, READ, IDLE = ("train.py", "loss"), ("data.py", "read"), ("ray/_private/worker.py", "main_loop")


def rank(number, frame, role="rank", pid=None, parent=1):
    threads = [f'  File "/x/{frame[0]}", line 7 in {frame[1]}\n'] if frame else []
    facts = {"pid": pid or 100 + number, "parent": parent, "state": "S", "command": "python"}
    return facts | {"name": f"{role} {number}", "threads": threads}


@pytest.mark.parametrize(
    ("frames", "said"),
    [
        ([GLOO, READ], "the others wait for rank 1 on n1, in read (data.py:7)"),
        ([WAIT, READ], "the others wait for rank 1 on n1, in read (data.py:7)"),
        ([ITEM, ITEM, READ, ITEM], "the others wait for rank 2 on n1, in read (data.py:7)"),
        ([IDLE, READ], "the others wait for rank 1 on n1, in read (data.py:7)"),
        ([IDLE, GLOO], "the others wait for rank 0 on n1, idle"),
        ([READ], "the job is stuck at rank 0 on n1, in read (data.py:7)"),
        ([GLOO, GLOO], "all active ranks wait in a collective, so a network link may be broken"),
        ([IDLE, IDLE], ""),
    ],
)
def test_the_rank_that_the_others_wait_for(frames, said):
    assert stack_report.blame({"n1": [rank(*pair) for pair in enumerate(frames)]}) == said


def test_a_ranks_shell_and_helpers_are_not_blamed():
    waiting = [rank(0, None, pid=10), rank(0, GLOO, pid=11, parent=10), rank(0, ITEM, pid=12, parent=11)]
    said = stack_report.blame({"n1": waiting, "n2": [rank(1, READ)]})
    assert said == "the others wait for rank 1 on n2, in read (data.py:7)"


@pytest.mark.parametrize(
    ("line", "for_a_command", "for_a_trainer"),
    [
        ("step {n} loss 0.5", True, False),
        ("Generating:  1{n}%|█   | 1{n}/100 [00:0{n}<01:00]", True, True),
        ("Generating:  10%|█   | 10/100 [00:0{n}<01:00]", False, False),
        ("2026-01-02 10:00:0{n},123 INFO throughput: 0.0 tokens/s", False, False),
        ("WARNING: rank 1 has been silent for {n} s", False, False),
        ("[W102 10:00:00.1 socket.cpp:1] try {n}", False, False),
        ("(raylet) /tmp is over 95% full, available space: {n}", False, False),
        ("top-1 error: 0.{n}", True, False),
        ("{{'test_error': {n}e-05}}", True, False),
        ("word error: {n}%", True, False),
        ("served {n} timeouts=0", True, False),
        ("file {n} errors 0 retries 0", True, False),
        ("copied {n} files, 0 warnings", True, False),
        ("done: {n}, waiting: 3, timeout rate 0.1", True, False),
        ("read waiting_room_{n}.wav", True, False),
        ("WARNING:root:step {n}", True, False),
        ("global_step={n} (1.2 s waiting for data)", True, False),
        ("served 7 timeouts={n}", False, False),
        ("retry={n} connecting to the database", False, False),
        ("step 7: request timed out, try {n}", False, False),
        ("HTTPError: 503 from the judge, request {n}", False, False),
        ("ConnectTimeout(connect timeout=30) number {n}", False, False),
        ("error: 1.{n} s without an answer", False, False),
        ("waiting: {n} s for the server", False, False),
        ("Retrying in {n}.5 seconds", False, False),
    ],
)
def test_which_output_is_progress(tmp_path, line, for_a_command, for_a_trainer):
    watches = Signs(tmp_path, any_output=True), Signs(tmp_path, any_output=False)
    for n in (1, 2):
        with (tmp_path / "log.txt").open("a") as log:
            print(line.format(n=n), file=log)
        found = [signs.in_folder() for signs in watches]
    assert found == [for_a_command, for_a_trainer]


def test_results_are_progress_and_the_runners_own_files_are_not(tmp_path):
    signs = Signs(tmp_path, any_output=True)
    counts = dict.fromkeys(("state.json", ".state.0", "stop", "stacks/1.txt", "wandb/a", "own.log"), False)
    for name, expected in (counts | {"metrics.jsonl": True, "checkpoints/a.partial/b": True}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
        assert (signs.in_folder(), signs.in_folder()) == (expected, False), name


def test_a_download_is_progress(tmp_path):
    signs = Signs(tmp_path, any_output=False)
    samples = ({"n2": [{"pid": 1, "working": False, "disk_bytes": count}]} for count in (0, 1 << 30, 1 << 30))
    assert [*map(signs.in_processes, samples)] == [False, True, False]


@pytest.mark.parametrize(
    ("engine", "stall", "limit"),
    [("verl", None, 1800), ("builtin", 0, 0), ("command", 5, 5), ("serve", 5, 0)],
)
def test_the_limit(engine, stall, limit):
    assert watchdog.limit_of({"job": {"engine": engine, "recovery": {"stall": stall}}}) == limit


def test_a_stall_is_no_cause_once_the_run_has_gone_on():
    stuck = "warning: stuck: no progress for 9 s"
    assert "recovery.stall" in first_cause([stuck]).advice
    assert first_cause([stuck, "note: it makes progress again", "KeyError: 1"]).line == "KeyError: 1"


def test_a_forked_child_has_one_thread():
    program = "import os; os.wait() if os.fork() else print(len(os.listdir('/proc/self/task')))"
    assert (
        subprocess.run([sys.executable, "-c", program], env=environment(), capture_output=True).stdout
        == b"1\n"
    )


def test_the_default_limit_outlasts_a_reward_that_may_be_slower():
    assert (
        watchdog.limit_of({"job": {"engine": "builtin", "recovery": {}, "reward": {"timeout": 3600}}}) == 7200
    )
