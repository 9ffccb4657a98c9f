"""The Python API of clusterctl, which docs/python-api.md describes.

The command line and the Fabric tasks call this module too. A module that only some methods need is imported
inside those methods, so that `up` starts quickly.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import fabric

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
from clusterctl.control.submit.overrides import Overrides, as_settings
from clusterctl.errors import BadInput, Error

if TYPE_CHECKING:
    from clusterctl.control.cluster.disk.nodes import Disks
    from clusterctl.control.jobs.load import LoadedJob
    from clusterctl.control.playbook.execute import ExecRequest, Reply
    from clusterctl.control.runs.serving import Server
    from clusterctl.control.runs.shell import ShellResult
    from clusterctl.control.ssh.host import Host
    from clusterctl.control.submit.loader import JobLoader

__all__ = ["BadInput", "Cluster", "Error", "Report", "Run", "Status", "try_job"]

Runs = Run | str | Iterable[Run | str]


class Cluster:
    """Starts, uses and stops the cluster that an inventory file describes.

    Leaving a `with` block closes the SSH sessions. The cluster and its jobs go on running.
    """

    def __init__(self, inventory: str | Path | Inventory | None = None, fleet: Fleet | None = None) -> None:
        if not inventory:
            inventory = os.environ.get("CLUSTERCTL_INVENTORY") or nearest_inventory()
        self.inventory = inventory if isinstance(inventory, Inventory) else load_inventory(inventory)
        self._fleet = fleet or Fleet()
        self._target: Target | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._fleet.__exit__()

    # Nodes

    def up(self, timeout: float = up.TIMEOUT_SECONDS, force: bool = False) -> Status:
        """Starts and stops nodes until the cluster matches the inventory, and every node is alive."""
        return up.up(self.inventory, self._fleet, timeout, force)

    def status(self) -> Status:
        """Returns the state of the cluster's nodes, GPUs and jobs."""
        return status.status(self.inventory, self._fleet)

    def down(self, force: bool = False) -> dict[str, list[str]]:
        """Stops the cluster and keeps its run folders. Refuses while jobs run or wait, unless forced."""
        stopped = down.down(self.inventory, self._fleet, force)
        self._fleet.log_out()
        return stopped

    def doctor(self, collective: bool = False, timeout: float = 120, bundle: Path | None = None) -> Report:
        """Checks every node and the links between them. `bundle` is a zip file to write for a bug report."""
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
        """Runs a playbook on the chosen nodes, and returns what `play --json` prints."""
        from clusterctl.control.playbook.summary import play_and_summarize

        return play_and_summarize(self.inventory, self._fleet, str(playbook), settings, nodes, labels, check)

    def execute(
        self, request: ExecRequest, nodes: Sequence[str] = (), labels: Sequence[str] = ()
    ) -> list[Reply]:
        """Runs a command on the chosen nodes in parallel, and returns each node's output and exit status."""
        from clusterctl.control.playbook.execute import execute

        names = choice.chosen(self.inventory, nodes, labels)
        return execute(self.inventory, self._fleet, names, request)

    def group(self, nodes: Sequence[str] = (), labels: Sequence[str] = ()) -> fabric.ThreadingGroup:
        """Logs in to the chosen nodes in the same way as `up`, and returns them as a Fabric group."""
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
        """Submits a job file, and returns its run once the run has started or is queued.

        `settings` override keys of the job, like {"train.lr": 1e-6}.
        """
        earlier = None if resume is None else self.find_resumable(resume, force)
        jobs = self.loader.load(job, settings or (), resume=earlier)
        [run] = self.start(jobs, earlier, force)
        return self.accepted(run)

    def find_resumable(self, run: Run | str, force: bool = False) -> Run:
        """Looks up a run to resume. If another node has its latest files, copies them to the head."""
        from clusterctl.control.runs import backups

        found = self.find(run)
        if found.is_shell:
            raise BadInput(f"{found.id} was a shell, so there is nothing to resume; run `clusterctl shell`")
        lookup.check_owner([found], "resume", force)
        return backups.bring_to_head(self.target(), found)

    def sweep(
        self, job: str | Path, values: Mapping[str, Sequence[Any]], settings: Overrides = ()
    ) -> list[Run]:
        """Queues a run for each combination of `values`, like {"train.lr": [1e-6, 3e-6]}."""
        jobs = self.loader.load(job, settings, values)
        return [self.accepted(run) for run in self.start(jobs)]

    def repeat(self, run: Run | str, settings: Overrides = (), force: bool = False) -> Run:
        """Submits a new run from the job, the files and the commits that an earlier run has stored."""
        jobs = self.loader.load_like(self.find(run), settings)
        [new] = self.start(jobs, None, force)
        return self.accepted(new)

    @property
    def loader(self) -> JobLoader:
        """The object that reads and checks jobs for this cluster, before `start` submits them."""
        from clusterctl.control.submit.loader import JobLoader

        return JobLoader(self.target, self._inputs_dir)

    def _inputs_dir(self) -> str | None:
        uploader = access.uploader(self.inventory, self._fleet)
        return uploader.inputs_dir if uploader else None

    def start(self, jobs: list[LoadedJob], resume: Run | None = None, force: bool = False) -> Iterator[Run]:
        """Submits loaded jobs in the given order, all or none. Yields each run as soon as it has an ID."""
        from clusterctl.control.submit import sweep

        for run in sweep.start(self.target(), jobs, resume, force):
            yield replace(run, owner=current_owner())

    def accepted(self, run: Run) -> Run:
        """Waits up to two minutes for a submitted run to leave the status PENDING, and returns the run."""
        return runs.wait(self.target(), run, 120, during=("PENDING",))

    def jobs(self) -> list[Run]:
        """Returns all runs, oldest first, with their steps and latest scores."""
        target = self.target()
        return runs.with_progress(target, runs.list_runs(target))

    def find(self, run: Run | str) -> Run:
        """Looks up a run by its ID or the start of it. A job's name or "last" means the user's own run."""
        return lookup.find(self.target(), _run_id(run))

    def find_all(self, run: Run | str) -> list[Run]:
        """Looks up the runs of a sweep by its ID or job name. Anything else gives one run, as `find` does."""
        return lookup.find_all(self.target(), _run_id(run))

    def wait(self, run: Run | str, timeout: float | None = None) -> Run:
        """Waits until a run has ended, with or without success, and returns the run.

        After `timeout` seconds this raises TimeoutError, and the run goes on.
        """
        from clusterctl.control.runs.follow import follow

        began = time.monotonic()

        def check_timeout(now: Run) -> None:
            if now.live and timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{now.id} is still {now.status} after {timeout:g} s")

        return follow(self.target(), self.find(run), check_timeout)

    def metrics(self, run: Run | str) -> dict[str, dict[int, float]]:
        """Returns the values by step of each metric that a run has logged so far. Works after `down`."""
        from clusterctl.control.runs.metrics import MetricsReader

        return MetricsReader(self.target().store, self.find(run).id).update().curves

    def stop(self, run: Run | str, timeout: float = 900, force: bool = False) -> Run:
        """Asks a run, or all runs of a sweep, to save and end. Returns the last run that was asked.

        After `timeout` seconds a trainer still saves its finished steps, and any other run is killed.
        A `timeout` of 0 kills any run at once.
        """
        return self.stop_all(run, timeout, force)[-1]

    def stop_all(self, run: Run | str, timeout: float = 900, force: bool = False) -> list[Run]:
        """Stops a run or a sweep as `stop` does, and returns all of the runs."""
        found = self.find_all(run)
        live = [member for member in found if member.live]
        lookup.check_owner(live, "stop", force)
        if live:
            ids = ", ".join(member.id for member in live)
            console.say(f"Asking {ids} to save and end, with a time-out of {timeout:g} s")

        target = self.target()
        if len(found) > 1:
            return stopping.stop_all(target, found, timeout)
        return [stopping.stop(target, found[0], timeout)]

    def fetch(self, run: Run | str, folder: str | Path, only: Sequence[str] = (), best: bool = False) -> int:
        """Copies a run's folder, `only` some entries, or its `best` model. Returns the bytes copied."""
        from clusterctl.control.runs import fetch, stale_model, worker_results

        if best and only:
            raise BadInput("give `best` or `only`, not both")
        target = self.target()
        found = run if isinstance(run, Run) else self.find(run)
        destination = user_path(folder)
        held = worker_results.find(target, found)
        if best:
            return fetch.best(target.store, found.id, destination, held)
        stale = stale_model.stale_parts(target.store, found, held)
        return fetch.fetch(target.store, found.id, destination, only, held, stale)

    # Disk

    def rm(self, run: Runs, checkpoints: bool = False, force: bool = False) -> int:
        """Deletes ended runs or whole sweeps, or only their checkpoints. Returns the bytes freed."""
        return sum(size for _, size in self.rm_all(run, checkpoints, force))

    def rm_all(self, run: Runs, checkpoints: bool = False, force: bool = False) -> Iterator[tuple[Run, int]]:
        """Deletes runs as `rm` does, and yields each run with the bytes that were freed."""
        from clusterctl.control.cluster.disk.removal import remove

        given = [run] if isinstance(run, Run | str) else run
        texts = [_run_id(member) for member in given]
        target = self.target()
        return remove(self._disks(), target, texts, checkpoints, force)

    def du(self) -> dict[str, Any]:
        """Measures the disk space that clusterctl uses on each node, and returns what `du --json` prints."""
        from clusterctl.control.cluster.disk.usage import du

        disks = self._disks()
        return du(disks, None if disks.head_failed else self.target())

    def prune(self, dry_run: bool = False, days: float = 1) -> dict[str, Any]:
        """Deletes unused job inputs and Python environments, and returns what `prune --json` prints."""
        from clusterctl.control.cluster.disk.pruning import prune

        target = self.target()
        return prune(self._disks(), target, days, dry_run)

    def _disks(self) -> Disks:
        from clusterctl.control.cluster.disk.nodes import Disks

        return Disks(self.inventory, self._fleet)

    # Models

    def evaluate(self, job: str | Path, model: str | None = None, settings: Overrides = ()) -> Run:
        """Queues a run that scores `model`, or the job's own model, on the job's held-out data."""
        loaded = self.loader.load_evaluation(job, model, settings)
        [run] = self.start([loaded])
        return self.accepted(run)

    def scores(self, run: Run | str) -> dict[str, dict[str, Any]]:
        """Returns the scores of a successful `evaluate` run, by held-out set. Works after `down`."""
        from clusterctl.control.runs.metrics import read_scores

        store = self.target().store
        found = run if isinstance(run, Run) else self.find(run)
        return read_scores(store, found.id)

    @contextlib.contextmanager
    def serve(
        self,
        model: str,
        gpus: int | None = None,
        port: int = 0,
        gone_after: float = 300,
        options: Sequence[str] = (),
    ) -> Iterator[Server]:
        """Serves a model during a `with` block. Yields the server once it answers at its `url`."""
        from clusterctl.control.runs.serving import Server
        from clusterctl.control.ssh.forward import Forward
        from clusterctl.control.submit import serve

        key = serve.key()
        target = self.target()
        job = self.loader.resolve(serve.job(target, model, key, gpus, gone_after, options))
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
        """Reserves GPUs, and runs `command` or a shell on them with this process's standard streams."""
        from clusterctl.control.runs import shell
        from clusterctl.control.submit.shell import job

        words = [command] if isinstance(command, str) else command
        target = self.target()
        with shell.listen(ports) as listeners:
            with console.out.capture():  # hides the printed plan, which is of no use for a shell
                [run] = self.start([job(target, gpus, node)])
            return shell.attend(target, run, self._login, words, listeners, stdout)

    def _login(self, name: str) -> Host:
        """Logs in to the node that a run is on, which must be in the inventory."""
        if name not in self.inventory.nodes:
            raise Error(f"the run is on {name}, which {self.inventory.path} lacks; add that node to it")
        return self._fleet.one(name, self.inventory.login(name))

    def target(self) -> Target:
        """Returns the connection to the cluster: Ray's API and the store of run folders.

        A head that clusterctl manages may start or stop at any time, so each call asks the head again. Only
        the connection to a cluster that the inventory gives by `address` is reused.
        """
        if not (self._target and self.inventory.cluster.address):
            self._target = access.reach(self.inventory, self._fleet)
        return self._target


def try_job(job: str | Path, settings: Overrides = (), response: str | None = None) -> dict[str, Any]:
    """Renders a job's first prompts and scores them on this machine, without a cluster.

    Returns what `try --json` prints.
    """
    from clusterctl.control.jobs import trial
    from clusterctl.control.submit import submit

    loaded = submit.read(user_path(job), as_settings(settings), ship=False)
    return trial.try_job(loaded, response)


def _run_id(run: Run | str) -> str:
    return run if isinstance(run, str) else run.id
