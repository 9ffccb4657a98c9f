"""Samples the stacks and the activity of a run's processes on the nodes other than the head.

Usage: `python -m clusterctl.runner.stalls.probe SUBMISSION [insist]`. It prints one line of JSON for each
node: the node's name, and either its samples or the reason why it gave none.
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
        (name, nodes.start(node_id, stacks.sample, submission, bool(insist)))
        for node_id, name in nodes.others().items()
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
