"""Runs on a cluster: asks Ray for each case's groups in order, and prints whether all were placed.

A group of its own first takes from each node what the case's node does not have.
"""

import json
import sys
import time
from pathlib import Path

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group


def placed(group, patience):
    """False once Ray has found no room for `patience` seconds."""
    since = time.monotonic()
    while (row := placement_group_table(group))["state"] != "CREATED":
        if row["stats"]["scheduling_state"] not in ("NO_RESOURCES", "INFEASIBLE"):
            since = time.monotonic()
        if time.monotonic() - since > patience:
            return False
        time.sleep(0.01)
    return True


def on(node, bundle):
    return bundle | {f"node:{node['NodeManagerAddress']}": 0.001}


def judge(case, nodes):
    surplus = [
        on(node, {name: node["Resources"][name] - size[name] for name in size})
        for node, size in zip(nodes, case["nodes"], strict=True)
    ]
    groups = [placement_group(surplus)]
    assert groups[0].wait(30)
    try:
        for strategy, bundles in case["groups"]:
            if strategy == "pinned":  # as TransferQueue deals out its actors
                turn = sorted(nodes, key=lambda node: node["NodeID"])
                strategy, bundles = "PACK", [on(turn[i % len(turn)], one) for i, one in enumerate(bundles)]
            groups.append(placement_group(bundles, strategy))
            if not placed(groups[-1], case["patience"]):
                return False
        return True
    finally:
        for group in reversed(groups):
            remove_placement_group(group)
        deadline = time.monotonic() + 30
        while any(
            ray.available_resources().get(name) != ray.cluster_resources()[name] for name in ("CPU", "GPU")
        ):
            assert time.monotonic() < deadline
            time.sleep(0.02)


ray.init(logging_level="error")
cluster = sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"])
print("verdicts:", json.dumps([judge(case, cluster) for case in json.loads(Path(sys.argv[1]).read_text())]))
