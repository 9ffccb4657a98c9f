"""The state machine against a model, in seeded random orders of commands and faults.

Runners are real processes with a real `RunFolder`, on a real disk that can fill. A `sleep` is their head.
"""

import contextlib
import multiprocessing
import os
import random
import re
import signal
import subprocess
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest

from clusterctl.control.runs import lookup, runs, stopping
from clusterctl.control.runs.store import Store
from clusterctl.control.runs.target import Target
from clusterctl.errors import Error
from clusterctl.node import Refusal
from clusterctl.node.runs import run_state, run_storage, unfinished
from clusterctl.runner.record import folder as run_folder
from tests.control.runs.kit import fill
from tests.lab import REPO, why_not
from tests.lab.machine import start_namespace

LIVE = ("PENDING", "QUEUED", "RUNNING")


class LocalStore(Store):
    def __init__(self, root):
        self.root = str(root)

    def call(self, function, path, wait=None, **args):
        module, name = function.rsplit(".", 1)
        try:
            return getattr(import_module(f"clusterctl.node.{module}"), name)(f"{self.root}/{path}", **args)
        except Refusal as error:
            raise Error(str(error)) from None


def serve(pipe, spec, head, code):
    os.chdir(code)
    os.environ["CLUSTERCTL_MEMBER_OF"] = "lab"
    run_folder.boot.raylet, run_folder._versions = lambda: head, dict
    pipe.recv()
    try:
        folder = run_folder.RunFolder.take(spec)
    except (Refusal, OSError):
        return pipe.send(False)
    while True:
        pipe.send(True)
        method, args, keywords = pipe.recv()
        getattr(folder, method)(*args, **keywords)


class Runner:
    def __init__(self, spec, head, code):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, spec, head, code), daemon=True)
        self.process.start()
        self.submission, self.stalled = spec["submission"], False

    def answer(self):
        assert self.pipe.poll(60)
        return self.pipe.recv()

    def do(self, method, *args, **keywords):
        self.pipe.send((method, args, keywords))
        assert self.answer()

    def kill(self):
        self.process.kill()
        self.process.join()


@dataclass
class Expected:
    status: str = "PENDING"
    attempt: int = 1
    submission: str = ""
    runner: Runner | None = None
    stop: bool = False
    outcome: str | None = None
    was_success: bool = False  # and no result has changed since

    def lose_runner(self, otherwise):
        self.runner.kill()
        self.runner, self.status = None, self.outcome or ("STOPPED" if self.stop else otherwise)


class World:
    def __init__(self, disk, code, rng):
        self.root, self.filler, self.code, self.rng = disk / "runs", disk / "filler", code, rng
        self.target = Target(LocalStore(self.root), None, "lab")
        self.head = subprocess.Popen(["sleep", "9000"])
        self.model, self.serial = {}, 0

    def close(self):
        for run in self.model.values():
            if run.runner:
                run.runner.kill()
        self.head.kill()
        self.head.wait()

    def pick(self, wanted):
        names = [name for name, run in self.model.items() if wanted(run)]
        name = self.rng.choice(names) if names else None
        return name, self.model.get(name)

    def race(self, run_id, count, **changes):
        """Start runners at once. Returns the one that took the run, if any."""
        spec = dict.fromkeys(("asked", "command", "bundles", "after")) | {"settings": [], "set": []}
        spec |= {"id": run_id, "runs": str(self.root), "cluster": "lab", "readers": "owner"}
        spec |= {"job": {"name": "job", "secrets": []}} | changes
        rivals = []
        for _ in range(count):
            self.serial += 1
            rivals.append(Runner(spec | {"submission": f"{run_id}-{self.serial}"}, self.head.pid, self.code))
        for rival in rivals:
            rival.pipe.send(None)
        winners = [rival for rival in rivals if rival.answer()]
        assert len(winners) <= 1
        for loser in set(rivals) - set(winners):
            loser.kill()
        return winners[0] if winners else None

    def submit(self):
        run_id = f"run{self.serial}"
        if runner := self.race(run_id, 1):
            self.model[run_id] = Expected(submission=runner.submission, runner=runner)
        assert runner or self.filler.exists()

    def resume(self):
        name, run = self.pick(lambda run: True)
        if not run:
            return
        stale = self.rng.random() < 0.2
        runner = self.race(name, self.rng.choice([1, 3]), after="older" if stale else run.submission)
        allowed = run.status not in LIVE and not stale
        assert bool(runner) == allowed or (allowed and self.filler.exists())
        if runner:
            success = run.status == "SUCCEEDED"
            self.model[name] = Expected(
                "PENDING", run.attempt + 1, runner.submission, runner, was_success=success
            )

    def revive(self):
        name, run = self.pick(lambda run: True)
        if run:
            runner = self.race(name, self.rng.choice([1, 2]), after=run.submission, revivals=1)
            assert bool(runner) == (run.status in LIVE and not run.runner)
            if runner:
                run.runner, run.submission = runner, runner.submission

    def advance(self):
        name, run = self.pick(lambda run: run.runner and not run.runner.stalled)
        if not run:
            return
        if run.outcome:
            run.runner.do("end")
            run.lose_runner(None)
        elif run.status != "RUNNING" and not run.stop:
            run.runner.do("record", status="RUNNING")
            run.status = "RUNNING"
            if self.rng.random() < 0.5:
                (self.root / name / f"result-{run.submission}").touch()
                run.was_success = False
        else:
            outcome = "STOPPED" if run.stop else self.rng.choice(["SUCCEEDED", "FAILED"])
            run.runner.do("record_outcome", outcome, self.rng.choice(["", "\U0001f4a5" * 50_000]))
            run.outcome = "SUCCEEDED" if outcome == "FAILED" and run.was_success else outcome

    def stop(self):
        name, run = self.pick(lambda run: True)
        if run and run.runner:
            stale = self.rng.random() < 0.2
            self.target.store.remote(run_state.stop)(name, attempt=run.attempt - stale)
            run.stop |= not stale
        elif run:
            run.status = "STOPPED" if run.status in LIVE else run.status
            assert stopping.stop(self.target, lookup.find(self.target, name), 0).status == run.status

    def rm(self):
        name, run = self.pick(lambda run: True)
        if run:
            with pytest.raises(Error) if run.status in LIVE else contextlib.nullcontext():
                self.target.store.remote(run_state.remove)(name)
                del self.model[name]

    def kill(self):
        if run := self.pick(lambda run: run.runner)[1]:
            run.lose_runner("FAILED")

    def stall(self):
        if run := self.pick(lambda run: run.runner)[1]:
            run.runner.stalled = not run.runner.stalled
            os.kill(run.runner.process.pid, signal.SIGSTOP if run.runner.stalled else signal.SIGCONT)

    def restart_head(self):
        self.head.kill()
        self.head.wait()
        self.head = subprocess.Popen(["sleep", "9000"])
        for run in self.model.values():
            if run.runner:
                run.lose_runner("QUEUED")

    def down(self):
        self.restart_head()
        unfinished.abandon(str(self.root), "lab")
        for run in self.model.values():
            run.status = "STOPPED" if run.status in LIVE else run.status

    def fill_or_free(self):
        self.filler.unlink() if self.filler.exists() else fill(self.filler)

    def overwrite_copy(self):
        """A job writes its own state.json, or copies in that of another run."""
        texts = [
            '{"status": "FAILED"}',
            "[",
            "",
            (REPO / "tests/fixtures/released_run/state.json").read_text(),
        ]
        if name := self.pick(lambda run: run.runner)[0]:
            with contextlib.suppress(OSError):
                (self.root / name / "state.json").write_text(self.rng.choice(texts))

    def check(self):
        expected = {name: (run.status, run.attempt, run.submission) for name, run in self.model.items()}
        listed = runs.list_runs(self.target)
        for told in (listed, [runs.refresh(self.target, run) for run in listed]):
            assert {run.id: (run.status, run.attempt, run.submission) for run in told} == expected
        live = {name: run.status for name, run in self.model.items() if run.status in LIVE}
        assert runs.unended(self.target) == live
        assert {folder.name for folder, _ in unfinished.find(str(self.root), "lab")} == set(live)
        return {(run.id, run.attempt): run for run in listed if not run.live}


