"""What each task gives the loop: its objective, its sampling back end and its source of episodes."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from clusterctl.agents.chat import Chat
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
from clusterctl.trainer.workers.roles import Workers
from clusterctl.trainer.workers.samplers import Samplers


class Reinforcement:
    """Its constructor loads the reward and the agent, so a fault in them shows before any GPU is taken."""

    def __init__(self, folder: Path, prompts: PromptSet, backend: Backend) -> None:
        job = self.job = prompts.job
        self.folder = folder
        self.prompts = prompts
        self.backend = backend
        self.objective: Objective = Ppo(job)
        self.on_gpus = bool(job.reward and job.reward.model) and job.placement.device == "cuda"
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
        remote = self.scorer = RemoteScorer(self.job.reward, slots)
        return remote.loaded

    def source(self, samplers: Samplers) -> SynchronousSource:
        if self.job.agent:
            return AgentSource(self.folder, self.prompts, samplers, self.scorer, self.environments, self.chat)
        kind = LaggedSource if self.job.rollout.lag or self.job.rollout.refill else SynchronousSource
        return kind(self.folder, self.prompts, samplers, self.scorer)

    def close(self) -> None:
        self.opened.close()
        if self.scorer:
            self.scorer.close()


class Supervised:
    backend = None

    def __init__(self, prompts: PromptSet) -> None:
        self.prompts = prompts
        self.objective: Objective = Sft(prompts.job)

    def start_scorer(self, slots: Slots) -> Callable[[], object]:
        return lambda: None

    def source(self, workers: Workers) -> ExampleSource:
        return ExampleSource(self.prompts, workers)

    def close(self) -> None:
        """It holds no process."""
