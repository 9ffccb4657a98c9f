"""Recognizes a model that an earlier attempt left, so that `fetch` does not pass it off as the run's result.

A resume keeps the run's `model/` and `adapter/` until it has trained new ones. If it is stopped, fails or is
still running, those folders are older than the run's job, metrics and checkpoint.
"""

from collections.abc import Sequence

from clusterctl.common.runfolder import protocol
from clusterctl.control.runs.comparison import stored_job
from clusterctl.control.runs.fetch_folder import top
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import Store
from clusterctl.control.runs.worker_results import WorkerResult
from clusterctl.node.files import listing

MODEL_PARTS = (protocol.MODEL, protocol.ADAPTER)


def stale_parts(store: Store, run: Run, on_workers: Sequence[WorkerResult]) -> list[str]:
    """Returns which of the folders `model` and `adapter` were written before the run's latest attempt."""
    if run.attempt == 1 or run.status == protocol.SUCCEEDED:
        return []
    if stored_job(store, run.id).get("job", {}).get("engine") == "command":  # its files mean what it likes
        return []

    entries = store.remote(listing.entries)(run.id, [*MODEL_PARTS, protocol.JOB])
    attempt_began = entries.get(protocol.JOB, {}).get("mtime", 0)  # each attempt writes job.json anew
    rewritten = {top(name) for name, entry in entries.items() if entry.get("mtime", 0) > attempt_began}
    for result in on_workers:
        rewritten |= {top(name) for name in result.merge.moves.values()}
    return [part for part in MODEL_PARTS if part in entries and part not in rewritten]
