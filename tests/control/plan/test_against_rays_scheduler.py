"""Seeded random clusters and jobs, judged by the plan and by Ray's real scheduler on logical GPUs."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

from tests.control.engines.kit import JOB, box_script, inventory, planned, script_plan

CASES = 240
BATCHES = {"rollout": {"prompts": 27720, "samples": 1}}  # any number of ranks up to 12 divides it


def random_plan(chance, cluster, folder):
    kind = chance.choice(["builtin", "openrlhf", "verl", "command", "simplerl", "simplerl"])
    if kind == "simplerl":
        sizes = chance.choice([1, 2, 4]), chance.choice([1, 2, 4, 8]), chance.randint(1, 6)
        return script_plan(cluster, folder, box_script(*sizes, hosts=chance.randint(1, 2)))
    job = {
        "engine": kind,
        "driver": chance.choice([{}, {}, {"gpus": 1}, {"cpus": 3}, {"gpus": 2, "cpus": 2}]),
    }
    if kind == "command":
        needs = {"workers": chance.randint(1, 5), "gpus": chance.randint(1, 4), "cpus": chance.randint(0, 8)}
        return planned(cluster, job | {"command": "true", "needs": needs})
    width = chance.choice([1, 2, 4])
    placement = {"learners": width * chance.randint(1, 12 // width), "tensor_parallel": width}
    if kind != "verl" and chance.random() < 0.6:
        placement |= {"mode": "split", "learners": chance.randint(1, 6), "engines": chance.randint(1, 3)}
    if kind == "builtin":
        placement |= {"device": "cuda", "cpus": chance.randint(1, 3)}
    return planned(cluster, JOB | BATCHES | job, placement=placement)


def requests(plan):
    """The groups as the trainer makes them. A group of one stands for a plain actor."""
    groups, claims = [], plan.demand.claims
    if getattr(plan.launch and plan.launch.job, "engine", "") == "builtin":
        claims = [claim for claim in claims if claim.roles == ("driver",)]
    for claim in claims:
        if claim.strategy == "STRICT_PACK":
            groups += [("STRICT_PACK", [{"GPU": 1, "CPU": 3}] * int(claim.devices))] * claim.count
        elif claim.strategy == "actors":
            groups += [("PACK", [claim.bundle])] * claim.count
        elif claim.strategy != "pinned":
            groups.append((claim.strategy, [claim.bundle] * claim.count))
        elif ("pinned", [{"CPU": 1}] * 8) not in groups:
            groups.append(("pinned", [{"CPU": 1}] * 8))
    if claims is not plan.demand.claims:
        groups.append(("PACK", plan.launch.job.placement.bundles()))
    return groups


@pytest.mark.slow
def test_the_plan_agrees_with_ray(make_lab, tmp_path):
    chance, cases, verdicts = random.Random(6), [], []
    for _ in range(CASES):
        sizes = [
            {"GPU": chance.choice([0, 1, 2, 4, 4, 6, 8]), "CPU": chance.choice([3, 6, 12, 18, 28])}
            for _ in range(3)
        ]
        plan = random_plan(
            chance, inventory(*({"gpus": s["GPU"], "cpus": s["CPU"]} for s in sizes)), tmp_path
        )
        # Ray learns late of what the last case freed, and tries again only after a pause of up to a second.
        patience = 10 if plan.outcome.verdict == "always" else 0.5
        cases.append({"nodes": sizes, "groups": requests(plan), "patience": patience})
        verdicts.append(plan.outcome.verdict)

    lab = make_lab(3)
    no_idle_workers = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    lab.inventory(nodes={name: {"gpus": 8, "cpus": 28} for name in lab.hosts}, env=no_idle_workers)
    lab.write("src/cases.json", json.dumps(cases))
    lab.write("src/judge.py", Path(__file__).with_name("judge_placements.py").read_text())
    job = {"engine": "command", "command": "python judge.py cases.json", "working_dir": "src"}
    lab.write("job.toml", job | {"needs": {"workers": 3, "gpus": 8}})
    lab.run("up")
    log = (lab.run_dir(lab.json("submit", "job.toml")["id"]) / "log.txt").read_text()
    outcomes = list(zip(verdicts, json.loads(log.partition("verdicts:")[2].splitlines()[0]), strict=True))
    print(counts := Counter(outcomes))
    wrong = [
        case
        for case, both in zip(cases, outcomes, strict=True)
        if both in (("always", False), ("never", True))
    ]
    assert wrong == []
    assert (
        counts["always", True] + counts["never", False] >= 200
        and min(counts["always", True], counts["never", False]) > 50
    )
