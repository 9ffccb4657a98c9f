"""The model of test_state_machine.py on three nodes, whose heads are lost and come back.

Copiers are real processes, which freeze at a seeded change of the disk, and are woken or killed much later.
The verbs are those of `Cluster`. The rule is that the newest saved work can always be fetched.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from clusterctl.api import Cluster
from clusterctl.common.config.inventory import load_inventory
from clusterctl.control.cluster import succession
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.errors import Error
from clusterctl.node import Refusal, paths
from clusterctl.node.cluster import head_record
from clusterctl.node.files import endpoints
from clusterctl.node.runs import run_backups, run_state, run_storage, unfinished
from clusterctl.runner.copies.backup_process import RunFiles, send
from tests.control.runs.local_nodes import BOOT, CtrlC, LocalFleet, LocalNode
from tests.control.runs.test_state_machine import Runner, World

OUT_OF_REACH = "take it out of the inventory"


def back_up(folder, runs, freeze_at):
    changes = itertools.count()

    def freezing(function):
        def call(*args, **named):
            if next(changes) == freeze_at:
                os.kill(os.getpid(), signal.SIGSTOP)
            return function(*args, **named)

        return call

    for name in ("link", "unlink", "rmdir", "mkdir", "rename", "replace", "fsync"):
        setattr(os, name, freezing(getattr(os, name)))
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, Refusal):
        os._exit(0 if send(RunFiles(folder, stack), endpoints.here, str(runs)) else 1)
    os._exit(1)


class Copier:
    def __init__(self, run_id, source, target, freeze_at):
        self.run_id, self.nodes, self.work = run_id, (source, target), latest_in(source.runs / run_id)
        arguments = source.runs / run_id, target.runs, freeze_at
        self.process = multiprocessing.get_context("fork").Process(
            target=back_up, args=arguments, daemon=True
        )
        self.process.start()

    def has_ended(self):
        """Waits until it has frozen or ended."""
        return (
            os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT).si_code
            == os.CLD_EXITED
        )


def latest_in(folder, part="checkpoints/*"):
    """Each piece of work is a file with a serial number. Returns 0 if there is none."""
    return max((int(file.read_text()) for file in folder.glob(f"{part}/weights")), default=0)


@dataclass
class Saved:
    """What the model knows of a run's work."""

    lines: dict[int, tuple] = field(default_factory=lambda: {0: None})  # each piece's node and generation
    newest: int = 0
    backed_up: dict[str, int] = field(default_factory=dict)  # the newest that a copier has left on each node
    forked: bool = False  # an attempt could not see that the run had gone on, so two histories are rivals
    runner: Runner | None = None
    has_saved: bool = False  # of that runner


