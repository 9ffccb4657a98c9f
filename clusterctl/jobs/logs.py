"""A run's output."""

from collections.abc import Callable

from clusterctl.jobs.follow import follow
from clusterctl.jobs.runs import Run, Target
from clusterctl.jobs.store import Lines
from clusterctl.runner import protocol


def read(target: Target, run: Run, to_the_end: bool, show: Callable[[str], object]) -> None:
    """Give `show` each line once. A job that has no folder has only what Ray kept."""
    log = Lines(target.store, f"{run.id}/{protocol.LOG}")
    shown_from_ray = 0

    def look(now: Run) -> None:
        nonlocal shown_from_ray
        if now.has_folder:
            for line in log.new(to_end=not (to_the_end and now.live)):
                show(line)
        elif now.status != protocol.PENDING:
            lines = target.live_api.job_log(now.submission).splitlines()
            for line in lines[shown_from_ray:]:
                show(line)
            shown_from_ray = len(lines)

    if to_the_end:
        follow(target, run, look)
    else:
        look(run)
