"""A run that samples and scores the held-out sets, and starts no learner."""

import json
import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder import protocol, records
from clusterctl.common.runfolder.records import Metrics, timed
from clusterctl.errors import Error
from clusterctl.trainer import tasks
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.rollout.scores import SetScores, metrics_of
from clusterctl.trainer.workers.placement_group import Slots
from clusterctl.trainer.workers.samplers import Samplers
from clusterctl.trainer.workers.worker_groups import choose_backend


def evaluate(job: SamplingJob, folder: Path, make_slots: Callable[..., Slots] = Slots) -> None:
    """Scores the job's model, and writes scores.json, the samples and one line of metrics."""
    prompts = PromptSet(job)
    backend = choose_backend(job)
    for file in (protocol.METRICS, protocol.SAMPLES):  # an earlier try may have left lines in them
        records.cut_back(folder / file, -1)

    with closing(tasks.ReinforcementTask(folder, prompts, backend)) as task:
        slots = make_slots(job)
        wait_for_scorer = task.start_scorer(slots)
        samplers = Samplers(prompts.job_at_real_lengths, backend, prompts.stop_tokens)
        samplers.start_alone(slots, wait_for_scorer)
        metrics: Metrics = {"step": 0}
        with closing(task.source(samplers)) as source, timed(metrics, "eval"):
            scores = source.scores(0)

    if not job.reward and not job.agent:  # the job only samples
        for set_scores in scores.values():
            set_scores["unscored"] = None
    document = {"format": protocol.SCORES_FORMAT, "scores": scores}
    (folder / protocol.SCORES).write_text(json.dumps(document), "utf-8")
    if job.reward:
        _check_scored(scores)
    records.append(folder / protocol.METRICS, [metrics | metrics_of(job, scores)])


def _check_scored(scores: dict[str, SetScores]) -> None:
    """Raises an error if no response of any set got a score."""
    if all(math.isclose(one["errors"] + one["unscored"], 1) for one in scores.values()):
        cause = "failed on" if any(one["errors"] for one in scores.values()) else "returned None for"
        raise Error(f"the reward {cause} every response, so there is no score; see the warnings in the log")