class LostHeads(World):
    def __init__(self, disk, code, rng):
        super().__init__(disk, code, rng)
        self.disk, self.copiers, self.seen = disk, [], Counter()
        self.nodes = [LocalNode(name, disk / name) for name in ("n1", "n2", "n3")]
        self.up(self.nodes[0])

    def close(self):
        self.end_copiers(lambda one: True)
        super().close()

    @property
    def on(self):
        return [node for node in self.nodes if node.is_on]

    def held(self, run_id, nodes):
        """The latest work of each run folder and each whole backup on these nodes."""
        folders = [at for node in nodes for at in self.folders(run_id, node)]
        folders += [
            Path(at)
            for node in nodes
            for name, at, _ in run_backups.find(str(node.runs), "")
            if name == run_id
        ]
        return {*map(latest_in, folders)}

    def folders(self, run_id, node):
        return [*node.runs.glob(run_id), *node.runs.glob(f".earlier/{run_id}@*")]

    def next_step(self):
        live = sum(bool(run.runner) for run in self.model.values())
        ended, frozen = len(self.model) - live, len(self.copiers)
        weights = {self.submit: 3 * (len(self.model) < 2), self.save: 6 * live, self.end: 1.5 * live}
        weights |= {self.resume: 6 * ended, self.rm: 2 * ended, self.copy: 6 * live * (len(self.on) > 1)}
        weights |= {self.wake_copier: 2 * frozen, self.kill_copier: frozen}
        weights |= {self.lose_head: 2.5, self.bring_back: 3 * (len(self.nodes) - len(self.on))}
        return self.rng.choices([*weights], [*weights.values()])[0]

    # Runs

    def start(self, run_id, **changes):
        run, began_from = self.model[run_id], latest_in(self.root / run_id)
        run.runner, run.has_saved = self.race(run_id, 1, **changes), False
        run.runner.do("record", status="RUNNING")
        if run.lines[began_from] != run.lines[run.newest]:
            later = [work for work in self.held(run_id, self.on) if run.lines[work] == run.lines[run.newest]]
            assert run.forked or not later or not began_from, "a stale history has gone on"
            run.forked = True

    def submit(self):
        self.model[run_id := f"run{self.serial}"] = Saved()
        self.start(run_id)
        self.save(run_id)

    def save(self, run_id=None):
        run_id = run_id or self.pick(lambda run: run.runner)[0]
        run, folder = self.model[run_id], self.root / run_id
        earlier = [*folder.glob("checkpoints/*")]
        step = 1 + max((int(at.name[5:]) for at in earlier), default=0)
        self.serial += 1
        self.write(folder / f"checkpoints/step-{step:06d}")
        for at in earlier:
            shutil.rmtree(at)
        run.lines[self.serial] = self.leader.name, run_state.read(folder).get("generation")
        run.newest, run.has_saved = self.serial, True

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "weights").write_text(str(self.serial))

    def end(self, status=None):
        run_id, run = self.pick(lambda run: run.runner)
        status = status or self.rng.choice(["SUCCEEDED", "FAILED", "STOPPED", None])
        if status == "SUCCEEDED":
            self.save(run_id)
            self.write(self.root / run_id / "model")
        if status:
            run.runner.do("record_outcome", status, "")
            run.runner.do("end")
        run.runner.kill()
        run.runner = None

    def resume(self):
        run_id, _ = self.pick(lambda run: not run.runner)
        if not self.held(run_id, self.on):
            return
        before = run_state.read(self.root / run_id).get("submission")
        self.leader.calls_left = self.rng.choice([None, None, self.rng.randrange(25)])
        try:
            found = self.cluster.find_resumable(run_id)
        except CtrlC:
            return
        except Error as error:
            assert OUT_OF_REACH in str(error) and len(self.on) < len(self.nodes)
            return
        finally:
            self.leader.calls_left = None
        self.seen["restored"] += found.submission != before
        if not found.live:
            self.start(run_id, after=found.submission)

    def rm(self):
        run_id, run = self.pick(lambda run: not run.runner)
        if not (names := self.names(run_id)):
            return
        name = self.rng.choice(names)
        shown = self.fetch(name)
        finished = [at for node in self.nodes for at in self.folders(run_id, node)]
        models = {latest_in(at, "model") for at in finished if run_state.read(at)["status"] == "SUCCEEDED"}
        self.end_copiers(lambda one: one.run_id == run_id)
        try:
            self.cluster.rm(name)
        except Error as error:
            assert any(
                text in str(error) for text in ("more than one history", OUT_OF_REACH, "stop it first")
            )
            return
        left = {latest_in(at, "model") for node in self.nodes for at in self.folders(run_id, node)}
        assert models - {shown[1]} <= left
        assert run.forked or shown[0] == run.newest or run.newest in self.held(run_id, self.nodes)
        if name == run_id:
            assert not self.held(run_id, self.on)
            del self.model[run_id]
        else:
            run.backed_up.pop(name.partition("@")[2].partition(".")[0], None)  # it may have been a backup
            self.forget_lost_work(run_id)

    def forget_lost_work(self, run_id):
        self.model[run_id].newest = max(self.held(run_id, self.nodes), default=0)
        if not self.model[run_id].newest:
            del self.model[run_id]

    # Copiers

    def copy(self):
        run_id, _ = self.pick(lambda run: run.runner)
        self.end_copiers(lambda one: (one.run_id, one.nodes[0]) == (run_id, self.leader))  # as a runner does
        target = self.rng.choice([node for node in self.on if node is not self.leader])
        self.follow(Copier(run_id, self.leader, target, self.rng.choice([None, self.rng.randrange(70)])))

    def follow(self, one):
        if not one.has_ended():
            self.seen["frozen"] += 1
            return self.copiers.append(one)
        one.process.join()
        if one.process.exitcode == 0:
            backed_up, node = self.model[one.run_id].backed_up, one.nodes[1].name
            backed_up[node] = max(backed_up.get(node, 0), one.work)
            self.seen["copied"] += 1

    def wake_copier(self):
        one = self.copiers.pop(self.rng.randrange(len(self.copiers)))
        os.kill(one.process.pid, signal.SIGCONT)
        self.follow(one)

    def kill_copier(self):
        doomed = self.rng.choice(self.copiers)
        self.end_copiers(lambda one: one is doomed)

    def end_copiers(self, which):
        for one in [*filter(which, self.copiers)]:
            one.process.kill()
            one.process.join()
            self.copiers.remove(one)

    # Heads

    def restart_head(self):
        for run in self.model.values():
            if run.runner:
                run.runner.kill()
                run.runner = None
        self.model, saved = {}, self.model
        super().restart_head()
        self.model = saved

    def name_head(self, leader):
        """A node that is off stays in the inventory, or is taken out."""
        listed = [node for node in self.nodes if node.is_on or self.rng.random() < 0.5]
        tables = "".join(f"[nodes.{node.name}]\n" for node in listed)
        file = self.disk / "inventory.toml"
        file.write_text(f'[cluster]\nname = "lab"\nhead = "{leader.name}"\n{tables}')
        self.leader, self.root, self.fleet = leader, leader.runs, LocalFleet(self.nodes)
        self.cluster = Cluster(load_inventory(file), self.fleet)

    def up(self, leader):
        self.name_head(leader)
        connected = Nodes.connect(self.cluster.inventory, self.fleet)
        connected.gather_brief()
        succession.settle(connected, force=False)
        for folder, state in unfinished.find(str(self.root), "lab"):
            if state.get("orphaned") and folder.name in self.model:
                self.start(folder.name, after=state["submission"], revivals=1)

    def lose_head(self):
        lost = self.leader
        self.restart_head()
        self.end_copiers(lambda one: lost in one.nodes)
        lost.is_on = False
        if self.rng.random() < 0.15:
            shutil.rmtree(lost.home / ".clusterctl")
            for run_id, run in [*self.model.items()]:
                run.backed_up.pop(lost.name, None)
                self.forget_lost_work(run_id)
                assert run.forked or run.newest >= max(run.backed_up.values(), default=0)
        self.up(self.rng.choice(self.on)) if self.on else self.bring_back()

    def bring_back(self):
        node = self.rng.choice([node for node in self.nodes if not node.is_on])
        node.is_on, node.boots = True, node.boots + 1
        self.seen["returned"] += 1
        if self.leader.is_on and self.rng.random() < 0.5:
            return self.up(self.leader)
        self.restart_head()
        self.name_head(node)
        self.check()  # it must know of the later histories before any `up`
        self.up(node)

    # The rules

    def names(self, run_id):
        """The run's ID if `jobs` lists it, and the names of its earlier histories."""
        named = self.cluster.target().histories.names()
        listed = [run.id for run in self.cluster.jobs() if run.id == run_id]
        return listed + [name for name in named if name.startswith(f"{run_id}@")]

    def fetch(self, name):
        """Returns the work in the checkpoint and in the model, or None if its node is off."""
        folder = self.disk / "fetched"
        shutil.rmtree(folder, ignore_errors=True)
        try:
            self.cluster.fetch(name, folder)
        except Error as error:
            assert OUT_OF_REACH in str(error) and len(self.on) < len(self.nodes)
            return None
        return latest_in(folder), latest_in(folder, "*model")  # or earlier-model, after a resume

    def check(self):
        for run_id, run in self.model.items():
            assert run.newest in self.held(run_id, self.nodes), "the newest work was deleted"
            for node in self.nodes:
                floor = run.backed_up.get(node.name, 0)
                assert run.forked or max(self.held(run_id, [node]), default=0) >= floor, "a backup went back"
            folders = [at for node in self.on for at in self.folders(run_id, node)]
            if run.forked or (run.runner and not run.has_saved):
                if run.newest in map(latest_in, folders):
                    found = map(self.fetch, self.names(run_id))
                    assert run.newest in (one[0] for one in found if one)
            elif run.newest in self.held(run_id, self.on) and (found := self.fetch(run_id)):
                assert found[0] == run.newest
                assert found[1] == run.newest or run.newest not in (latest_in(at, "model") for at in folders)
                self.seen["fetched"] += 1


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(BOOT, "")
    monkeypatch.setattr(head_record, "_boot", lambda: f"boot {os.environ[BOOT]}")
    monkeypatch.setattr(head_record, "UNSETTLED_SECONDS", 0)
    monkeypatch.setattr(paths, "user_tmp", lambda: Path("~/tmp").expanduser())
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(run_state, "HEAD_SECONDS", 0)
    monkeypatch.setattr(run_storage, "MUTEX_SECONDS", 0)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/main.py").write_text("pass")
    with contextlib.closing(LostHeads(tmp_path, tmp_path / "code", random.Random(0))) as made:
        yield made


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 16))])
@pytest.mark.long
def test_the_newest_saved_work_can_always_be_fetched(world, seed):
    world.rng.seed(seed)
    for _ in range(120):
        step = world.next_step()
        print(step.__name__, world.leader.name, [node.name for node in world.on])
        step()
        world.check()
    assert all(world.seen[event] for event in ("copied", "frozen", "returned", "restored", "fetched"))
