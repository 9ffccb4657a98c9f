"""The work that both trainers get: a job file, prompts, and the settings that suit it to the GPUs."""

import json
import random
import tomllib
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.machine import Gpus
from clusterctl.common.config.load import override, validate
from clusterctl.common.config.memory_choices import GIB
from clusterctl.common.config.ppo import PpoJob
from clusterctl.control.engines.memory.shape import Shape

JOBS = Path(__file__).with_name("jobs")
CASES = ("ppo", "grpo")
FULL_SIZE = 64 * GIB  # GPUs with less memory in all are slower too, and get fewer prompts a step
STATE_SHARE = 0.6  # of a GPU; where weights, gradients and Adam's state would take more, both use LEAN
LEAN = {  # verl cannot give a critic an adapter
    "ppo": ["train.offload=true"],
    "grpo": ["train.lora_rank=32", "train.lr=1e-5"],
}
TINY = {"ppo": ["rollout.prompts=16"], "grpo": ["rollout.prompts=4", "rollout.samples=4"]}
TINY_TOO = ["train.batch=8", "rollout.max_new_tokens=48", "rollout.enforce_eager=true"]
QUESTIONS = (
    "What is {a} times {b}, less {c}?",
    "A tank holds {a} litres and loses {c} percent of its water a day. When are fewer than {b} litres left?",
    "Find all whole numbers x and y for which {a} x + {b} y = {c}, or prove that there are none.",
    "How many numbers below {a}{b} have digits that add up to {c}? Check your count in a second way.",
)


@dataclass(frozen=True)
class Work:
    case: str
    shape: Shape
    settings: list[str]  # for `--set`, on both sides

    @property
    def file(self) -> Path:
        return JOBS / f"{self.case}.toml"

    @property
    def job(self) -> PpoJob:
        return job_of(self.case, self.settings)

    def __str__(self) -> str:
        rollout = self.job.rollout
        train = self.job.train
        lean = f", LoRA {train.lora_rank}" * (train.lora_rank > 0) + ", optimizer offloaded" * train.offload
        return (
            f"{self.case}: {self.shape.parameters / 1e6:,.1f}M parameters, {rollout.prompts} prompts x "
            f"{rollout.samples}, up to {rollout.max_new_tokens} tokens{lean}"
        )


def job_of(case: str, settings: list[str]) -> PpoJob:
    document = tomllib.loads((JOBS / f"{case}.toml").read_text())
    for setting in settings:
        override(document, setting)
    return validate(PpoJob, document, f"{case}.toml with --set")


def state_bytes(job: PpoJob, shape: Shape, gpus: Gpus) -> float:
    """On each GPU: bf16 weights and gradients, a share of the fp32 ones and of Adam, and the reference."""
    each = 2 if job.train.lora_rank else 4 if job.train.offload else 4 + 16 / len(gpus.indices)
    return shape.parameters * (each * (1 + job.has_critic) + 2)


def suited(case: str, shape: Shape, gpus: Gpus | None) -> list[str]:
    """The settings that make the job fit the GPUs, and the time."""
    if gpus is None:
        return TINY[case] + TINY_TOO
    job = job_of(case, [])
    count = len(gpus.indices)
    settings = [f"placement.learners={count}"]
    total = count * gpus.memory
    if total < FULL_SIZE:
        part = 2 if 2 * total >= FULL_SIZE else 4
        settings += [f"rollout.prompts={job.rollout.prompts // part}", f"train.batch={job.batch // part}"]
    return settings + (LEAN[case] if state_bytes(job, shape, gpus) > STATE_SHARE * gpus.memory else [])


def prompts(count: int) -> str:
    """As JSON lines. They all differ, and run from easy to hard, so that responses differ in length."""
    rng = random.Random(0)

    def question(number: int) -> str:
        text = rng.choice(QUESTIONS).format(
            a=rng.randint(200, 999), b=rng.randint(11, 99), c=rng.randint(5, 30)
        )
        return f"Problem {number}. {text} Reason step by step, and put the answer in \\boxed{{}}."

    return "".join(json.dumps({"prompt": question(number)}) + "\n" for number in range(count))
