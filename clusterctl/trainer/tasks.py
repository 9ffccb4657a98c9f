"""What each task gives the loop: its objective, its sampling back end and its source of episodes.

The table of tasks is in common/config/tasks.py. The laptop reads that one, so the objectives, which need
torch, are listed here.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from clusterctl.agents.chat import Chat
from clusterctl.common.config.train_job import TrainJob
from clusterctl.rewards import Scorer, context_of, load_scorer
from clusterctl.rewards.episodes import start_environments
from clusterctl.trainer.objectives import Objective
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.objectives.sft import Sft
from clusterctl.trainer.rollout.agent import AgentSource
from clusterctl.trainer.rollout.examples import ExampleSource
from clusterctl.trainer.rollout.lagged import LaggedSource
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.rollout.source import SynchronousSource
from clusterctl.trainer.sampling import Backend
from clusterctl.trainer.workers.placement_group import Slots
from clusterctl.trainer.workers.reward_model import RemoteScorer
from clusterctl.trainer.workers.samplers import Samplers
from clusterctl.trainer.workers.worker_groups import Workers

# The objective of each task that trains. It is made from a job of that task's own class.
OBJECTIVES: dict[str, Callable[[Any], Objective]] = {"ppo": Ppo, "sft": Sft}


class ReinforcementTask:
    """Provides the episodes of a task that samples, and owns the processes that score them.

    The constructor loads the reward and the agent, so a fault in them shows before any GPU is taken.
    """

    def __init__(self, folder: Path, prompts: PromptSet, backend: Backend) -> None:
        job = prompts.job.sampling
        self.job = job
        self.folder = folder
        self.prompts = prompts
        self.backend = backend
        self.on_gpus = job.has_reward_model and job.placement.device == "cuda"
        self.scorer: Scorer | None = None

        with ExitStack() as stack:
            if job.agent:
                self.environments = stack.enter_context(closing(start_environments(job)))
                self.chat = Chat(job, prompts.builder, self.environments.description)
            if job.reward and not self.on_gpus:
                context = context_of(job.data, prompts.train + prompts.eval, job.working_dir)
                self.scorer = load_scorer(job.reward, False, context)
            self.opened = stack.pop_all()

    def start_scorer(self, slots: Slots) -> Callable[[], object]:
        """Starts a reward model on the GPUs, if the job has one. The returned function waits for it."""
        if not self.on_gpus or not self.job.reward:
            return lambda: None
        remote = RemoteScorer(self.job.reward, slots)
        self.scorer = remote
        return remote.loaded

    def source(self, samplers: Samplers) -> SynchronousSource:
        """Returns the source of episodes that suits the job's [agent] and [rollout]."""
        if self.job.agent:
            return AgentSource(self.folder, self.prompts, samplers, self.scorer, self.environments, self.chat)
        if self.job.rollout.lag or self.job.rollout.refill:
            return LaggedSource(self.folder, self.prompts, samplers, self.scorer)
        return SynchronousSource(self.folder, self.prompts, samplers, self.scorer)

    def close(self) -> None:
        self.opened.close()
        if self.scorer:
            self.scorer.close()


class SupervisedTask:
    """Provides the episodes of a task that samples nothing: they are its rows, as they are."""

    backend = None

    def __init__(self, prompts: PromptSet) -> None:
        self.prompts = prompts

    def start_scorer(self, slots: Slots) -> Callable[[], object]:
        return lambda: None

    def source(self, workers: Workers) -> ExampleSource:
        return ExampleSource(self.prompts, workers)

    def close(self) -> None:
        """Does nothing, since no process was started."""


def objective_of(job: TrainJob) -> Objective:
    """Returns the objective by which the job's task trains."""
    return OBJECTIVES[job.task](job)
