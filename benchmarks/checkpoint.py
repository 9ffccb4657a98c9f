"""How long a checkpoint of a 1 GB state holds training up, beside the time until it is whole on the disk.

It trains distilgpt2 through `submit` on one lab host. Waiting for the disk would cost the second time.
"""

import re
import statistics
import sys

from clusterctl.data.hub import model_folder
from tests.lab import Lab, why_not
from tests.trainer.inprocess import lines

MODEL = "distilbert/distilgpt2"
JOB = {
    "model": {"path": MODEL},
    "data": {"train": "prompts.jsonl"},
    "reward": {"function": "reward.py:score"},
    "algorithm": {"advantage": "rloo", "kl_coef": 0.0},
    "rollout": {"backend": "transformers", "prompts": 2, "samples": 2, "max_new_tokens": 8},
    "train": {"steps": 41},
    "checkpoint": {"every": 8},
}


def main() -> None:
    if reason := why_not():
        sys.exit(reason)
    model_folder(MODEL)
    with Lab(1) as lab:
        lab.write("prompts.jsonl", '{"prompt": "The film was"}\n')
        lab.write("reward.py", "def score(response):\n    return len(response)\n")
        lab.write("job.toml", JOB)
        lab.inventory(nodes={"n1": {"object_store_memory": "3GiB"}})  # Ray's default for 10 GiB of memory
        lab.run("up")
        folder = lab.run_dir(lab.json("submit", "job.toml")["id"])
        size = sum(file.stat().st_size for file in folder.glob("checkpoints/*/*"))
        steps, log = lines(folder / "metrics.jsonl"), (folder / "log.txt").read_text()
    whole = [*map(float, re.findall(r"saved the checkpoint of step \d+ in (\S+) s", log))]
    held = [line["time/save"] for line in steps if "time/save" in line]
    print(f"a state of {size / 1e9:.2f} GB; the steps take", *(f"{line['time/step']:.1f}" for line in steps))
    print("until it is whole", *(f"{one:.2f}" for one in whole))
    print("training held up ", *(f"{one:.2f}" for one in held))
    print(f"ratio {statistics.median(held or whole) / statistics.median(whole):.2f}")


if __name__ == "__main__":
    main()
