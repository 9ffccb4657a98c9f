"""Implements `clusterctl watch`, which polls the cluster and its runs, and redraws them on the terminal."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rich.live import Live

from clusterctl.cli.verb import Call
from clusterctl.cli.views import watch_frame
from clusterctl.common.config.inventory import Inventory
from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.cluster import status
from clusterctl.control.cluster.gpu_status import GpuPoller
from clusterctl.control.cluster.usage import NodeUsage, usage
from clusterctl.control.runs import runs
from clusterctl.control.runs.follow import PATIENCE_SECONDS
from clusterctl.control.runs.forecast import Forecaster
from clusterctl.control.runs.metrics import MetricsReader, SampleReader
from clusterctl.control.runs.store import Store
from clusterctl.errors import Error

SAMPLE_BYTES = 1 << 20  # how much is read from the end of samples.jsonl


@dataclass
class Watcher:
    """Polls the cluster and its runs for `watch`.

    Each poll reads only what has been appended to the run folders since the previous poll.
    """

    call: Call
    run_id: str | None  # the only run to show; None shows the current runs
    readers: dict[str, tuple[MetricsReader, SampleReader, Forecaster]] = field(default_factory=dict)

    @cached_property
    def _gpus(self) -> GpuPoller:
        return GpuPoller(self.call.inventory)

    def poll(self) -> watch_frame.Frame:
        """Returns the current state of the nodes, the queue and the runs to show."""
        inventory = self.call.inventory
        target = self.call.cluster.target()
        found = status.with_gpus(status.of(inventory, target), self._gpus)
        used = usage(target.api) if target.api else {}
        all_runs = runs.list_runs(target)
        shown = _runs_to_show(all_runs, self.run_id)

        waiting = [run for run in all_runs if run.status in (protocol.PENDING, protocol.QUEUED)]
        waiting.sort(key=lambda run: (-run.priority, run.queued or run.started))

        nodes = []
        for node in found.nodes:
            node_usage = used.get(node.ip or "")
            nodes.append((node, _with_cluster_gpus(inventory, node, node_usage)))

        progress = self._read_progress(target.store, shown)
        return watch_frame.Frame(found.cluster, nodes, queue=waiting, runs=progress, problem=found.problem)

    def _read_progress(self, store: Store, shown: list[runs.Run]) -> list[watch_frame.Progress]:
        """Reads the shown runs' new metrics and samples, and drops the readers of all other runs."""
        readers = {}
        for run in shown:
            if run.id in self.readers:
                readers[run.id] = self.readers[run.id]
            else:
                metrics = MetricsReader(store, run.id)
                samples = SampleReader(store, run.id, SAMPLE_BYTES)
                readers[run.id] = (metrics, samples, Forecaster(store))
        self.readers = readers

        progress = []
        for run in shown:
            metrics, samples, forecaster = readers[run.id]
            metrics.update()
            samples.update()
            forecast = forecaster.look(run, metrics)
            progress.append(watch_frame.Progress(run, metrics, samples.newest, forecast))
        return progress


def _runs_to_show(all_runs: list[runs.Run], run_id: str | None) -> list[runs.Run]:
    """Returns the run `run_id`. Without an ID, returns the running runs, or else the run that ended last."""
    if run_id:
        return [run for run in all_runs if run.id == run_id]

    running = [run for run in all_runs if run.status == protocol.RUNNING]
    if running:
        return running

    ended = sorted((run for run in all_runs if not run.live), key=lambda run: run.ended or run.started)
    return ended[-1:]


def _with_cluster_gpus(
    inventory: Inventory, node: status.NodeStatus, used: NodeUsage | None
) -> NodeUsage | None:
    """Returns a node's measured usage with only the GPUs that the inventory gives to this cluster.

    Ray measures every GPU of a machine, including the GPUs that the inventory leaves to other users.
    """
    declared = inventory.nodes.get(node.name)
    if used is None or declared is None:
        return used

    indices = declared.npus or declared.gpus
    if indices is None:
        return used
    if isinstance(indices, int):  # a count means the GPUs with the most memory
        largest_first = sorted(used.gpus, key=lambda gpu: -gpu.memory_total)
        indices = [gpu.index for gpu in largest_first[:indices]]
    return replace(used, gpus=[gpu for gpu in used.gpus if gpu.index in indices])


def document(frame: watch_frame.Frame) -> dict[str, Any]:
    """Returns what `watch --json` prints: the nodes, the shown runs with their curves, and the queue."""
    jobs: list[Any] = []
    for progress in frame.runs:
        metrics = progress.metrics
        position = {"step": metrics.step, "steps": metrics.steps, "samples": progress.samples}
        curves = {name: sorted(curve.items()) for name, curve in metrics.curves.items()}
        jobs.append(vars(progress.run) | position | vars(progress.forecast) | {"curves": curves})

    shown_ids = {progress.run.id for progress in frame.runs}
    jobs += [run for run in frame.queue if run.id not in shown_ids]

    return {
        "cluster": frame.cluster,
        "problem": frame.problem,
        "nodes": [vars(node) | {"usage": used} for node, used in frame.nodes],
        "jobs": jobs,
    }


def watch(call: Call, run_id: str | None, once: bool) -> None:
    """Shows the cluster and its runs: live on a terminal, and otherwise once, as text or as JSON."""
    full_id = None if run_id is None else call.cluster.find(run_id).id
    watcher = Watcher(call, full_id)
    frame = watcher.poll()

    if call.as_json:
        call.report(document(frame))
    elif once or not console.out.is_terminal or console.out.is_dumb_terminal:
        console.out.print(watch_frame.draw(frame, console.out), soft_wrap=False)
    else:
        _watch_live(watcher, frame)


def _watch_live(watcher: Watcher, frame: watch_frame.Frame) -> None:
    """Redraws the whole terminal until Ctrl-C or the watched run's end, and then prints the last frame."""
    try:
        with Live(console=console.out, screen=True, auto_refresh=False) as screen:
            answered_at = time.monotonic()
            poll_seconds = 0.0
            while not watcher.run_id or any(progress.run.live for progress in frame.runs):
                screen.update(watch_frame.draw(frame, console.out, console.out.height), refresh=True)
                # Pause longer after a slow poll, so that polling takes only a small share of the time.
                time.sleep(min(max(2, 4 * poll_seconds), 30))

                asked_at = time.monotonic()
                try:
                    frame = watcher.poll()
                    answered_at = time.monotonic()
                    poll_seconds = answered_at - asked_at
                except Error as error:
                    if asked_at - answered_at > PATIENCE_SECONDS:
                        raise
                    frame = replace(frame, problem=f"lost touch, and trying again: {error}")
    finally:
        console.out.print(watch_frame.draw(frame, console.out), soft_wrap=False)
