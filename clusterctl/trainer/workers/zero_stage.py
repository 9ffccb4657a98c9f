"""Chooses the ZeRO stage of a job that sets none: where `plan` could not, and after memory ran out."""

import contextlib
import math
from collections import Counter

from safetensors import SafetensorError, safe_open

from clusterctl.common.config.memory_choices import GIB
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import note
from clusterctl.trainer.model import loading
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.role_table import Role, roles_named

STATE_SHARE = 0.75  # of a device, for weights, gradients and Adam's state; passes need the rest


def allowed_stages(job: TrainJob) -> list[int]:
    """Returns the stages that the run may take, the one with the least traffic first."""
    stage = job.train.zero_stage
    if stage is None:
        return job.zero_stages
    if not job.train._zero_stage_is_chosen:  # the user has set it
        return [stage]
    higher = [other for other in job.zero_stages if other > stage]
    return [stage, *higher]


def with_fitting_stage(
    job: TrainJob, learners: ActorGroup[Learner], roles: list[str], lowest: int = 0
) -> TrainJob:
    """Returns the job with a stage at which `roles` fit. `lowest` is the stage that a back-off asks for."""
    stages = [stage for stage in allowed_stages(job) if stage >= lowest]
    stage = stages[0]
    reason = ""
    if lowest:
        reason = "since memory ran out at a lower one"
    elif job.train.zero_stage is None and len(stages) > 1:
        room = _smallest_room(job, learners)
        stage = _first_that_fits(job, roles, stages, STATE_SHARE * room)
        reason = f"which sends least with {room / GIB:.1f} GiB for each learner"
    elif job.train._zero_stage_is_chosen and len(job.zero_stages) > 1:
        reason = "as planned"
    if reason:
        note(f"train.zero_stage = {stage}, {reason}")

    chosen = job.at_zero_stage(stage)
    if job.train.zero_stage is None:
        chosen.train._zero_stage_is_chosen = True
    return chosen


def _first_that_fits(job: TrainJob, roles: list[str], stages: list[int], room: float) -> int:
    """Returns the first stage at which a learner's models take at most `room` bytes, or else the last."""
    held = [role for role in roles_named(roles) if _is_loaded_by_learners(job, role)]
    paths = {role.weights(job).path for role in held}
    parameters = {path: _count_parameters(path) for path in paths}

    for stage in stages:
        needed = sum(parameters[role.weights(job).path] * state_bytes(job, role, stage) for role in held)
        if needed <= room:
            return stage
    return stages[-1]


def _is_loaded_by_learners(job: TrainJob, role: Role) -> bool:
    if role.on_critics and job.placement.critics:
        return False
    return role.lora_host(job) is None


def state_bytes(job: TrainJob, role: Role, stage: int) -> float:
    """Returns the bytes that one learner holds for each parameter of a role, as the ZeRO paper counts."""
    ranks = job.placement.learners or 1
    weights: float = 4 if job.in_fp32 else 2
    if stage == 3:
        weights /= ranks
    if not role.trained or job.train.lora_rank:
        return weights

    gradients = 4 / ranks if stage >= 2 else 4
    if job.train.offload and job.placement.device == "cuda":
        return weights + gradients
    adam = 8 if stage == 0 else 12 / ranks  # stage 0 in fp32 needs no master copy
    return weights + gradients + adam


def _count_parameters(path: str) -> float:
    """Returns the number of a model's parameters, from the headers or else the sizes of its files.

    A file that cannot be read counts for nothing here. The learners will say what is wrong with it.
    """
    folder = loading.folder_of(path)
    count = 0
    for file in folder.glob("*.safetensors"):
        with contextlib.suppress(SafetensorError, OSError), safe_open(file, "pt") as tensors:
            names = tensors.keys()
            count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    if count:
        return count

    pickled_bytes = sum(file.stat().st_size for file in folder.glob("pytorch_model*.bin"))
    return pickled_bytes / 2


def _smallest_room(job: TrainJob, learners: ActorGroup[Learner]) -> float:
    """Returns the memory of the learner that has least. On CPUs, those of a node share its memory."""
    on_gpus = job.placement.device == "cuda"
    sizes = learners.run(Learner.device_bytes, on_gpus)
    if on_gpus:
        return min(sizes)
    learners_on = Counter(slot.node_id for slot in learners.slots)
    return min(size / learners_on[slot.node_id] for size, slot in zip(sizes, learners.slots, strict=True))
