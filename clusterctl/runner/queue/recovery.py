"""Waits for a job's resources, and with `recovery.shrink` takes a smaller layout if a node stays away."""

import time
from math import inf
from typing import Any

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import RunSpec, SeatRequest
from clusterctl.node.files import file_io
from clusterctl.node.runs.run_storage import write_shared
from clusterctl.runner.queue import admission, node_seats
from clusterctl.runner.queue.admission import WaitReason
from clusterctl.runner.queue.fitting import fits
from clusterctl.runner.queue.gpu_access import needs_gpus
from clusterctl.runner.queue.turn import QueuePlace
from clusterctl.runner.record.folder import RunFolder

RETRY_SECONDS = 12 * 3600  # how long a retry waits for GPUs that others have taken, or that have failed
LOOK_SECONDS = 2
ROLES = ("learners", "critics", "engines")


def first_turn(spec: RunSpec, folder: RunFolder) -> QueuePlace:
    """Waits in the queue until the job may start, and returns its place there.

    A revived run keeps the layout that it has shrunk to, and `spec` is changed to that layout.
    """
    stored = file_io.read_json(folder.path / protocol.JOB) if "smaller" in spec else {}
    if "shrunk_from" in stored:
        spec["job"]["placement"] = stored["job"]["placement"]
        spec["bundles"] = stored["bundles"]
        spec["seating"] = stored.get("seating", [])
        spec["job"]["train"] = stored["job"]["train"]

    turn = QueuePlace(spec, folder)
    if spec.get("smaller"):
        _wait(spec, folder, turn, inf, inf)
    else:
        turn.wait()
    return turn


def next_turn(spec: RunSpec, folder: RunFolder, turn: QueuePlace, failures: int) -> str | None:
    """Pauses after a failed try, and then waits in the queue again where the job needs that.

    A job needs it if it uses GPUs, has `[placement.on]`, or may go on with fewer nodes (`recovery.shrink`).
    Returns the reason if the job cannot start again, and otherwise None.
    """
    pause_seconds = min(2 ** min(failures, 6) / 2, 30)
    pause_ends = time.monotonic() + pause_seconds
    while time.monotonic() < pause_ends and not folder.stop_asked():
        time.sleep(0.2)

    if not (spec.get("smaller") or spec.get("seating") or needs_gpus(spec)):
        return None

    turn.give_back()
    tries = spec["job"]["recovery"]["max_failures"] - failures + 1
    return _wait(spec, folder, turn, RETRY_SECONDS, tries * _timeout(spec))


def _timeout(spec: RunSpec) -> float:
    """Returns how many seconds the job waits for a lost node."""
    return spec["job"].get("placement", {}).get("timeout", inf)


def _wait(
    spec: RunSpec, folder: RunFolder, turn: QueuePlace, seconds: float, node_seconds: float
) -> str | None:
    """Waits in the queue, and shrinks the job if a node stays away. Returns the reason if it gives up.

    It gives up after `seconds`, or once the live nodes have been too few for `node_seconds`.
    """
    began = time.monotonic()
    last_fitted = began  # when the live nodes were last enough for the job

    while obstacle := turn.wait(LOOK_SECONDS):
        now = time.monotonic()
        live, lost = _nodes()
        seconds_short = now - last_fitted

        if _fits(spec["bundles"], spec.get("seating"), live):
            last_fitted = now
        elif seconds_short > _timeout(spec) and obstacle.reason is not WaitReason.EARLIER_JOB:
            if _shrink(spec, folder, live, f"{lost} stayed away for {seconds_short:.0f} s"):
                turn.give_back(spec["bundles"], spec.get("seating"))
                last_fitted = now
            elif seconds_short > node_seconds:
                return f"{lost} did not come back within placement.timeout; it {obstacle.message}"

        if now - began > seconds:
            return f"it could not start again within {seconds / 3600:g} hours; it {obstacle.message}"
    return None


def _fits(bundles: list[dict[str, float]], seating: list[SeatRequest] | None, live: node_seats.Nodes) -> bool:
    """Returns whether the live nodes could hold the bundles if they were idle.

    GPU models are not checked, since a live node still has the GPUs that it had.
    """
    if not seating:
        return fits(bundles, [amounts for _, amounts in live.values()])

    without_models = []
    for request in seating:
        node_names = [place.partition(":")[0] for place in request["sites"]]
        without_models.append(request | {"sites": node_names})
    return bool(node_seats.choose(without_models, live))


def _nodes() -> tuple[node_seats.Nodes, str]:
    """Returns the live nodes, and the names of the lost ones.

    It reconnects to Ray if need be, since admission to the queue calls `ray.shutdown()`.
    """
    import ray

    from clusterctl.runner.nodes import connect, lost

    if not ray.is_initialized():
        connect()
    return admission.capacity()[0], lost() or "a node"


def _shrink(spec: RunSpec, folder: RunFolder, live: node_seats.Nodes, cause: str) -> bool:
    """Switches to the largest planned layout that the live nodes can hold, and records it in job.json.

    Returns False if no layout fits.
    """
    for layout in spec.get("smaller", ()):
        bundles = [bundle for count, bundle in layout["bundles"] for _ in range(count)]
        seating = layout.get("seating", [])
        if not _fits(bundles, seating, live):
            continue

        old = spec["job"]["placement"]
        new = layout["placement"]
        spec["job"]["placement"] = new
        spec["bundles"] = bundles
        spec["seating"] = seating
        if "zero_stage" in layout:
            spec["job"]["train"]["zero_stage"] = layout["zero_stage"]

        # If the run has shrunk before, the file's own "shrunk_from" stays.
        stored: dict[str, Any] = {"shrunk_from": old} | file_io.read_json(folder.path / protocol.JOB)
        stored |= {"job": spec["job"], "bundles": bundles, "seating": seating}
        write_shared(folder.path, folder.path / protocol.JOB, stored)

        changes = ", ".join(f"{role} {old[role]} -> {new[role]}" for role in ROLES if old[role] != new[role])
        folder.log(f"{protocol.WARNING}{cause}, so the run shrinks, with the same batch: {changes}")
        return True
    return False