WEIGHTS = {World.submit: 3, World.resume: 5, World.revive: 3, World.advance: 12, World.stop: 3, World.rm: 3}
WEIGHTS |= dict.fromkeys([World.kill, World.stall, World.fill_or_free], 2)
WEIGHTS |= dict.fromkeys([World.restart_head, World.overwrite_copy], 1) | {World.down: 0.3}


@pytest.fixture
def disk(tmp_path):
    if reason := why_not():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    (tmp_path / "disk").mkdir()
    script = f"mount -t tmpfs -o size=8m small {tmp_path}/disk && echo ready && exec cat"
    process, pid = start_namespace(["unshare", "--mount", "sh", "-c", script])
    yield Path(f"/proc/{pid}/root{tmp_path}/disk")
    process.kill()
    process.communicate()


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))]
)
@pytest.mark.long
def test_any_order_of_commands_and_faults_keeps_the_rules(disk, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(run_state, "HEAD_SECONDS", 0)
    monkeypatch.setattr(run_storage, "LOCK_SECONDS", 0.05)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/main.py").write_text("pass")
    rng, endings = random.Random(seed), {}
    with contextlib.closing(World(disk, tmp_path / "code", rng)) as world:
        for step in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=300):
            print(step.__name__)
            step(world)
            for attempt, run in world.check().items():
                assert endings.setdefault(attempt, run) == run
    assert {run.status for run in endings.values()} == {"SUCCEEDED", "FAILED", "STOPPED"}


def test_a_write_that_a_power_cut_has_torn_leaves_the_state_before_it(tmp_path):
    facts = {"name": "job", "submission": "one", "cluster": "lab", "head": None}
    with run_state.acquire(tmp_path, run_state.BEGIN, None, facts) as (_, state, lock):
        pass
    before = {name: (tmp_path / name).read_bytes() for name in run_storage.SLOTS}
    run_state.record(tmp_path, state, {"status": "RUNNING", "message": "x" * 9000})
    os.close(lock)
    [slot] = [tmp_path / name for name in before if (tmp_path / name).read_bytes() != before[name]]
    slot.write_bytes(slot.read_bytes()[:4096] + before[slot.name][4096:])
    assert run_state.read(tmp_path)["status"] == "PENDING"


def test_no_key_of_a_state_is_misspelt_in_a_get():
    """mypy checks `state["key"]`, but lets `state.get("key")` pass with any key."""
    patterns = ("node/runs/run_state.py", "node/runs/unfinished.py", "runner/**/*.py", "control/runs/*.py")
    text = "".join(file.read_text() for pattern in patterns for file in (REPO / "clusterctl").glob(pattern))
    keys = set(re.findall(r'\b(?:state|earlier)\.get\("(\w+)"', text))
    assert "outcome" in keys and keys <= run_state.RunState.__annotations__.keys()
