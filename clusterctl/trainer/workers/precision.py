"""Makes all learners and critics use one precision, and all engines one form of the weights."""

from collections.abc import Sequence
from functools import partial

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import note
from clusterctl.errors import BadInput
from clusterctl.trainer.sampling import Sampler, WeightForm
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner, LossFunction


def construct_with_common_dtype(
    job: TrainJob, groups: Sequence[ActorGroup[Learner]], loss: LossFunction
) -> tuple[TrainJob, str]:
    """Constructs the ranks, which load nothing yet. Returns the job as they have it, and their dtype.

    Each rank resolves a precision of "auto" for its own GPU. If they differ, all are built again in fp32.
    """
    waits = []
    for group in groups:
        constructors = [partial(Learner, job, rank, len(group), loss) for rank in range(len(group))]
        waits.append(group.construct(constructors))
    for wait in waits:
        wait()

    slot_with = {}  # for each dtype, the slot of one rank that has it
    for group in groups:
        for dtype, slot in zip(group.run(Learner.dtype), group.slots, strict=True):
            slot_with[dtype] = slot
    if len(slot_with) == 1:
        return job, next(iter(slot_with))

    note(f'train.precision = "fp32" for all learners, since {slot_with["float32"]} has no bf16')
    train = job.train.model_copy(update={"precision": "fp32"})
    return construct_with_common_dtype(job.model_copy(update={"train": train}), groups, loss)


def common_form(engines: ActorGroup[Sampler]) -> WeightForm:
    """Returns the form in which the engines take weights. Raises BadInput if they differ.

    With LoRA, a vLLM engine in fp32 takes merged weights, and one in bf16 the adapter.
    """
    slot_with = dict(zip(engines.run(Sampler.form), engines.slots, strict=True))
    if len(slot_with) > 1:
        raise BadInput(
            f"the engine on {slot_with['adapter']} takes LoRA's adapter, but that on "
            f"{slot_with['checkpoint']} has no bf16 and needs merged weights; name GPUs of one kind in "
            'placement.on.engines, or set train.precision = "fp32"'
        )
    return next(iter(slot_with))
