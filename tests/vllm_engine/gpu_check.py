"""Run each CUDA path of the trainer as a short job through the installed command, and print a table."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

REPO = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("clusterctl")
STEPS = 4
MAX_GAP = 0.1  # between the sampler's log-probs and the trainer's; bf16 rounding stays well below
MIN_KL = 0.02  # a policy that has moved this far would show a larger gap, had the sync done nothing
JOB_SECONDS = 1800

# These are laid over the demo's job.
BASE = f"""
    name=gpu-check rollout.backend=vllm rollout.prompts=16 rollout.max_new_tokens=16 train.steps={STEPS}
    train.lr=3e-5 data.max_eval_prompts=4 placement.learners=1 placement.engines=1 env.VLLM_LOGGING_LEVEL=INFO
"""
PAIR = "placement.learners=2 placement.engines=2"
SPLIT = "placement.mode=split"
PARALLEL = "placement.tensor_parallel=2"


@dataclass(frozen=True)
class Check:
    name: str
    gpus: int
    route: str | None  # that the weights must take on GPUs
    settings: str = ""
    resumes: bool = False


CHECKS = [
    Check("shared", 1, "ipc"),
    Check("plain-transfer", 1, "plain", "rollout.weight_transfer=plain"),
    Check("offload", 1, "ipc", "train.offload=true train.gradient_checkpointing=true"),
    Check("lora", 1, "ipc", "train.lora_rank=8 train.lr=2e-3"),
    Check("resume", 1, "ipc", "checkpoint.every=2", resumes=True),
    Check("reward-model", 1, "ipc", 'reward={model="cross-encoder/ms-marco-MiniLM-L6-v2"}'),
    Check("transformers", 1, None, "rollout.backend=transformers"),
    Check("shared-zero3", 2, "ipc", f"{PAIR} train.zero_stage=3"),
    Check("shared-zero3-resume", 2, "ipc", f"{PAIR} train.zero_stage=3 checkpoint.every=2", resumes=True),
    Check("shared-tensor-parallel", 2, "ipc", f"{PARALLEL} placement.learners=2"),
    Check("own-critic", 2, "ipc", "placement.critics=1"),
    Check("split", 2, "nccl", SPLIT),
    Check("split-tensor-parallel", 3, "nccl", f"{SPLIT} {PARALLEL}"),
    Check("split-zero3", 4, "nccl", f"{SPLIT} {PAIR} train.zero_stage=3"),
]


class Failed(Exception):
    pass


class Cluster:
    def __init__(self, inventory, folder):
        self.inventory, self.folder = inventory, folder

    def call(self, verb, *arguments):
        """The verb's JSON. What it says besides goes to commands.log."""
        command = [COMMAND, verb, "-i", self.inventory, "--json", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=JOB_SECONDS)
        with (self.folder / "commands.log").open("a") as log:
            log.write(f"$ {' '.join(map(str, command))}\n{done.stderr}{done.stdout}\n")
        if done.returncode and '"status"' not in done.stdout:
            raise Failed(f"{verb}: {done.stderr.strip()[-300:]}")
        return json.loads(done.stdout)

    def submit(self, settings, *arguments):
        run = self.call("submit", "--no-wait", *arguments, *(f"--set={setting}" for setting in settings))
        try:
            self.call("logs", run["id"], "--follow")
        except subprocess.TimeoutExpired:
            self.call("stop", run["id"], "--timeout=0")
            raise Failed(f"{run['id']} did not end within {JOB_SECONDS} s") from None
        run = next(job for job in self.call("jobs")["jobs"] if job["id"] == run["id"])
        if run["status"] != "SUCCEEDED":
            raise Failed(f"{run['id']} {run['status']}: {run['message']}")
        return run["id"]


def settings_of(check, model, device):
    return [*BASE.split(), f"model.path={model}", f"placement.device={device}", *check.settings.split()]


