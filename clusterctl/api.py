"""clusterctl from Python, as docs/python-api.md describes it. The verbs and the Fabric tasks call this too.

What only some methods need is imported in them, so that `up` starts quickly.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import fabric

from clusterctl.common.config import load
from clusterctl.common.config.inventory import Inventory, load_inventory
from clusterctl.common.config.nearest import nearest_inventory
from clusterctl.common.config.owner import current_owner
from clusterctl.common.config.sources import user_path
from clusterctl.control import console
from clusterctl.control.cluster import access, down, status, up
from clusterctl.control.cluster.doctor import Report, doctor
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.cluster.status import Status
from clusterctl.control.playbook import choice
from clusterctl.control.runs import lookup, runs, stopping
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.fleet import Fleet, failed
from clusterctl.errors import BadInput, Error

if TYPE_CHECKING:
    from clusterctl.control.cluster.disk.nodes import Disks
    from clusterctl.control.jobs.load import LoadedJob
    from clusterctl.control.playbook.execute import ExecRequest, Reply
    from clusterctl.control.runs.serving import Server
    from clusterctl.control.runs.shell import ShellResult
    from clusterctl.control.ssh.host import Host

__all__ = ["BadInput", "Cluster", "Error", "Report", "Run", "Status", "try_job"]

Overrides = Mapping[str, Any] | Sequence[str]  # values by dotted key, or "KEY=VALUE" as for --set
Runs = Run | str | Iterable[Run | str]


class Cluster:
    """The cluster of one inventory. Leaving a `with` block ends its SSH sessions, and leaves it running."""

    def __init__(self, inventory: str | Path | Inventory | None = None, fleet: Fleet | None = None) -> None:
        given = inventory or os.environ.get("CLUSTERCTL_INVENTORY") or nearest_inventory()
        self.inventory = given if isinstance(given, Inventory) else load_inventory(given)
        self._fleet = fleet or Fleet()
        self._target: Target | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._fleet.__exit__()

    # Nodes

    def up(self, timeout: float = up.TIMEOUT_SECONDS, force: bool = False) -> Status:
        """Make the cluster match the inventory. Returns when every node is alive."""
        return up.up(self.inventory, self._fleet, timeout, force)

    def status(self) -> Status:
        return status.status(self.inventory, self._fleet)

    def down(self, force: bool = False) -> dict[str, list[str]]:
        """Stop the cluster and keep its run folders. Refuses while jobs run or wait, unless forced."""
        stopped = down.down(self.inventory, self._fleet, force)
        self._fleet.log_out()
        return stopped

    def doctor(self, collective: bool = False, timeout: float = 120, bundle: Path | None = None) -> Report:
        """Check every node and link. `bundle` names a zip file to write for a bug report."""
        from clusterctl.control.cluster.bundle import write

        nodes = Nodes.connect(self.inventory, self._fleet)
        report = doctor(nodes, timeout if collective else None)
        if bundle:
            write(Path(bundle), nodes, report)
        return report

    def play(
        self,
        playbook: str | Path,
        settings: Sequence[str] = (),
        nodes: Sequence[str] = (),
        labels: Sequence[str] = (),
        check: bool = False,
    ) -> dict[str, Any]:
        """Run a playbook, and return what `play --json` prints."""
        from clusterctl.common.config.playbook import load_playbook
        from clusterctl.control.playbook import play

        book = load_playbook(play.find(str(playbook)), settings)
        names = choice.chosen(self.inventory, nodes, labels)
        steps = play.play(self.inventory, self._fleet, book, names, check)
        counts = play.summary(steps, names)
        totals = {state: sum(row[state] for row in counts.values()) for state in (play.CHANGED, play.FAILED)}
        console.table(["node", *play.STATES], [[n, *map(str, row.values())] for n, row in counts.items()])
        if check:
            changes = console.count(totals[play.CHANGED], "change")
            console.say(f"Nothing was changed. A real run would make {changes}")
        elif totals[play.CHANGED] and book.note:
            console.say(book.note)
        return totals | {"check": check, "nodes": counts, "steps": steps}

    def execute(
        self, request: ExecRequest, nodes: Sequence[str] = (), labels: Sequence[str] = ()
    ) -> list[Reply]:
        from clusterctl.control.playbook.execute import execute

        return execute(self.inventory, self._fleet, choice.chosen(self.inventory, nodes, labels), request)

    def group(self, nodes: Sequence[str] = (), labels: Sequence[str] = ()) -> fabric.ThreadingGroup:
        """The nodes as a Fabric group, logged in as for `up`."""
        names = choice.chosen(self.inventory, nodes, labels)
        hosts, failures = self._fleet.open_nodes(self.inventory, names)
        if failures:
            raise failed(failures)
        return fabric.ThreadingGroup.from_connections(host.connection for host in hosts.values())

    # Runs

    def submit(
        self,
        job: str | Path | None,
        settings: Overrides | None = None,
        resume: Run | str | None = None,
        force: bool = False,
    ) -> Run:
        """Returns once the job runs or is queued. `settings` override its keys, like {"train.lr": 1e-6}."""
        earlier = None if resume is None else self.find_resumable(resume, force)
        [run] = self.start(self.load(job, settings or (), resume=earlier), earlier, force)
        return self.accepted(run)

    def find_resumable(self, run: Run | str, force: bool = False) -> Run:
        """Like `find`. A run whose latest history lies elsewhere is first brought to the head."""
        from clusterctl.control.runs import backups

        found = self.find(run)
        if found.is_shell:
            raise BadInput(f"{found.id} was a shell, so there is nothing to resume; run `clusterctl shell`")
        lookup.check_owner([found], "resume", force)
        return backups.bring_to_head(self.target(), found)

    def sweep(
        self, job: str | Path, values: Mapping[str, Sequence[Any]], settings: Overrides = ()
    ) -> list[Run]:
        """Queue a run for each combination of `values`, like {"train.lr": [1e-6, 3e-6]}."""
        return [self.accepted(run) for run in self.start(self.load(job, settings, values))]

    def load(
        self, job: str | Path | None, settings: Overrides, sweep: Overrides = (), resume: Run | None = None
    ) -> list[LoadedJob]:
        """Read and check every job of a sweep. Without `job`, it is the one that `resume` last ran."""
        from clusterctl.control.jobs import resume as resuming
        from clusterctl.control.jobs import stored_job
        from clusterctl.control.submit import submit

        settings = _settings(settings)
        if job is None:
            if resume is None:
                raise BadInput("name a job file, or a run to resume")
            return [self.resolve(stored_job.StoredJob(self.target(), resume).load(settings), resume)]
        kept = resuming.kept_settings(self.target(), resume, settings, user_path(job)) if resume else []
        if kept:
            shown = " ".join(map(resuming.without_value, kept))
            console.say(f"Keeping the last attempt's --set {shown}; give another --set to change one")
        every = ([*kept, *settings, *own] for own in _combinations(sweep))
        return [self.resolve(submit.read(user_path(job), own, self._inputs_dir), resume) for own in every]

    def repeat(self, run: Run | str, settings: Overrides = (), force: bool = False) -> Run:
        """Submit a new run from the job, the files and the commits that `run` has stored."""
        [new] = self.start(self.load_like(run, settings), None, force)
        return self.accepted(new)

    def load_like(self, run: Run | str, settings: Overrides, sweep: Overrides = ()) -> list[LoadedJob]:
        from clusterctl.control.jobs import stored_job

        stored = stored_job.StoredJob(self.target(), self.find(run), "repeat")
        return [stored.repeated([*_settings(settings), *own]) for own in _combinations(sweep)]

    @property
    def _inputs_dir(self) -> str | None:
        uploader = access.uploader(self.inventory, self._fleet)
        return uploader.inputs_dir if uploader else None

    def resolve(self, job: LoadedJob, resume: Run | None = None) -> LoadedJob:
        """The job with the models that its `run:` sources mean now."""
        from clusterctl.control.jobs import run_sources

        return run_sources.resolve(self.target(), job, resume) if run_sources.named(job.job) else job

    def start(self, jobs: list[LoadedJob], resume: Run | None = None, force: bool = False) -> Iterator[Run]:
        """Submit loaded jobs in this order, all or none, and yield each run as soon as it has an ID."""
        from clusterctl.control.submit import sweep

        for run in sweep.start(self.target(), jobs, resume, force):
            yield replace(run, owner=current_owner())

    def accepted(self, run: Run) -> Run:
        """The run once it has left PENDING, or as it is after two minutes."""
        return runs.wait(self.target(), run, 120, during=("PENDING",))

    def jobs(self) -> list[Run]:
        """All runs, oldest first, with their steps and latest scores."""
        target = self.target()
        return runs.with_progress(target, runs.list_runs(target))

    def find(self, run: Run | str) -> Run:
        """The run as it is now, by its ID, the start of its ID, or as the user's own by name or "last"."""
        return lookup.find(self.target(), run if isinstance(run, str) else run.id)

    def find_all(self, run: Run | str) -> list[Run]:
        """The runs of a sweep, by its ID or its job's name; or else the one run that `find` gives."""
        return lookup.find_all(self.target(), run if isinstance(run, str) else run.id)

    def wait(self, run: Run | str, timeout: float | None = None) -> Run:
        """The run once it has ended, well or not. TimeoutError after `timeout` seconds leaves it running."""
        from clusterctl.control.runs.follow import follow

        began = time.monotonic()

        def check(now: Run) -> None:
            if now.live and timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{now.id} is still {now.status} after {timeout:g} s")

        return follow(self.target(), self.find(run), check)

    def metrics(self, run: Run | str) -> dict[str, dict[int, float]]:
        """Each metric's values by step, as far as the run has come. Works after `down`."""
        from clusterctl.control.runs.metrics import MetricsReader

        return MetricsReader(self.target().store, self.find(run).id).update().curves

    def stop(self, run: Run | str, timeout: float = 900, force: bool = False) -> Run:
        """Ask the run to save and end, within `timeout` seconds. A sweep gives its last run.

        After them a trainer still saves its finished steps, and any other run is killed. 0 kills any at once.
        """
        return self.stop_all(run, timeout, force)[-1]

    def stop_all(self, run: Run | str, timeout: float = 900, force: bool = False) -> list[Run]:
        found = self.find_all(run)
        lookup.check_owner([one for one in found if one.live], "stop", force)
        ids = ", ".join(one.id for one in found if one.live)
        if ids:
            console.say(f"Asking {ids} to save and end, with a time-out of {timeout:g} s")
        target = self.target()
        return (
            stopping.stop_all(target, found, timeout)
            if found[1:]
            else [stopping.stop(target, found[0], timeout)]
        )

    def fetch(self, run: Run | str, folder: str | Path, only: Sequence[str] = (), best: bool = False) -> int:
        """Copy the run folder, `only` some of its entries, or its `best` model. Returns the bytes."""
        from clusterctl.control.runs import fetch, worker_results

        if best and only:
            raise BadInput("give `best` or `only`, not both")
        target = self.target()
        found = run if isinstance(run, Run) else self.find(run)
        where = (target.store, found.id, user_path(folder))
        held = worker_results.find(target, found)
        return fetch.best(*where, held) if best else fetch.fetch(*where, only, held)

    # Disk

    def rm(self, run: Runs, checkpoints: bool = False, force: bool = False) -> int:
        """Delete ended runs or whole sweeps, or only their checkpoints. Returns the bytes freed."""
        return sum(size for _, size in self.rm_all(run, checkpoints, force))

    def rm_all(self, run: Runs, checkpoints: bool = False, force: bool = False) -> Iterator[tuple[Run, int]]:
        from clusterctl.control.cluster.disk.removal import remove

        texts = [
            one if isinstance(one, str) else one.id for one in ([run] if isinstance(run, Run | str) else run)
        ]
        target = self.target()
        return remove(self._disks(), target, texts, checkpoints, force)

    def du(self) -> dict[str, Any]:
        """Measure what clusterctl keeps on each node, and return what `du --json` prints."""
        from clusterctl.control.cluster.disk.usage import du

        disks = self._disks()
        return du(disks, None if disks.head_failed else self.target())

    def prune(self, dry_run: bool = False, days: float = 1) -> dict[str, Any]:
        """Delete the inputs and environments that nothing needs, and return what `prune --json` prints."""
        from clusterctl.control.cluster.disk.pruning import prune

        target = self.target()
        return prune(self._disks(), target, days, dry_run)

    def _disks(self) -> Disks:
        from clusterctl.control.cluster.disk.nodes import Disks

        return Disks(self.inventory, self._fleet)

    # Models

    def evaluate(self, job: str | Path, model: str | None = None, settings: Overrides = ()) -> Run:
        """Queue a run that scores `model`, or the job's own, on the job's held-out sets. See `scores`."""
        [run] = self.start([self.load_evaluation(job, model, settings)])
        return self.accepted(run)

    def load_evaluation(self, job: str | Path, model: str | None, settings: Overrides) -> LoadedJob:
        from clusterctl.control.submit import evaluation

        return self.resolve(evaluation.read(user_path(job), model, _settings(settings), self._inputs_dir))

    def scores(self, run: Run | str) -> dict[str, dict[str, Any]]:
        """An evaluation's scores by set, once it has succeeded. Works after `down`."""
        from clusterctl.control.runs.metrics import read_scores

        return read_scores(self.target().store, (run if isinstance(run, Run) else self.find(run)).id)

    @contextlib.contextmanager
    def serve(
        self,
        model: str,
        gpus: int | None = None,
        port: int = 0,
        gone_after: float = 300,
        options: Sequence[str] = (),
    ) -> Iterator[Server]:
        """Yields the server once it answers at its `url`, and stops it after the block."""
        from clusterctl.control.runs.serving import Server
        from clusterctl.control.ssh.forward import Forward
        from clusterctl.control.submit import serve

        key = serve.key()
        target = self.target()
        job = self.resolve(serve.job(target, model, key, gpus, gone_after, options))
        with Forward(port) as forward:
            serve.check_runtime(target)
            [run] = self.start([job])
            server = Server(run, model, key, target, forward, self._login)
            try:
                console.say(f"Submitted {run.id}", "bold")
                server.await_ready()
                yield server
            finally:
                server.stop()

    def shell(
        self,
        command: str | Sequence[str] = (),
        gpus: int | None = None,
        node: str | None = None,
        ports: Sequence[int | str] = (),
        stdout: int = 1,
    ) -> ShellResult:
        """Wait for GPUs, and run `command`, or else a shell, on them with this process's streams."""
        from clusterctl.control.runs import shell
        from clusterctl.control.submit.shell import job

        words = [command] if isinstance(command, str) else command
        target = self.target()
        with shell.listen(ports) as listeners:
            with console.out.capture():  # the plan's layout says nothing of use here
                [run] = self.start([job(target, gpus, node)])
            return shell.attend(target, run, self._login, words, listeners, stdout)

    def _login(self, name: str) -> Host:
        if name not in self.inventory.nodes:
            raise Error(f"the run is on {name}, which {self.inventory.path} lacks; add that node to it")
        return self._fleet.one(name, self.inventory.login(name))

    def target(self) -> Target:
        """Ray's API and the run folders. A head of ours is asked each time, since it may come and go."""
        if not (self._target and self.inventory.cluster.address):
            self._target = access.reach(self.inventory, self._fleet)
        return self._target


def try_job(job: str | Path, settings: Overrides = (), response: str | None = None) -> dict[str, Any]:
    """Return what `try --json` prints. It needs no cluster, and runs the job's reward on this machine."""
    from clusterctl.control.jobs import trial
    from clusterctl.control.submit import submit

    return trial.try_job(submit.read(user_path(job), _settings(settings), ship=False), response)


def _settings(settings: Overrides) -> Sequence[str]:
    return [_setting(*pair) for pair in settings.items()] if isinstance(settings, Mapping) else settings


def _combinations(sweep: Overrides) -> Iterable[Sequence[str]]:
    if isinstance(sweep, Mapping):
        return itertools.product(*([_setting(key, one) for one in values] for key, values in sweep.items()))
    return load.sweep(sweep)


def _setting(key: str, value: Any) -> str:
    """KEY=VALUE, as `--set` takes it."""
    import tomlkit

    holder = tomlkit.array()  # in which a dict, too, stays on one line
    try:
        holder.append(json.loads(json.dumps(value, default=os.fspath)))
    except (TypeError, ValueError):
        raise BadInput(
            f"{key} = {value!r}: a setting is text, a number, a bool, or a list or dict of those"
        ) from None
    return f"{key}={holder.as_string()[1:-1]}"
