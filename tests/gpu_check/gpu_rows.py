"""The rows of `make gpu-check`: each is a short job, and what its log and metrics must show."""

import re
from dataclasses import dataclass

STEPS = 4
MAX_GAP = 0.1  # between the sampler's log-probs and the trainer's; bf16 rounding stays well below
MIN_KL = 0.02  # a policy that has moved this far would show a larger gap, had the sync done nothing

ONE_GPU, MANY_GPUS, HOSTS, MORE = GROUPS = "one-gpu", "many-gpus", "hosts", "more"

# These are laid over the demo's job. A step has several full micro-batches, as the memory estimate assumes.
BASE = f"""
    name=gpu-check rollout.backend=vllm rollout.enforce_eager=true rollout.prompts=32
    rollout.max_new_tokens=16 data.max_prompt_tokens=48 data.max_eval_prompts=4
    train.steps={STEPS} train.lr=1e-4 train.micro_tokens=256
    placement.learners=1 placement.engines=1 env.VLLM_LOGGING_LEVEL=INFO
"""
TINY = "train.lr=2e-3"
LORA = "train.lora_rank=8 train.lr=2e-3"
PLAIN = "rollout.weight_transfer=plain"
ZERO3 = "train.zero_stage=3"
PAIR = "placement.learners=2 placement.engines=2"
SPLIT = "placement.mode=split"
PARALLEL = "placement.tensor_parallel=2"
SAVES = "checkpoint.every=2"
ONE_CARD = f"{SPLIT} rollout.gpu_memory_utilization=0.3"  # the engine leaves room for the other hosts
LAG = "rollout.lag=1"
AS_PLANNED = (
    "rollout.gpu_memory_utilization=0.4 train.gradient_checkpointing=true"  # as the estimate has them
)
TRANSFORMERS = "rollout.backend=transformers"


@dataclass(frozen=True)
class Check:
    name: str
    gpus: int  # in the group HOSTS, so many hosts that share one
    route: str | None  # that the weights must take on GPUs
    settings: str = ""
    group: str = ONE_GPU
    model: str | None = None  # a tiny random one, in place of the user's
    reward_model: bool = False
    resumes: bool = False
    then: str = ""  # settings of the resumed run
    memory: bool = False  # the plan's estimate is held against the peak

    @property
    def tiny_models(self):
        return {self.model, "reward" if self.reward_model else None} - {None}


# Starting an engine is most of a row's time, so each row of ONE_GPU tries several things, and only the first
# compiles. The rows of MORE take them apart. None run side by side: vLLM asserts that the free memory of
# its GPU does not rise while it starts, nor fall while it goes to sleep.
CHECKS = [
    Check("shared", 1, "ipc", f"rollout.enforce_eager=false {AS_PLANNED}", memory=True),
    Check("transformers", 1, None, f"{TRANSFORMERS} {AS_PLANNED}", memory=True),
    Check("lora-reward-model", 1, "plain", LORA, reward_model=True),
    Check("gemma2-plain", 1, "plain", f"{PLAIN} {LAG}", model="gemma2"),
    Check(
        "zero3-offload-resume",
        1,
        "ipc",
        f"{ZERO3} train.offload=true {SAVES}",
        model="llama",
        resumes=True,
        then=TRANSFORMERS,
    ),
    Check("shared-zero3", 2, "ipc", f"{PAIR} {ZERO3}", MANY_GPUS),
    Check("shared-zero3-resume", 2, "ipc", f"{PAIR} {ZERO3} {SAVES}", MANY_GPUS, resumes=True),
    Check("shared-tensor-parallel", 2, "ipc", f"{PARALLEL} placement.learners=2", MANY_GPUS),
    Check("own-critic", 2, "ipc", "placement.critics=1", MANY_GPUS),
    Check("split", 2, "nccl", f"{SPLIT} {LAG}", MANY_GPUS),
    Check("split-tensor-parallel", 3, "nccl", f"{SPLIT} {PARALLEL}", MANY_GPUS),
    Check("split-zero3", 4, "nccl", f"{SPLIT} {PAIR} {ZERO3}", MANY_GPUS),
    Check("hosts-split", 2, "nccl", ONE_CARD, HOSTS),
    Check("hosts-zero3", 3, "nccl", f"{ONE_CARD} placement.learners=2 {ZERO3}", HOSTS),
    Check(
        "hosts-zero3-gemma2-lora",
        3,
        "plain",
        f"{ONE_CARD} placement.learners=2 {ZERO3} {LORA} train.lr=2e-2",
        HOSTS,
        model="gemma2",
    ),
    Check("qwen3.5", 1, "ipc", group=MORE, model="qwen3_5_text"),
    Check("qwen3-moe", 1, "ipc", group=MORE, model="qwen3_moe"),
    Check("zero3", 1, "ipc", ZERO3, MORE),
    Check("plain-transfer", 1, "plain", PLAIN, MORE),
    Check("offload", 1, "ipc", "train.offload=true", MORE),
    Check("lora", 1, "plain", LORA, MORE),
    Check("resume", 1, "ipc", SAVES, MORE, resumes=True),
    Check("reward-model", 1, "ipc", group=MORE, reward_model=True),
]


class Failed(Exception):
    pass


def chosen(names):
    """The rows that these names of rows and groups stand for."""
    return [check for check in CHECKS if check.name in names or check.group in names]


def settings_of(check, model, device):
    return [
        *BASE.split(),
        f"model.path={model}",
        f"placement.device={device}",
        *(["placement.cpus=1"] if device == "cpu" else []),
        *([TINY] if check.model else []),
        *check.settings.split(),
    ]


def judge(check, metrics, log, device):
    """What was seen, or `Failed`."""
    if [line["step"] for line in metrics] != list(range(1, STEPS + 1)):
        raise Failed("steps are missing or doubled")
    gap, kl = max(line.get("rollout/gap", 0) for line in metrics), metrics[-1]["kl"]
    route = check.route and (check.route if device == "cuda" else "plain")
    sleeps = device == "cuda" and route and SPLIT not in check.settings
    freed = min(map(float, re.findall(r"Sleep mode freed ([\d.]+) GiB", log)), default=0)
    hosts = len(set(re.findall(r"note: \w+ \d+ is on (\S+)", log)))
    for wrong, problem in [
        (gap > MAX_GAP, f"the sampler's log-probs are {gap:.3f} from the trainer's"),
        (kl < MIN_KL, f"the policy hardly moved (KL {kl:.4f}), so the syncs prove nothing; raise train.lr"),
        (route and f"weight transfer: {route}" not in log, f"the weights did not go by {route}"),
        (sleeps and not freed, "sleep freed no memory"),
        (check.resumes and "resumed from the checkpoint of step 2" not in log, "it did not resume"),
        (check.group == HOSTS and hosts != check.gpus, f"it ran on {hosts} of {check.gpus} hosts"),
    ]:
        if wrong:
            raise Failed(problem)
    seen = [
        f"gap {gap:.4f}",
        f"KL {kl:.3f}",
        route and f"by {route}",
        sleeps and f"sleep frees {freed:g} GiB",
        hosts > 1 and f"on {hosts} hosts",
    ]
    return ", ".join(filter(None, seen))