def run_check(cluster, check, model, device):
    settings = settings_of(check, model, device) + (["train.steps=2"] if check.resumes else [])
    run = cluster.submit(settings, REPO / "ppo.toml")
    if check.resumes:
        cluster.submit([f"train.steps={STEPS}"], "--resume", run)
    results = cluster.folder / check.name
    cluster.call("fetch", run, results, "--only=log.txt", "--only=metrics.jsonl")
    metrics = [json.loads(line) for line in (results / "metrics.jsonl").read_text().splitlines()]
    return judge(check, metrics, (results / "log.txt").read_text(errors="replace"), device)


def judge(check, metrics, log, device):
    """What was seen, or `Failed`."""
    gap, kl = max(line["rollout/gap"] for line in metrics), metrics[-1]["kl"]
    route = check.route and (check.route if device == "cuda" else "plain")
    sleeps = device == "cuda" and route and SPLIT not in check.settings
    freed = min(map(float, re.findall(r"Sleep mode freed ([\d.]+) GiB", log)), default=0)
    for wrong, problem in [
        ([line["step"] for line in metrics] != list(range(1, STEPS + 1)), "steps are missing or doubled"),
        (gap > MAX_GAP, f"the sampler's log-probs are {gap:.3f} from the trainer's"),
        (kl < MIN_KL, f"the policy hardly moved (KL {kl:.4f}), so the syncs prove nothing"),
        (route and f"weight transfer: {route}" not in log, f"the weights did not go by {route}"),
        (sleeps and not freed, "sleep freed no memory"),
        (check.resumes and "resumed from the checkpoint of step 2" not in log, "it did not resume"),
    ]:
        if wrong:
            raise Failed(problem)
    seen = [
        f"gap {gap:.4f}",
        f"KL {kl:.3f}",
        route and f"by {route}",
        sleeps and f"sleep frees {freed:g} GiB",
    ]
    return ", ".join(filter(None, seen))


def run_all(cluster, checks, model, device):
    """Prints a row for each check as it ends. Returns their results."""
    nodes = cluster.call("status")["nodes"]
    gpus = int(sum(node["resources"].get("GPU", 0) for node in nodes))
    print(f"{'check':24}{'GPUs':>4}  {'result':8}{'time':>6}  detail", flush=True)
    for check in checks:
        start = time.monotonic()
        if (gpus < check.gpus) if device == "cuda" else (PARALLEL in check.settings):
            result, detail = "not run", f"needs {check.gpus} GPU{'s' * (check.gpus > 1)}; there are {gpus}"
        else:
            try:
                result, detail = "ok", run_check(cluster, check, model, device)
            except Failed as failure:
                result, detail = "FAILED", " ".join(str(failure).split())
        print(
            f"{check.name:24}{check.gpus:4}  {result:8}{time.monotonic() - start:4.0f} s  {detail}",
            flush=True,
        )
        yield result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-i", "--inventory", help="a cluster that is up; default: start one on this machine")
    parser.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct")
    parser.add_argument("--only", nargs="+", choices=[check.name for check in CHECKS], metavar="CHECK")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries out this script")
    options = parser.parse_args()
    checks = [check for check in CHECKS if not options.only or check.name in options.only]

    folder = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    cluster = Cluster(options.inventory or folder / "inventory.toml", folder)
    print(f"Logs are in {folder}", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-runs-", dir="/var/tmp") as runs:
        try:
            if not options.inventory:
                cpus = "cpus = 4\n" if options.device == "cpu" else ""
                node = f'[nodes.here]\nhost = "local"\ndata_dir = "{runs}"\n{cpus}'
                cluster.inventory.write_text(f'[cluster]\nname = "gpu-check"\n{node}')
                cluster.call("up")
            results = list(run_all(cluster, checks, options.model, options.device))
        finally:
            if not options.inventory:
                cluster.call("down", "--force")
    print(", ".join(f"{results.count(result)} {result.lower()}" for result in ("ok", "FAILED", "not run")))
    return int("FAILED" in results or "ok" not in results)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failed, subprocess.TimeoutExpired) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
