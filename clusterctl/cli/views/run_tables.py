"""Prints the table of runs for `jobs`, and the table of a sweep's results."""

import time

from rich.text import Text

from clusterctl.cli.views.tables import state
from clusterctl.common.runfolder.protocol import QUEUED
from clusterctl.control import console
from clusterctl.control.runs.runs import Run

OPTIONAL = ("OWNER", "PRIORITY", "SWEEP")  # columns that are left out if no run fills them


def runs(found: list[Run]) -> None:
    """Prints a table of runs. Queued runs come last, in the order in which they will start."""
    if not found:
        console.say("No runs yet")
        return

    not_queued = [run for run in found if run.status != QUEUED]
    queue = [run for run in found if run.status == QUEUED]
    queue.sort(key=lambda run: (-run.priority, run.queued))
    rows = [_row(run) for run in not_queued + queue]

    empty_columns = [title for title in OPTIONAL if not any(row[title] for row in rows)]
    header = [title for title in rows[0] if title not in empty_columns]
    console.table(header, [[row[title] for title in header] for row in rows])


def _row(run: Run) -> dict[str, str | Text]:
    """Returns a run's cells in the table of runs, by column title."""
    ended = run.ended
    if not ended and run.live:
        ended = time.time()

    lost = f"{run.lost_lines} lines of its log were lost" if run.lost_lines else ""
    first_line = run.message.partition("\n")[0]
    note = first_line or lost or " ".join(run.settings)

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
        "NOTE": note[:80],
    }


def sweep(found: list[Run], settings: list[list[str]]) -> None:
    """Prints a table of a sweep's runs, with each run's result and the settings that differ between runs.

    `settings` holds the KEY=VALUE texts of each run.
    """
    values_by_run = []
    for run_settings in settings:
        values_by_run.append(dict(setting.split("=", 1) for setting in run_settings))
    keys = [key for key in values_by_run[0] if len({values[key] for values in values_by_run}) > 1]

    rows: list[list[str | Text]] = []
    for run, values in zip(found, values_by_run, strict=True):
        swept = [values[key] for key in keys]
        rows.append([run.id, *swept, state(run.status), *_progress(run)])
    console.table(["ID", *keys, "STATUS", "STEP", "SCORE"], rows)


def _progress(run: Run) -> list[str]:
    """Returns a run's cells for the columns STEP and SCORE."""
    step = f"{run.step}/{run.steps}" if run.steps and run.step else str(run.step or "")
    score = f"{run.score:.4g} {run.metric}" if run.metric else ""
    return [step, score]
