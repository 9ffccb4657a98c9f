"""A GRPO step over a slow link between two hosts, beside an earlier commit's; and verl's bytes for it."""

import argparse
import json
from functools import reduce
from pathlib import Path

from tests.control.engines.test_real_trainers import ON_CPUS, PATIENCE, VLLM_ON_CPUS, rows
from tests.lab import REPO, Lab, copy_for_all, wire
from tests.lab.lab import CONTROL, merged
from tests.lab.machine import until
from tests.trainer import counted_job

LAYERS = 4
ONE_REDUCTION = {"actor_rollout_ref.actor.fsdp_config.use_no_sync_for_gradient_accumulation": True}
VERL_CASES = {"default": {}, "tuned": {"train": {"zero_stage": 2}, "extra": ONE_REDUCTION}}


def built_in(control: Path, megabits: int) -> dict[str, tuple[wire.Step, int]]:
    """The job with its 8 passes, and with the one pass that it takes where memory is plenty."""
    with Lab(2, control=control) as lab:
        job, parameters = counted_job.save(lab, LAYERS)
        lab.run("up")
        wire.limit(lab, megabits)
        jobs = {"8 passes": job, "1 pass": merged(job, {"train": {"micro_batch": None}})}
        return {
            name: (counted_job.run(lab, one, name.replace(" ", "-"))[0], parameters)
            for name, one in jobs.items()
        }


def verl(runtime: Path, changes: dict) -> tuple[wire.Step, int]:
    """On a link at full speed, since only its bytes count. A CPU stands in for each node's one GPU."""
    with Lab(2, runtime=runtime) as lab:
        job, parameters = counted_job.save(lab, LAYERS)
        copy_for_all(REPO / "tests/control/engines/verl_on_cpu.py", lab.shared)
        nodes = {name: {"gpus": 1, "cpus": 16} for name in lab.hosts}
        lab.inventory(nodes=nodes, env=ON_CPUS["verl"]["env"] | VLLM_ON_CPUS)
        lab.run("up")
        endless = {"engine": "verl", "train": {"steps": 1000}, "env": {"WIRE_LOG": "/mnt/shared/verl.wire"}}
        lab.write("job.toml", reduce(merged, [job, ON_CPUS["verl"]["job"], endless, changes]))
        folder = lab.run_dir(lab.json("submit", "job.toml", "--no-wait")["id"])
        log = lab.shared / "verl.wire"

        def has_three_steps() -> bool:
            has_ended = any(json.loads(file.read_text()).get("ended") for file in folder.glob("state.json"))
            assert not has_ended, (folder / "log.txt").read_text()[-5000:]
            return len(rows(folder / "metrics.jsonl")) >= 3

        until(has_three_steps, PATIENCE)
        return wire.mean_step(log, counted_job.PROMPTS * counted_job.SAMPLES), parameters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path, help="an environment with the earlier clusterctl")
    parser.add_argument("--verl", type=Path, help="an environment with verl's CPU build")
    parser.add_argument("--megabits", type=int, default=100)
    options = parser.parse_args()

    def show(name: str, step: wire.Step, parameters: int, remark: str = "") -> None:
        each = step.bytes / parameters / counted_job.LEARNERS
        print(
            f"{name:28} {step.bytes / 1e6:7.1f} MB {each:6.1f} bytes a parameter each  {remark}", flush=True
        )

    if options.before:
        before, now = (built_in(one.absolute(), options.megabits) for one in (options.before, CONTROL))
        for case, (step, parameters) in now.items():
            old = before[case][0]
            show(f"before, {case}", old, parameters, f"{old.seconds:.2f} s")
            show(
                f"now, {case}", step, parameters, f"{step.seconds:.2f} s, {old.seconds / step.seconds:.1f} x"
            )
    for name, changes in VERL_CASES.items() if options.verl else ():
        show(f"verl, 8 passes, {name}", *verl(options.verl.absolute(), changes))


if __name__ == "__main__":
    main()
