"""The table of tasks. Code that depends on a job's task asks this table, through `TrainJob.kind`.

A new task needs a row here, the job class that the row names, a reader for its kind of rows in `data`,
and an objective in trainer/tasks.py.
"""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

# The roles that a job's models can have.
POLICY = "policy"
REFERENCE = "reference"
CRITIC = "critic"
REWARD = "reward"
SAMPLER = "sampler"


class RowKind(Enum):
    """What one row of a job's data holds."""

    PROMPTS = "prompts"  # a prompt to sample from, and perhaps an answer for the reward
    EXAMPLES = "examples"  # a prompt with the reply to learn


class Rates(NamedTuple):
    """The default learning rates of one model."""

    full: float  # when all weights are trained
    lora: float

    def for_rank(self, lora_rank: int) -> float:
        return self.lora if lora_rank else self.full


@dataclass(frozen=True)
class TaskKind:
    """One value of a job's `task`, and what follows from it on every engine."""

    name: str
    # The built-in trainer's job class, as MODULE.CLASS in this package. It is a name, and not the class,
    # because the job classes import this table.
    job_class: str
    rows: RowKind
    roles: tuple[str, ...]  # all that it can have; a job's keys decide which of them it does have
    needs_reward: bool  # from [reward], or from an agent's environment
    train_score: str  # the metric that ranks checkpoints if there is no data.eval
    eval_score: str  # and the one if there is
    rates: Rates | None = None  # the defaults of train.lr
    critic_rates: Rates | None = None  # the defaults of train.critic_lr
    batch: int | None = None  # the default of train.batch; None: all the sequences of a step

    @property
    def samples(self) -> bool:
        """Whether the task samples responses from its model. Only then does its job have a [rollout]."""
        return SAMPLER in self.roles

    @property
    def trains(self) -> bool:
        """Whether the task updates weights. Only then does it have learners and checkpoints."""
        return POLICY in self.roles

    def default_rates(self, lora_rank: int) -> dict[str, float]:
        """Returns the defaults of the learning rates in [train], by key."""
        defaults = {}
        if self.rates:
            defaults["lr"] = self.rates.for_rank(lora_rank)
        if self.critic_rates:
            defaults["critic_lr"] = self.critic_rates.for_rank(lora_rank)
        return defaults


PPO_RATES = Rates(full=1e-6, lora=1e-5)
CRITIC_RATES = Rates(full=1e-5, lora=1e-4)

_ROWS = (
    TaskKind(
        name="ppo",
        job_class="ppo.PpoJob",
        rows=RowKind.PROMPTS,
        roles=(POLICY, REFERENCE, CRITIC, REWARD, SAMPLER),
        needs_reward=True,
        train_score="reward/mean",
        eval_score="eval/reward",
        rates=PPO_RATES,
        critic_rates=CRITIC_RATES,
    ),
    TaskKind(
        name="sft",
        job_class="sft.BuiltinSftJob",
        rows=RowKind.EXAMPLES,
        roles=(POLICY,),
        needs_reward=False,
        train_score="loss",
        eval_score="eval/loss",
        rates=Rates(full=2e-5, lora=2e-4),
        batch=128,
    ),
    TaskKind(
        name="eval",
        job_class="evaluation.EvalJob",
        rows=RowKind.PROMPTS,
        roles=(REWARD, SAMPLER),
        needs_reward=False,
        train_score="reward/mean",
        eval_score="eval/reward",
    ),
)
TASKS = {row.name: row for row in _ROWS}
DEFAULT_TASK = "ppo"
TASK_DESCRIPTION = (
    'What the job does. `"ppo"` is reinforcement learning with any `algorithm.advantage`, GRPO '
    'included. `"sft"` is supervised fine-tuning. `"eval"` only samples and scores, and '
    "`clusterctl eval` sets it."
)
