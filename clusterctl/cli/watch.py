"""`watch`: polls the cluster and its runs, and redraws them."""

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
from clusterctl.errors import Error

SAMPLE_BYTES = 1 << 20  # from the end of samples.jsonl


@dataclass
class Watcher:
    """Each poll reads only what has been appended to the run folders since the last one."""

    call: Call
    run_id: str | None
    records: dict[str, tuple[MetricsReader, SampleReader, Forecaster]] = field(default_factory=dict)

    @cached_property
    def _gpus(self) -> GpuPoller:
        return GpuPoller(self.call.inventory)

    def look(self) -> watch_frame.Frame:
        inventory = self.call.inventory
        target = self.call.cluster.target()
        found = status.with_gpus(status.of(inventory, target), self._gpus)
        used = usage(target.api) if target.api else {}
        every = runs.list_runs(target)
        store = target.store
        shown = [run for run in every if run.id == self.run_id] if self.run_id else _current(every)
        waiting = [run for run in every if run.status in (protocol.PENDING, protocol.QUEUED)]
        self.records = {
            run.id: self.records.get(run.id)
            or (MetricsReader(store, run.id), SampleReader(store, run.id, SAMPLE_BYTES), Forecaster(store))
            for run in shown
        }
        return watch_frame.Frame(
            found.cluster,
            [(node, _ours(inventory, node, used.get(node.ip or ""))) for node in found.nodes],
            queue=sorted(waiting, key=lambda run: (-run.priority, run.queued or run.started)),
            runs=[
                watch_frame.Progress(
                    run, metrics.update(), samples.update().newest, forecaster.look(run, metrics)
                )
                for run, (metrics, samples, forecaster) in zip(shown, self.records.values(), strict=True)
            ],
            problem=found.problem,
        )


def _current(every: list[runs.Run]) -> list[runs.Run]:
    """The running runs, or else the run that ended last."""
    ended = sorted((run for run in every if not run.live), key=lambda run: run.ended or run.started)
    return [run for run in every if run.status == protocol.RUNNING] or ended[-1:]


def _ours(inventory: Inventory, node: status.NodeStatus, used: NodeUsage | None) -> NodeUsage | None:
    """Ray measures every card of a machine, also those that the inventory leaves to others."""
    declared = inventory.nodes.get(node.name)
    indices = (declared.npus or declared.gpus) if declared else None
    if used is None or indices is None:
        return used
    if isinstance(indices, int):  # a count takes the largest cards
        indices = [gpu.index for gpu in sorted(used.gpus, key=lambda gpu: -gpu.memory_total)[:indices]]
    return replace(used, gpus=[gpu for gpu in used.gpus if gpu.index in indices])


def document(seen: watch_frame.Frame) -> dict[str, Any]:
    return {
        "cluster": seen.cluster,
        "problem": seen.problem,
        "nodes": [vars(node) | {"usage": used} for node, used in seen.nodes],
        "jobs": [
            vars(one.run)
            | {"step": one.metrics.step, "steps": one.metrics.steps, "samples": one.samples}
            | vars(one.forecast)
            | {"curves": {name: sorted(curve.items()) for name, curve in one.metrics.curves.items()}}
            for one in seen.runs
        ]
        + [run for run in seen.queue if all(run.id != one.run.id for one in seen.runs)],
    }


def watch(call: Call, run_id: str | None, once: bool) -> None:
    watcher = Watcher(call, None if run_id is None else call.cluster.find(run_id).id)
    seen = watcher.look()
    if call.as_json:
        return call.report(document(seen))
    if once or not console.out.is_terminal or console.out.is_dumb_terminal:
        return console.out.print(watch_frame.draw(seen, console.out), soft_wrap=False)
    try:
        with Live(console=console.out, screen=True, auto_refresh=False) as screen:
            answered = time.monotonic()
            cost = 0.0
            while not run_id or any(one.run.live for one in seen.runs):
                screen.update(watch_frame.draw(seen, console.out, console.out.height), refresh=True)
                time.sleep(min(max(2, 4 * cost), 30))  # mostly idle, however slow a look is
                asked = time.monotonic()
                try:
                    seen, answered = watcher.look(), time.monotonic()
                    cost = answered - asked
                except Error as error:
                    if asked - answered > PATIENCE_SECONDS:
                        raise
                    seen = replace(seen, problem=f"lost touch, and trying again: {error}")
    finally:
        console.out.print(watch_frame.draw(seen, console.out), soft_wrap=False)
