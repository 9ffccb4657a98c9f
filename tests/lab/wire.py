"""Slows the nodes' data network, and counts what a job's steps send over it."""

import json
from typing import NamedTuple

CARD = "ib0"
TRIED = 3  # rows on which a submit tries the reward
# A reward that also notes the time and its node's counters. Of two nodes, one sees all that crosses.
COUNTING_REWARD = f"""\
import json, os, time, zlib
def score(response):
    [line] = [line for line in open("/proc/net/dev") if line.strip().startswith("{CARD}:")]
    counters = [int(word) for word in line.partition(":")[2].split()]
    with open(os.environ["WIRE_LOG"], "a") as log:
        log.write(json.dumps([time.time(), counters[0], counters[8]]) + "\\n")
    return zlib.crc32(response.encode()) / 2**32
"""


class Step(NamedTuple):
    seconds: float
    received: float  # bytes, of the node on which the reward runs
    sent: float

    @property
    def bytes(self):
        return self.received + self.sent


def limit(lab, megabits):
    """Limits what each node sends in a second, or with None lifts the limit."""
    rule = f"tbf rate {megabits}mbit burst 64kb latency 100ms" if megabits else "pfifo"
    for node in lab.hosts.values():
        node.sh(f"tc qdisc replace dev {CARD} root {rule}", user="root")


def mean_step(log, responses):
    """From the middle of the second step's scores to that of the last. A step has so many responses."""
    rows = sorted(map(json.loads, log.read_text().splitlines()))
    starts = rows[TRIED + responses + responses // 2 :: responses]
    assert len(starts) > 1, f"only {len(rows)} responses were scored"
    return Step(
        *((last - first) / (len(starts) - 1) for first, last in zip(starts[0], starts[-1], strict=True))
    )
