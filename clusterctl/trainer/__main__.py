"""`python -m clusterctl.trainer`: the driver, which the runner starts on the head."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ray

from clusterctl.common.config.job_classes import builtin_job
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder import protocol, record
from clusterctl.errors import Error
from clusterctl.trainer.stopping import Stopped, StopRequest
from clusterctl.trainer.workers.actors import ActorLost
from clusterctl.trainer.workers.placement_group import Slots
from clusterctl.trainer.workers.process import gc_paused

LEARNER_MODULES = ["clusterctl.trainer.workers.learner", "transformers.modeling_utils", "deepspeed"]


def main() -> int:
    """Runs the job of the run folder that the environment names, and returns the exit status."""
    folder = Path(os.environ[protocol.RUN_DIR])
    job = builtin_job(record.running_job(folder))
    job.train._zero_stage_is_chosen = not record.was_asked_for(folder, "train", "zero_stage")
    stop = StopRequest(folder)
    stop.watch(partial(_status_of, folder))
    ray.init(logging_level="warning")
    try:
        return _status_of(folder, partial(_run, job, folder, stop))
    finally:
        ray.shutdown()


def _status_of(folder: Path, work: Callable[[], None]) -> int:
    """Calls `work`, and returns the process's exit status."""
    try:
        work()
    except Stopped:
        return protocol.EXIT_STOPPED
    except Error as error:
        return _fail(folder, str(error), protocol.EXIT_FATAL)
    except (ActorLost, ConnectionError, ray.exceptions.RayError) as error:
        return _fail(folder, str(error), 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = (
            f"cannot write in {folder}: {error.strerror}. Earlier checkpoints are intact. A new one needs "
            "disk space in addition to the last one; free some, then resume"
        )
        return _fail(folder, message, protocol.EXIT_FATAL)
    return 0


def _run(job: TrainJob, folder: Path, stop: StopRequest) -> None:
    """Trains or evaluates.

    Imports take most of the start-up time, so the learners begin theirs before the driver imports torch.
    """
    slots = Slots(job)
    start = os.environ.get(protocol.START, protocol.FRESH)
    if job.kind.trains:
        if start != protocol.RESUME:  # a stop then waits for a checkpoint of step 0, to resume from
            stop.postpone()
        slots.prestart(LEARNER_MODULES)
    slots.locate()
    with gc_paused():
        import torch

        from clusterctl.trainer import evaluation, loop

    if not job.has_reward_model:
        torch.set_num_threads(1)  # the learners need the cores
    if job.kind.trains:
        loop.train(job, folder, start, lambda _: slots, stop)
    else:
        evaluation.evaluate(job.sampling, folder, lambda _: slots)


def _fail(folder: Path, message: str, status: int) -> int:
    """Writes an error to the run folder and to the log, and returns `status`."""
    with contextlib.suppress(OSError):  # the disk may be full
        (folder / protocol.ERROR).write_text(message + "\n", encoding="utf-8")
    print(f"error: {message}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
