"""The end of a run in words, for `submit` and `watch`."""

import time

from clusterctl.control import console

HOUR = 3600
DAY = 86400


def time_left(ends: float) -> str:
    """The time that is left, and the end by this machine's clock, unless that is near or years away."""
    left = max(0, ends - time.time())
    if not 60 <= left < 300 * DAY:
        return f"{console.duration(left)} left"
    clock = "%H:%M" if left < 12 * HOUR else "%a %H:%M" if left < 6 * DAY else "%b %d"
    return f"{console.duration(left)} left, ends {time.strftime(clock, time.localtime(ends))}"
