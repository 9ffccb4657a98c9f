"""Settles the ZeRO stage of a job that leaves it out, where `plan` could not, and after a lack of memory."""

import contextlib
import math
from collections import Counter

from safetensors import SafetensorError, safe_open

from clusterctl.config.memory_choices import GIB
from clusterctl.config.ppo import PpoJob
from clusterctl.runfolder.records import note
from clusterctl.trainer.model import loading
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner

STATE_SHARE = 0.75  # of a device, for weights, gradients and Adam's state; passes need the rest


def open_stages(job: PpoJob) -> list[int]:
    """The stages that the run may take, the one that sends least first."""
    stage = job.train.zero_stage
    if stage is None:
        return job.zero_stages
    return [
        stage,
        *(higher for higher in job.zero_stages if higher > stage and job.train._zero_stage_is_chosen),
    ]


def settled(job: PpoJob, learners: ActorGroup[Learner], least: int = 0) -> PpoJob:
    """Returns the job with its stage. `least` is the one that a back-off asks for."""
    stages = [stage for stage in open_stages(job) if stage >= least]
    reason = ""
    if least:
        reason = "since memory ran out at a lower one"
    elif job.train.zero_stage is None and len(stages) > 1:
        parameters = _parameters(job)
        room = _room(job, learners)
        fitting = [stage for stage in stages if parameters * state_bytes(job, stage) <= STATE_SHARE * room]
        stages = fitting or stages[-1:]
        reason = f"which sends least with {room / GIB:.1f} GiB for each learner"
    elif job.train._zero_stage_is_chosen and len(job.zero_stages) > 1:
        reason = "as planned"
    if reason:
        note(f"train.zero_stage = {stages[0]}, {reason}")
    chosen = job.at_zero_stage(stages[0])
    chosen.train._zero_stage_is_chosen |= job.train.zero_stage is None
    return chosen


def state_bytes(job: PpoJob, stage: int) -> float:
    """What one learner holds for each parameter of the model, as the ZeRO paper counts it."""
    train = job.train
    layout = job.placement
    ranks = job.placement.learners or 1
    weights = (4 if job.in_fp32 else 2) / (ranks if stage == 3 else 1)
    gradients = 4 / (ranks if stage >= 2 else 1)
    adam = 8 if stage == 0 else 12 / ranks  # stage 0 in fp32 needs no master copy
    adam *= not (train.offload and layout.device == "cuda")
    trained = weights if train.lora_rank else weights + gradients + adam
    has_reference = job.algorithm.kl_coef and not train.lora_rank
    return trained * (1 + (job.has_critic and not layout.critics)) + weights * bool(has_reference)


def _parameters(job: PpoJob) -> float:
    """A file that cannot be read counts for nothing here. The learners will say what is wrong with it."""
    folder = loading.folder_of(job.model.path)
    count = 0
    for file in folder.glob("*.safetensors"):
        with contextlib.suppress(SafetensorError, OSError), safe_open(file, "pt") as tensors:
            names = tensors.keys()
            count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    return count or sum(file.stat().st_size for file in folder.glob("pytorch_model*.bin")) / 2


def _room(job: PpoJob, learners: ActorGroup[Learner]) -> float:
    """The memory of the learner that has least. On CPUs, those of a node share its memory."""
    on_gpus = job.placement.device == "cuda"
    sharing = Counter(slot.node_id for slot in learners.slots)
    sizes = zip(learners.run(Learner.device_bytes, on_gpus), learners.slots, strict=True)
    return min(size / (1 if on_gpus else sharing[slot.node_id]) for size, slot in sizes)
