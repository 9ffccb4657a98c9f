"""Formats the estimated end of a run, for `submit` and `watch`."""

import time

from clusterctl.control import console

HOUR = 3600
DAY = 86400


def time_left(ends: float) -> str:
    """Returns text like "1h38m left, ends 14:05" for a run that will end at the Unix time `ends`.

    The end is in this machine's time zone. It is left out if it is under a minute or over 300 days away.
    """
    left = max(0, ends - time.time())
    if not 60 <= left < 300 * DAY:
        return f"{console.duration(left)} left"

    if left < 12 * HOUR:
        clock = "%H:%M"
    elif left < 6 * DAY:
        clock = "%a %H:%M"
    else:
        clock = "%b %d"
    return f"{console.duration(left)} left, ends {time.strftime(clock, time.localtime(ends))}"
