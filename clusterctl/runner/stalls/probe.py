"""`python -m clusterctl.runner.stalls.probe SUBMISSION [insist]`: samples a run's processes on the
other nodes.

It prints a line of JSON for each node: its name, and its samples or else the cause.
"""

import json
import sys
import time

import ray

from clusterctl.node.jobs import stacks
from clusterctl.runner import nodes

SECONDS = 60


def main(submission: str, insist: str = "") -> None:
    nodes.connect()
    calls = [
        (name, nodes.start(at, stacks.sample, submission, bool(insist)))
        for at, name in nodes.others().items()
    ]
    deadline = time.monotonic() + SECONDS
    for name, call in calls:
        try:
            found = ray.get(call, timeout=max(0, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            found = nodes.cause(error)
        print(json.dumps([name, found]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
