"""One precision for all learners and critics, and one form of the weights for all engines."""

from collections.abc import Sequence
from functools import partial

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import note
from clusterctl.errors import BadInput
from clusterctl.trainer.sampling import Sampler, WeightForm
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner, LossFunction


def construct_alike(
    job: TrainJob, groups: Sequence[ActorGroup[Learner]], loss: LossFunction
) -> tuple[TrainJob, str]:
    """Builds the ranks, which load nothing yet. Returns the job as they have it, and their dtype.

    Each resolves "auto" for its own GPU. If they then differ, all are built again in fp32.
    """
    building = [
        group.construct([partial(Learner, job, rank, len(group), loss) for rank in range(len(group))])
        for group in groups
    ]
    for built in building:
        built()
    ranks = [pair for group in groups for pair in zip(group.run(Learner.dtype), group.slots, strict=True)]
    slots = dict(ranks)  # of one rank with each dtype
    if len(slots) == 1:
        return job, ranks[0][0]
    note(f'train.precision = "fp32" for all learners, since {slots["float32"]} has no bf16')
    train = job.train.model_copy(update={"precision": "fp32"})
    return construct_alike(job.model_copy(update={"train": train}), groups, loss)


def common_form(engines: ActorGroup[Sampler]) -> WeightForm:
    """With LoRA, a vLLM engine in fp32 takes merged weights, and one in bf16 the adapter."""
    slots = dict(zip(engines.run(Sampler.form), engines.slots, strict=True))
    if len(slots) > 1:
        raise BadInput(
            f"the engine on {slots['adapter']} takes LoRA's adapter, but that on {slots['checkpoint']} "
            "has no bf16 and needs merged weights; name like GPUs in placement.on.engines, or set "
            'train.precision = "fp32"'
        )
    return next(iter(slots))
