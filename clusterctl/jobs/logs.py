"""A run's output."""

from collections import deque
from collections.abc import Callable, Iterable

from clusterctl.jobs.follow import follow
from clusterctl.jobs.runs import Run, Target
from clusterctl.jobs.store import Lines
from clusterctl.runner import protocol


def read(target: Target, run: Run, show: Callable[[str], object], to_the_end: bool, tail: int | None) -> None:
    """Give `show` each line once. A job that has no folder has only what Ray kept."""
    log = Lines(target.store, f"{run.id}/{protocol.LOG}")
    shown_from_ray = 0

    def unseen(now: Run) -> Iterable[str]:
        nonlocal shown_from_ray
        if now.has_folder:
            return log.new(to_end=not (to_the_end and now.live))
        lines = [] if now.status == protocol.PENDING else target.live_api.job_log(now.submission).splitlines()
        start, shown_from_ray = shown_from_ray, len(lines)
        return lines[start:]

    def look(now: Run, most: int | None = None) -> None:
        for line in unseen(now) if most is None else deque(unseen(now), most):
            show(line)

    look(run, tail)
    if to_the_end and run.live:
        follow(target, run, look)
