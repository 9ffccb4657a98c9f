"""A weight sync by patches beside one of whole tensors, between two lab hosts on a slow link.

It runs GRPO in bf16 at the default rate through `submit`. Run it with `.build/vllm/bin/python` for vLLM.
"""

import argparse
import statistics
import sys

import torch

from clusterctl.common.data.hub import model_folder
from clusterctl.trainer.sampling import patches
from tests.lab import Lab, why_not
from tests.trainer.inprocess import lines
from tests.trainer.sampling import split_runs

WHOLE_STEPS = 3
LAST = 5  # steps whose median counts


def run(lab: Lab, model: str, transfer: str, steps: int) -> list[dict[str, float]]:
    job = split_runs.job(lab, model, steps)
    job["rollout"]["weight_transfer"] = transfer
    lab.write("job.toml", job)
    return lines(lab.run_dir(lab.json("submit", "job.toml", timeout=3600)["id"]) / "metrics.jsonl")


def print_sizes() -> None:
    """For weights as small as those of most large models."""
    torch.manual_seed(0)
    weights = torch.randn(1 << 20) * 0.02
    steps = torch.randn(1 << 20)
    for dtype, integers in ((torch.bfloat16, torch.int16), (torch.float32, torch.int32)):
        for size in (3e-7, 1e-6):
            old, new = (one.to(dtype).view(integers).numpy() for one in (weights, weights + size * steps))
            change = patches.difference(0, old, new)
            print(f"{dtype}, steps of {size:g}: {change.changed / len(old):.1%} change;", end=" ")
            print(f"the patch is 1/{old.nbytes / len(change.data):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=split_runs.MODEL)
    parser.add_argument("--rate", default="100mbit", help="of the link, as tc reads it")
    parser.add_argument("--steps", type=int, default=51)
    options = parser.parse_args()
    print_sizes()
    reason = why_not()
    if reason:
        sys.exit(reason)
    model_folder(options.model)
    with Lab(2) as lab:
        lab.inventory(nodes={name: {"cpus": 1, "object_store_memory": "600MiB"} for name in lab.hosts})
        lab.run("up")
        for node in lab.hosts.values():
            node.sh(
                f"tc qdisc add dev ib0 root tbf rate {options.rate} burst 256kb latency 50ms", user="root"
            )
        patched = run(lab, options.model, "auto", options.steps)
        print("bytes at each step:", *(line["sync/bytes"] for line in patched), flush=True)
        print(f"the first sync took {patched[0]['time/sync']:.2f} s")
        print(f"{patched[-1]['sync/changed']:.2%} of the weights changed before the last", flush=True)
        whole = run(lab, options.model, "whole", WHOLE_STEPS)
    for name in ("sync/bytes", "time/sync"):
        ours, theirs = (statistics.median(line[name] for line in one[-LAST:]) for one in (patched, whole))
        print(f"{name:<12}patches {ours:,.2f}   whole {theirs:,.2f}   ratio 1/{theirs / ours:.0f}")


if __name__ == "__main__":
    main()
