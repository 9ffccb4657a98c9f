"""The rows of `make gpu-check`: each is a short job, and what its log and metrics must show."""

import re
from dataclasses import dataclass

STEPS = 4
MAX_GAP = 0.1  # between the sampler's log-probs and the trainer's; bf16 rounding stays well below
MIN_KL = 0.02  # a policy that has moved this far would show a larger gap, had the sync done nothing

ONE_GPU, MANY_GPUS, HOSTS, MORE = GROUPS = "one-gpu", "many-gpus", "hosts", "more"

DEMO, DEFAULTS = "ppo.toml", "tests/gpu_check/grpo.toml"  # the job files
EVERY_JOB = f"name=gpu-check train.steps={STEPS} env.VLLM_LOGGING_LEVEL=INFO"
FOR_CPUS = "rollout.prompts=1 rollout.max_new_tokens=72"  # the defaults would take them hours
SHORT = 64  # tokens; sequences up to this stay within one block of an attention kernel
# These are laid over the demo's job. A step has several full micro-batches, as the memory estimate assumes.
BASE = """
    rollout.backend=vllm rollout.enforce_eager=true rollout.prompts=32
    rollout.max_new_tokens=16 data.max_prompt_tokens=48 data.max_eval_prompts=4
    train.lr=1e-4 train.micro_tokens=256
    placement.learners=1 placement.engines=1
"""
TINY = "train.lr=2e-3"
LORA = "train.lora_rank=8 train.lr=2e-3"
PLAIN = "rollout.weight_transfer=plain"
PATCHES = "patches"
BY_PATCHES = f"rollout.weight_transfer={PATCHES}"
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
GRAPHS = "rollout.enforce_eager=false"
GRPO = "algorithm.advantage=grpo rollout.prompts=8 rollout.samples=4"
SAMPLERS_OWN = "algorithm.old_logprobs=sampler train.batch=16"
KERNELS = ("FlashAttention", "Liger's RMSNorm", "Liger's SwiGLU", "Liger's RoPE")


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
    job: str = DEMO
    fast_paths: tuple[str, ...] = ()  # that must pass their checks on GPUs
    logs: tuple[str, ...] = ()  # what the log must hold on GPUs

    @property
    def tiny_models(self):
        return {self.model, "reward" if self.reward_model else None} - {None}


# Starting an engine is most of a row's time, so each row of ONE_GPU tries several things, and only three
# compile. The rows of MORE take them apart. None run side by side: vLLM asserts that the free memory of
# its GPU does not rise while it starts, nor fall while it goes to sleep.
CHECKS = [
    Check("grpo", 1, "ipc", f"{LAG} placement.learners=1", job=DEFAULTS),
    Check("shared", 1, "ipc", f"{GRAPHS} {AS_PLANNED}", memory=True),
    Check("transformers", 1, None, f"{TRANSFORMERS} {AS_PLANNED}", memory=True),
    Check("lora-reward-model", 1, "plain", f"{LORA} {GRAPHS} {LAG}", reward_model=True),
    Check("kernels", 1, None, f"{TRANSFORMERS} {GRPO} {SAMPLERS_OWN}", model="llama", fast_paths=KERNELS),
    Check(
        "linear-attention",
        1,
        None,
        TRANSFORMERS,
        model="qwen3_5_text",
        fast_paths=("flash-linear-attention's chunk", "flash-linear-attention's fused_recurrent"),
        logs=("linear attention: flash-linear-attention's kernel",),
    ),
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
    Check("split-patches", 2, PATCHES, f"{SPLIT} {BY_PATCHES}", MANY_GPUS),
    Check("split-parallel-patches", 3, PATCHES, f"{SPLIT} {PARALLEL} {BY_PATCHES}", MANY_GPUS),
    Check("hosts-split", 2, PATCHES, ONE_CARD, HOSTS, fast_paths=("weight patches",)),
    Check("hosts-split-nccl", 2, "nccl", f"{ONE_CARD} rollout.weight_transfer=whole", HOSTS),
    Check("hosts-zero3", 3, PATCHES, f"{ONE_CARD} placement.learners=2 {ZERO3}", HOSTS),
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
        *EVERY_JOB.split(),
        *(BASE if check.job == DEMO else FOR_CPUS if device == "cpu" else "").split(),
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
    route = check.route and (check.route if device == "cuda" or check.route == PATCHES else "plain")
    sleeps = device == "cuda" and route and SPLIT not in check.settings
    freed = min(map(float, re.findall(r"Sleep mode freed ([\d.]+) GiB", log)), default=0)
    hosts = len(set(re.findall(r"note: \w+ \d+ is on (\S+)", log)))
    turned_off = re.findall(r"fast path off: (.*); the run takes", log)
    wanted = [*check.logs, *(f"fast path on: {name}" for name in check.fast_paths)]
    lacking = [text for text in wanted if text not in log and device == "cuda"]
    longest = max(line["response/longest"] for line in metrics)
    on_defaults = check.job == DEFAULTS  # whose rate moves the policy too little to test a sync
    for wrong, problem in [
        (turned_off, f"a fast path is off: {'; '.join(dict.fromkeys(turned_off))}"),
        (lacking, f"the log lacks: {'; '.join(lacking)}"),
        (on_defaults and longest <= SHORT, f"no response is longer than {SHORT} tokens"),
        (not any(line["policy/grad_norm"] for line in metrics), "no step had a gradient"),
        (gap > MAX_GAP, f"the sampler's log-probs are {gap:.3f} from the trainer's"),
        (
            kl < MIN_KL and not on_defaults,
            f"the policy hardly moved (KL {kl:.4f}), so the syncs prove nothing; raise train.lr",
        ),
        (route and f"weight transfer: {route}" not in log, f"the weights did not go by {route}"),
        ("gets a full weight sync" in log, "a patch was refused"),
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
