"""Lists of hosts as people have them: names, ranges such as gpu[01-04], and MPI or DeepSpeed hostfiles."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from clusterctl.config.load import read_text
from clusterctl.errors import BadInput

MAX_HOSTS = 1024
_RANGE = re.compile(r"\[([^]]*)]")


def parse(words: Iterable[str]) -> dict[str, int | None]:
    """Each host once, in order, with its `slots` if a hostfile gave any."""
    hosts: dict[str, int | None] = {}
    for word in words:
        lines = read_text(Path(word)).splitlines() if "/" in word or Path(word).is_file() else [word]
        for fields in filter(None, (line.partition("#")[0].split() for line in lines)):
            slots = re.search(r"\bslots ?= ?(\d+)", " ".join(fields[1:]))
            for pattern in re.findall(r"(?:\[[^]]*]|[^,])+", fields[0]):
                for host in islice(_expand(pattern), MAX_HOSTS + 1):
                    hosts[host] = int(slots[1]) if slots else hosts.get(host)
            if len(hosts) > MAX_HOSTS:
                raise BadInput(f"{word}: more than {MAX_HOSTS} hosts, which is the limit; check the range")
    if not hosts:
        raise BadInput("no host was named; give names, a range like 'gpu[01-04]', or a hostfile")
    return hosts


def _expand(pattern: str) -> Iterator[str]:
    found = _RANGE.search(pattern)
    if not found:
        yield pattern
        return
    for part in found[1].split(","):
        span = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise BadInput(
                f"{pattern}: [{found[1]}] is not a range; write it like gpu[01-04] or gpu[1,3,5-7]"
            )
        for number in range(int(span[1]), int(span[2] or span[1]) + 1):
            for rest in _expand(pattern[found.end() :]):
                yield f"{pattern[: found.start()]}{number:0{len(span[1])}}{rest}"
