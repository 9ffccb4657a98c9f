"""The settings of a built-in job that decide its memory."""

from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.config.tasks import BuiltinSftJob
from clusterctl.control.engines import external
from clusterctl.control.engines.memory import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER, Workload


def ranks_of(job: PpoJob, learners: int) -> dict[str, int]:
    """The data-parallel ranks of each role. With LoRA, the reference is the policy without its adapter."""
    ranks = {POLICY: learners}
    ranks |= {REFERENCE: learners} if job.algorithm.kl_coef and not job.train.lora_rank else {}
    return ranks | ({CRITIC: job.placement.critics or learners} if job.has_critic else {})


def workload_of(job: PpoJob) -> Workload:
    layout = job.placement
    train = job.train
    assert layout.learners
    shared = layout.mode == "shared"
    on_gpus = layout.device == "cuda"
    ranks = ranks_of(job, layout.learners) | (
        {REWARD: 1} if job.reward and job.reward.model and on_gpus else {}
    )
    plain = job.rollout.backend == "transformers"
    stage = job.zero_stages[0] if train.zero_stage is None else train.zero_stage
    embedded = plain and shared and stage < 3  # the learners sample from their own weights
    return Workload(
        model=job.model.path,
        ranks=ranks
        if embedded or isinstance(job, BuiltinSftJob)
        else ranks | {SAMPLER: layout.tensor_parallel},
        zero_stage=stage,
        length=job.length,
        tokens=(train.micro_batch or 0) * job.length or train.micro_tokens or external.MICRO_TOKENS,
        offload=train.offload,
        lora=train.lora_rank > 0,
        recompute=on_gpus if train.gradient_checkpointing is None else train.gradient_checkpointing,
        whole_logits=False,
        utilization=0 if plain else job.rollout.gpu_memory_utilization or 0,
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
