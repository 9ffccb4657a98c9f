"""Tables of runs."""

import time

from rich.text import Text

from clusterctl.cli.views.tables import state
from clusterctl.common.runfolder.protocol import QUEUED
from clusterctl.control import console
from clusterctl.control.runs.runs import Run

OPTIONAL = ("OWNER", "PRIORITY", "SWEEP")  # columns that are left out if no run fills them


def runs(found: list[Run]) -> None:
    """The runs that wait come last, in the order in which they will start."""
    if not found:
        return console.say("No runs yet")
    queue = sorted((run for run in found if run.status == QUEUED), key=lambda r: (-r.priority, r.queued))
    rows = [_row(run) for run in [run for run in found if run.status != QUEUED] + queue]
    header = [title for title in rows[0] if title not in OPTIONAL or any(row[title] for row in rows)]
    console.table(header, [[row[title] for title in header] for row in rows])


def _row(run: Run) -> dict[str, str | Text]:
    ended = run.ended or (time.time() if run.live else None)
    lost = f"{run.lost_lines} lines of its log were lost" if run.lost_lines else ""
    step, score = _progress(run)
    return {
        "ID": run.id,
        "OWNER": run.owner or "",
        "STATUS": state(run.status),
        "PRIORITY": str(run.priority or ""),
        "STARTED": time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started)) if run.started else "",
        "TIME": console.duration(max(0, ended - run.started)) if ended else "",
        "STEP": step,
        "SCORE": score,
        "SWEEP": run.sweep or "",
        "NOTE": (run.message.partition("\n")[0] or lost or " ".join(run.settings))[:80],
    }


def sweep(found: list[Run], settings: list[list[str]]) -> None:
    """Each run's result, beside those of its `settings` that differ from another run's."""
    values = [dict(setting.split("=", 1) for setting in own) for own in settings]
    keys = [key for key in values[0] if len({own[key] for own in values}) > 1]
    rows: list[list[str | Text]] = [
        [run.id, *(own[key] for key in keys), state(run.status), *_progress(run)]
        for run, own in zip(found, values, strict=True)
    ]
    console.table(["ID", *keys, "STATUS", "STEP", "SCORE"], rows)


def _progress(run: Run) -> list[str]:
    step = f"{run.step}/{run.steps}" if run.steps and run.step else str(run.step or "")
    return [step, f"{run.score:.4g} {run.metric}" if run.metric else ""]
