"""The rows of `make gpu-check`: each is a short job."""

from dataclasses import dataclass

STEPS = 4

ONE_GPU, MANY_GPUS, HOSTS, MORE = GROUPS = "one-gpu", "many-gpus", "hosts", "more"

DEMO, DEFAULTS = "ppo.toml", "tests/gpu_check/grpo.toml"  # the job files
EVERY_JOB = f"name=gpu-check train.steps={STEPS} env.VLLM_LOGGING_LEVEL=INFO"
FOR_CPUS = "rollout.prompts=1 rollout.max_new_tokens=72"  # the defaults would take them hours
# These are laid over the demo's job. A step has several full micro-batches, as the memory estimate assumes.
BASE = """
    rollout.backend=vllm rollout.enforce_eager=true rollout.prompts=32
    rollout.max_new_tokens=16 data.max_prompt_tokens=48 data.max_eval_prompts=4
    train.lr=1e-4 train.micro_tokens=256
    placement.learners=1 placement.engines=1
"""
TINY = "train.lr=2e-3"
LORA = "train.lora_rank=8 train.lr=4e-3"
PLAIN = "rollout.weight_transfer=plain"
PATCHES = "patches"
BY_PATCHES = f"rollout.weight_transfer={PATCHES}"
ZERO3 = "train.zero_stage=3"
PAIR = "placement.learners=2 placement.engines=2"
SPLIT = "placement.mode=split"
PARALLEL = "placement.tensor_parallel=2"
SAVES = "checkpoint.every=2"
SHARED_GPU = f"{SPLIT} rollout.gpu_memory_utilization=0.3"  # the engine leaves room for the other hosts
LAG = "rollout.lag=1"
AS_PLANNED = (
    "rollout.gpu_memory_utilization=0.4 train.gradient_checkpointing=true"  # as the estimate has them
)
TRANSFORMERS = "rollout.backend=transformers"
GRAPHS = "rollout.enforce_eager=false"
GRPO = "algorithm.advantage=grpo rollout.prompts=8 rollout.samples=4"
SAMPLERS_OWN = "algorithm.old_logprobs=sampler train.batch=16"
NF4 = f"model.quantization=nf4 {LORA}"
TIGHT = "train.park_frozen=true train.offload_activations=true train.tile_mlp=true"
STOPS = 'rollout.stop=["."] rollout.vllm.max_num_seqs=24'

# The names of fast paths
EVERYWHERE = ("expandable segments",)
PARKING, TILES = "frozen weights parked in host memory", "tiled MLP"
SAVINGS = (PARKING, TILES, "activations in host memory")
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


# Starting an engine is most of a row's time, so each row of ONE_GPU tries several things, and only four
# compile. The rows of MORE take them apart. None run side by side: vLLM asserts that the free memory of
# its GPU does not rise while it starts, nor fall while it goes to sleep.
CHECKS = [
    Check(
        "grpo",
        1,
        "ipc",
        f"{LAG} placement.learners=1",
        job=DEFAULTS,
        fast_paths=("the fused log-prob head",),
        logs=("CUDA graphs for up to",),
    ),
    Check("shared", 1, "ipc", f"{GRAPHS} {AS_PLANNED}", memory=True),
    Check("transformers", 1, None, f"{TRANSFORMERS} {AS_PLANNED}", memory=True),
    Check(
        "lora-reward-model",
        1,
        "plain",
        f"{LORA} {GRAPHS} {LAG} {STOPS}",
        reward_model=True,
        logs=("CUDA graphs for up to 24 sequences",),
    ),
    # After a row with plain LoRA, so that it would fail if the two shared compiled graphs.
    Check(
        "nf4-parked",
        1,
        "plain",
        f"{NF4} {GRAPHS} {TIGHT}",
        fast_paths=("NF4 unpacking", "NF4 rounding", *SAVINGS),
        logs=("NF4 matrices in 4 bits", "the same in all that learn or sample"),
    ),
    Check(
        "kernels",
        1,
        None,
        f"{TRANSFORMERS} {GRPO} {SAMPLERS_OWN} placement.on.learners=*",
        model="llama",
        fast_paths=KERNELS,
    ),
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
        f"{ZERO3} train.offload=true train.park_frozen=true {SAVES}",
        model="llama",
        fast_paths=(PARKING,),
        resumes=True,
        then=TRANSFORMERS,
    ),
    Check("shared-zero1-resume", 2, "ipc", f"{PAIR} {SAVES}", MANY_GPUS, resumes=True),
    Check("shared-zero2-resume", 2, "ipc", f"{PAIR} train.zero_stage=2 {SAVES}", MANY_GPUS, resumes=True),
    Check("shared-fp32", 2, "ipc", f"{PAIR} train.precision=fp32", MANY_GPUS),
    Check("shared-zero3", 2, "ipc", f"{PAIR} {ZERO3} train.tile_mlp=true", MANY_GPUS, fast_paths=(TILES,)),
    Check("shared-zero3-resume", 2, "ipc", f"{PAIR} {ZERO3} {SAVES}", MANY_GPUS, resumes=True),
    Check("shared-tensor-parallel", 2, "ipc", f"{PARALLEL} placement.learners=2", MANY_GPUS),
    Check("nf4-tensor-parallel", 2, "plain", f"{NF4} {PARALLEL} placement.learners=2", MANY_GPUS),
    Check("own-critic", 2, "ipc", "placement.critics=1", MANY_GPUS),
    Check("split", 2, "nccl", f"{SPLIT} {LAG}", MANY_GPUS),
    Check("split-tensor-parallel", 3, "nccl", f"{SPLIT} {PARALLEL}", MANY_GPUS),
    Check("split-zero3", 4, "nccl", f"{SPLIT} {PAIR} {ZERO3}", MANY_GPUS),
    Check("split-patches", 2, PATCHES, f"{SPLIT} {BY_PATCHES}", MANY_GPUS),
    Check("split-parallel-patches", 3, PATCHES, f"{SPLIT} {PARALLEL} {BY_PATCHES}", MANY_GPUS),
    Check("hosts-split", 2, PATCHES, SHARED_GPU, HOSTS, fast_paths=("weight patches",)),
    Check(
        "hosts-zero1-resume", 3, PATCHES, f"{SHARED_GPU} placement.learners=2 {SAVES}", HOSTS, resumes=True
    ),
    Check("hosts-split-nccl", 2, "nccl", f"{SHARED_GPU} rollout.weight_transfer=whole", HOSTS),
    Check("hosts-zero3", 3, PATCHES, f"{SHARED_GPU} placement.learners=2 {ZERO3}", HOSTS),
    Check(
        "hosts-zero3-gemma2-lora",
        3,
        "plain",
        f"{SHARED_GPU} placement.learners=2 {ZERO3} {LORA} train.lr=2e-2",
        HOSTS,
        model="gemma2",
    ),
    Check("qwen3.5", 1, "ipc", GRAPHS, MORE, model="qwen3_5_text"),
    Check("qwen3-moe", 1, "ipc", group=MORE, model="qwen3_moe"),
    Check("zero3", 1, "ipc", ZERO3, MORE),
    Check("plain-transfer", 1, "plain", PLAIN, MORE),
    Check("offload", 1, "ipc", "train.offload=true", MORE),
    Check("lora", 1, "plain", LORA, MORE),
    Check("nf4", 1, "plain", NF4, MORE),
    Check("parked", 1, "plain", f"{LORA} {TIGHT}", MORE, fast_paths=SAVINGS),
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
