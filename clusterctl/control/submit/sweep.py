"""Starts the runs of one `submit`, which are several for a sweep. Either all of them start, or none."""

from collections.abc import Iterator, Sequence

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.control.jobs.provenance import Recorder
from clusterctl.control.jobs.resume import without_value
from clusterctl.control.plan.fit import size
from clusterctl.control.runs import runs, stopping
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.control.submit import submit
from clusterctl.control.submit.submit import Prepared
from clusterctl.errors import BadInput, Error

ACCEPT_SECONDS = 120


def start(target: Target, jobs: Sequence[LoadedJob], resume: Run | None, force: bool) -> Iterator[Run]:
    """Starts the jobs, and yields each run as soon as it has an ID.

    Every job is checked, and all inputs are sent, before the first run starts.
    """
    ready = _prepared(target, jobs, resume, force)
    with submit.inputs_sent(target, ready):
        if len(ready) == 1:
            yield submit.start(target, ready[0])
        else:
            yield from _start_in_order(target, ready)


def _start_in_order(target: Target, ready: list[Prepared]) -> Iterator[Run]:
    """Submits a sweep's runs one after another. If a submit fails, the earlier runs are stopped."""
    sweep = submit.new_id(f"{ready[0].loaded.job.name[:40]}-sweep")
    started: list[Run] = []
    try:
        for job in ready:
            if started:  # or this one might overtake it in the queue
                runs.wait(target, started[-1], ACCEPT_SECONDS, during=(protocol.PENDING,))
            started.append(submit.start(target, job, sweep))
            yield started[-1]
    except Error as error:
        raise type(error)(f"{error}\n{_withdraw(target, sweep, started)}") from None
    except KeyboardInterrupt:
        console.warn(f"only {len(started)} of the {len(ready)} runs of {sweep} were submitted")
        raise


def _prepared(target: Target, jobs: Sequence[LoadedJob], resume: Run | None, force: bool) -> list[Prepared]:
    """Checks and plans every job of a sweep, and checks that the disk has room for all of them together."""
    recorder = Recorder(target)
    ready = []
    for job in jobs:
        try:
            ready.append(submit.prepare(target, job, recorder, resume, force))
        except BadInput as error:
            if len(jobs) == 1:
                raise
            own = " ".join(map(without_value, job.settings))
            raise BadInput(
                f"no run of the sweep was started, since the one with {own} is refused:\n{error}"
            ) from None
    needed = sum(job.plan.disk_needed or 0 for job in ready)
    free = ready[0].plan.disk_free
    if free is not None and needed > free and not force:
        raise BadInput(
            f"by the estimate, the sweep's {len(ready)} runs take {size(needed)} for checkpoints and models, "
            f"and {target.store.root} has {size(free)} free; delete runs with `clusterctl rm`, sweep over "
            "fewer values, or add --force"
        )
    return ready


def _withdraw(target: Target, sweep: str, started: list[Run]) -> str:
    """Stop the first runs of a sweep whose next one could not be submitted, and say what became of them."""
    try:
        stopping.stop_all(target, started, 0)
    except Error:
        return f"The first runs of the sweep may still be running; stop them with `clusterctl stop {sweep}`"

    text = "No run of the sweep is left running"
    if started:
        text += f"; those already submitted were stopped: {', '.join(run.id for run in started)}"
    return text
