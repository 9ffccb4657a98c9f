"""The settings of a built-in job that decide its memory."""

from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import external
from clusterctl.control.engines.memory.work import Workload


def ranks_of(job: TrainJob, learners: int) -> dict[str, int]:
    """The data-parallel ranks of each role. With LoRA, the reference is the policy without its adapter."""
    ranks = {POLICY: learners}
    if job.has_reference and not job.train.lora_rank:
        ranks[REFERENCE] = learners
    if job.has_critic:
        ranks[CRITIC] = job.placement.critics or learners
    return ranks


def workload_of(job: TrainJob) -> Workload:
    """Returns what the memory estimate needs to know of a job whose placement is filled in."""
    layout = job.placement
    train = job.train
    assert layout.learners
    shared = layout.mode == "shared"
    on_gpus = layout.device == "cuda"
    stage = job.zero_stages[0] if train.zero_stage is None else train.zero_stage

    ranks = ranks_of(job, layout.learners)
    if job.has_reward_model and on_gpus:
        ranks[REWARD] = 1

    plain = False  # whether transformers samples, and not vLLM
    utilization = 0.0
    if job.kind.samples:
        rollout = job.sampling.rollout
        plain = rollout.backend == "transformers"
        if not plain:
            utilization = rollout.gpu_memory_utilization or 0
        learners_sample = plain and shared and stage < 3  # from their own weights
        if not learners_sample:
            ranks[SAMPLER] = layout.tensor_parallel

    return Workload(
        model=job.model.path,
        ranks=ranks,
        zero_stage=stage,
        length=job.length,
        tokens=(train.micro_batch or 0) * job.length or train.micro_tokens or external.MICRO_TOKENS,
        offload=train.offload,
        lora=train.lora_rank > 0,
        recompute=on_gpus if train.gradient_checkpointing is None else train.gradient_checkpointing,
        whole_logits=False,
        utilization=utilization,
        weight_bytes=4 if train.precision == "fp32" else 2,
        loads_on_host=False,
        quantized=bool(job.model.quantization),
        train=train,
        vllm=not plain,
        parks=plain or train.lora_rank > 0,  # vLLM drops its weights, unless only the adapter changes
        sleepers=(SAMPLER,) if shared and on_gpus else (),
        checkpoints=2 if job.checkpoint.every else 0,  # the last, and the next while it is written
        models_kept=1 + job.checkpoint.keep,
        export_bytes=4 if train.lora_rank or train.precision == "fp32" else 2,
    )
