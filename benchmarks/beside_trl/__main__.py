"""`make bench-trl`: GRPO and SFT by the built-in trainer and by TRL, in turn, on the same work and cores.

Ours runs through `clusterctl submit` on one lab host, so Ray's costs count. TRL gets the CPU settings that
our learners make for themselves.
"""

import argparse
import hashlib
import json
import math
import sys
import urllib.request
from pathlib import Path
from statistics import fmean, median

from benchmarks.beside_trl import runs
from benchmarks.beside_trl.cases import CASES, MODEL, WINDOW, Case, Problem
from benchmarks.beside_trl.runs import Run
from clusterctl.common.data.hub import model_folder
from tests.lab import REPO, Lab, why_not
from tests.lab.modes import open_to_all

GSM8K = (
    "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
    "/grade_school_math/data/train.jsonl"
)
GSM8K_SHA256 = "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465"
DOWNLOADED = REPO / ".build/gsm8k-train.jsonl"
SAME_LOSS = 1e-3
ROW = "{:<12}{:>12}{:>8}{:>8}{:>12}{:>8}"


def read_problems(file: Path | None) -> list[Problem]:
    try:
        if not (file or DOWNLOADED.exists()):
            with urllib.request.urlopen(GSM8K, timeout=60) as response:
                DOWNLOADED.write_bytes(response.read())
        data = (file or DOWNLOADED).read_bytes()
    except OSError as error:
        sys.exit(f'cannot read {file or GSM8K}: {error}; name a copy of it by ARGS="--gsm8k FILE"')
    if hashlib.sha256(data).hexdigest() != GSM8K_SHA256:
        sys.exit(f"{file or DOWNLOADED} is not GSM8K's train.jsonl; replace it by {GSM8K}")
    return [json.loads(line) for line in data.splitlines()]


def speed(seeds: list[Run]) -> float:
    """Returns the median step's response tokens a second. The first step of a run warms up."""
    return median(step["response/tokens"] / step["time/step"] for run in seeds for step in run[1:])


def peak_gib(seeds: list[Run]) -> float:
    return max(run[-1]["memory/learner"] for run in seeds) / 2**30


def time_to(target: float, run: Run) -> str:
    for end in range(WINDOW, len(run) + 1):
        if fmean(step["reward/mean"] for step in run[end - WINDOW : end]) >= target:
            return f"{sum(step['time/step'] for step in run[:end]):.0f} s ({end} steps)"
    return "not reached"


def other_work(ours: Run, trl: Run) -> str | None:
    """Says what would make the ratio of the speeds unfair."""
    for step, theirs in zip(ours, trl, strict=True):
        if step.get("policy/skipped"):
            return f"in step {step['step']} ours skipped a response with no advantage, which TRL computes"
        if "loss" in step and step["response/tokens"] != theirs["response/tokens"]:
            return f"step {step['step']} has other tokens than TRL's"
        if "loss" in step and not math.isclose(step["loss"], theirs["loss"], rel_tol=SAME_LOSS):
            return f"the loss of step {step['step']} is {step['loss']:.4f}, and TRL's {theirs['loss']:.4f}"
    return None


def measure(lab: Lab, name: str, case: Case, problems: list[Problem], seeds: range) -> None:
    ours = []
    trl = []
    rows = case.rows(problems)
    for seed in seeds:
        ours.append(runs.ours(lab, case.job(seed), rows))
        trl.append(runs.trl(case.job(seed), rows, case.trl_pass))
        with runs.STEPS.open("a") as out:
            print(json.dumps({"case": name, "seed": seed, "ours": ours[-1], "trl": trl[-1]}), file=out)
        reason = other_work(ours[-1], trl[-1])
        if reason:
            sys.exit(f"{name} is not the same work on both sides: {reason}")
    speeds = f"{speed(ours):.1f}", f"{speed(trl):.1f}", f"{speed(ours) / speed(trl):.2f}"
    print(ROW.format(name, *speeds, f"{peak_gib(ours):.2f}", f"{peak_gib(trl):.2f}"), flush=True)
    for side, found in (("ours", ours), ("TRL", trl)) if case.target else ():
        times = ", ".join(time_to(case.target, run) for run in found)
        print(f"  {side} to a reward of {case.target}, by seed: {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=CASES, default=CASES, metavar="CASE", help=", ".join(CASES)
    )
    parser.add_argument("--gsm8k", type=Path, help="its train.jsonl; by default it is downloaded from GitHub")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, help="how many; by default 1, and more for the time to a reward")
    options = parser.parse_args()
    if options.seed < 0 or (options.seeds is not None and options.seeds < 1):
        parser.error("--seeds must be 1 or more, and --seed 0 or more")
    reason = why_not()
    if reason:
        sys.exit(reason)
    problems = read_problems(options.gsm8k)
    open_to_all(model_folder(MODEL).parents[1])  # the lab has no way out, and sees this machine's cache
    runs.STEPS.write_text("")
    print(f"{MODEL} in fp32 on {runs.CORES} cores; each step's metrics go to {runs.STEPS}")
    print(ROW.format("", "tokens/s", "TRL", "ratio", "peak GiB", "TRL"), flush=True)
    with Lab(1) as lab:
        runs.start(lab)
        for name in options.only:
            seeds = range(options.seed, options.seed + (options.seeds or CASES[name].seeds))
            measure(lab, name, CASES[name], problems, seeds)


if __name__ == "__main__":
    main()
