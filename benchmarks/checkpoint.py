"""A checkpoint of a 1 GB state from two learners on two lab hosts, beside an earlier commit's.

It gives the bytes between the hosts, how long training is held up, and the time until all is on disk.
"""

import argparse
import json
import re
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from clusterctl.common.data.hub import model_folder
from tests.lab import Lab, why_not
from tests.lab.lab import CONTROL, merged
from tests.trainer.inprocess import lines

MODEL = "distilbert/distilgpt2"
JOB = {
    "model": {"path": MODEL},
    "data": {"train": "prompts.jsonl"},
    "reward": {"function": "reward.py:score", "timeout": 600},
    "algorithm": {"advantage": "rloo", "kl_coef": 0.0},
    "rollout": {"backend": "transformers", "prompts": 1, "samples": 2, "max_new_tokens": 2},
    "train": {"steps": 7},
    "placement": {"learners": 2, "cpus": 1},
    "checkpoint": {"every": 2, "copies": 1},
}
# It waits until a save has ended, and notes what has crossed the head's interface by that step.
REWARD = """\
import json, os, pathlib, time
def score(response):
    run = pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"])
    while [*run.glob("checkpoints/*.partial")]:
        time.sleep(0.05)
    if (run / "metrics.jsonl").exists():
        crossed = sum(int(open(f"/sys/class/net/ib0/statistics/{way}_bytes").read()) for way in ("rx", "tx"))
        step = (run / "metrics.jsonl").read_text().count("\\n") + 1
        (run / f"crossed-{step}.json").write_text(json.dumps(crossed))
    return len(response)
"""
CASES = {  # the inventory's [cluster], and the ZeRO stage
    "own disks, stage 2": ({}, 2),
    "own disks, stage 0": ({}, 0),
    "storage, stage 2": ({"storage": "/mnt/shared"}, 2),
}


def measure(control: Path, cluster: dict[str, str], stage: int) -> tuple[float, float, float]:
    """Returns a save's bytes on the wire as a share of the state, and the medians of its two times."""
    with Lab(2, control=control) as lab:
        lab.write("prompts.jsonl", '{"prompt": "The film was"}\n')
        lab.write("reward.py", REWARD)
        lab.write("job.toml", merged(JOB, {"train": {"zero_stage": stage}}))
        store = {"object_store_memory": "3GiB"}  # Ray's default for 10 GiB of memory
        lab.inventory(cluster=cluster, nodes=dict.fromkeys(lab.hosts, store))
        lab.run("up")
        run = lab.json("submit", "job.toml")["id"]
        [folder] = [*lab.shared.glob(f"**/runs/{run}")] or [lab.run_dir(run)]
        size = sum(file.stat().st_size for file in folder.glob("checkpoints/*/*"))
        steps = lines(folder / "metrics.jsonl")
        log = (folder / "log.txt").read_text()
        crossed = [json.loads((folder / f"crossed-{line['step']}.json").read_text()) for line in steps]
    each = [later - earlier for earlier, later in pairwise(crossed)]  # every second one includes a save
    held = [line["time/save"] for line in steps if "time/save" in line]
    whole = [*map(float, re.findall(r"saved the checkpoint of step \d+ in (\S+) s", log))]
    return (fmean(each[1::2]) - fmean(each[::2])) / size, median(held), median(whole[: len(held)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path, help="an environment with the earlier clusterctl")
    parser.add_argument("--case", action="append", choices=CASES)
    options = parser.parse_args()
    reason = why_not()
    if reason:
        raise SystemExit(reason)
    model_folder(MODEL)
    controls = ({"before": options.before.absolute()} if options.before else {}) | {"now": CONTROL}
    for case in options.case or CASES:
        for name, control in controls.items():
            share, held, whole = measure(control, *CASES[case])
            times = f"training held {held:.2f} s, whole after {whole:.1f} s"
            print(f"{case}, {name}: {share:.2f} states between the hosts, {times}", flush=True)


if __name__ == "__main__":
    main()
