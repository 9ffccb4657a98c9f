"""Extracts from a job of the built-in trainer the settings that the memory estimate needs."""

from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import external
from clusterctl.control.engines.memory.work import Workload


def ranks_of(job: TrainJob, learners: int) -> dict[str, int]:
    """Returns the number of data-parallel ranks of each model: policy, reference and critic.

    A LoRA job has no separate reference model, because it uses the policy without its adapter.
    """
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

    transformers_samples = False  # and not vLLM
    utilization = 0.0
    if job.kind.samples:
        rollout = job.sampling.rollout
        transformers_samples = rollout.backend == "transformers"
        if not transformers_samples:
            utilization = rollout.gpu_memory_utilization or 0
        learners_sample = transformers_samples and shared and stage < 3  # from their own weights
        if not learners_sample:
            ranks[SAMPLER] = layout.tensor_parallel

    tokens = train.micro_tokens or external.MICRO_TOKENS
    if train.micro_batch and job.length:
        tokens = train.micro_batch * job.length

    return Workload(
        model=job.model.path,
        ranks=ranks,
        zero_stage=stage,
        length=job.length,
        tokens=tokens,
        offload=train.offload,
        lora=train.lora_rank > 0,
        recompute=on_gpus if train.gradient_checkpointing is None else train.gradient_checkpointing,
        whole_logits=False,
        utilization=utilization,
        weight_bytes=4 if train.precision == "fp32" else 2,
        loads_on_host=False,
        quantized=bool(job.model.quantization),
        train=train,
        vllm=not transformers_samples,
        # vLLM drops its weights when it sleeps, unless only the adapter changes.
        parks=transformers_samples or train.lora_rank > 0,
        sleepers=(SAMPLER,) if shared and on_gpus else (),
        checkpoints=2 if job.checkpoint.every else 0,  # the last, and the next while it is written
        models_kept=1 + job.checkpoint.keep,
        export_bytes=4 if train.lora_rank or train.precision == "fp32" else 2,
    )
