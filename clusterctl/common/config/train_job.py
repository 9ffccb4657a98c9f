"""`TrainJob`, which all jobs with a model and data share, and its two branches.

A `SamplingJob` samples responses from its model. A `SupervisedJob` learns from its rows as they are.
"""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, Self, get_args

from pydantic import Field, model_validator

from clusterctl.common.config import keys
from clusterctl.common.config.base import InvalidKey
from clusterctl.common.config.checkpoint import CHECKPOINT_DESCRIPTION, Checkpoint
from clusterctl.common.config.data import DATA_DESCRIPTION, Data, Model
from clusterctl.common.config.job import Job
from clusterctl.common.config.placement import Placement
from clusterctl.common.config.reward import Agent, Reward
from clusterctl.common.config.tasks import TASKS, TaskKind
from clusterctl.common.config.training import Algorithm, Rollout, Train

GROUPED = ("grpo", "dr_grpo", "rloo")  # these advantages compare the responses to one prompt with each other
GROUP_SIZE = 8  # their default `rollout.samples`
DEFAULT_STEPS = 100
# The lengths that the planner assumes where the model will decide them. OpenRLHF and verl are given them.
USUAL_PROMPT = 512
USUAL_EXAMPLE = 2048
USUAL_EPISODE = 4096
MICRO_TOKENS = {"cuda": 8192, "cpu": 2048}


class _FirstKeys(Job):
    """The keys that come first. This class and the next exist only to order the keys as job files do."""

    engine: str
    task: str
    model: Model = Field(description="The model that the job starts from. See docs/reference/models.md.")
    data: Data = Field(description=DATA_DESCRIPTION)

    if TYPE_CHECKING:  # Each is a key of a SamplingJob, and None in a SupervisedJob.

        @property
        def reward(self) -> Reward | None: ...

        @property
        def agent(self) -> Agent | None: ...


class _SamplingKeys(_FirstKeys):
    """The tables that only a job that samples has."""

    reward: Reward | None = Field(
        description=(
            "How a response is scored. Give exactly one of `rule`, `function`, `model` and `url`. A job "
            "with an `[agent]` may leave the table out. See docs/guides/bring-data-and-rewards.md."
        )
    )
    agent: Agent | None = Field(
        default=None,
        description=(
            "An environment with which the model interacts over several turns. See "
            "docs/guides/train-an-agent.md."
        ),
    )
    algorithm: Algorithm = Field(
        default_factory=Algorithm,
        description=(
            "How rewards become advantages, and advantages a loss. See docs/reference/trainer.md#one-step."
        ),
    )
    rollout: Rollout = Field(default_factory=Rollout, description="How responses are sampled.")


class TrainJob(_FirstKeys):
    """A job that trains or evaluates a model on data, on any engine."""

    train: Train = Field(
        default_factory=Train,
        description="How long the job trains, its optimizer, and how its models use memory.",
    )
    placement: Placement = Field(
        default_factory=Placement,
        description="How many processes each role has, and where they run. See docs/guides/plan-a-job.md.",
    )
    checkpoint: Checkpoint = Field(default_factory=Checkpoint, description=CHECKPOINT_DESCRIPTION)
    _planned_length: int | None = None  # not a key: what `plan` expects of the model's own limits

    @property
    def kind(self) -> TaskKind:
        """The job's row in the table of tasks."""
        return TASKS[self.task]

    @property
    def is_builtin(self) -> bool:
        """Whether the built-in trainer runs the job, and not OpenRLHF or verl."""
        return self.engine == "builtin"

    @property
    def sampling(self) -> "SamplingJob":
        """The job itself, for code that reads [rollout] or [algorithm]. It needs `kind.samples`."""
        if not isinstance(self, SamplingJob):
            raise TypeError(f'task = "{self.task}" samples nothing, so it has no [rollout] or [algorithm]')
        return self

    @property
    @abstractmethod
    def length(self) -> int:
        """The length of the longest sequence, in tokens."""

    @property
    def rows_per_step(self) -> int:
        """The number of rows of data that one step reads."""
        return self.batch

    @property
    def sequences_per_row(self) -> int:
        """The number of sequences that are made of one row. They share its prompt."""
        return 1

    @property
    def sequences_per_step(self) -> int:
        return self.rows_per_step * self.sequences_per_row

    @property
    def batch(self) -> int:
        """The number of sequences in one optimizer step."""
        return self.train.batch or self.kind.batch or self.sequences_per_step

    @property
    def has_critic(self) -> bool:
        return False

    @property
    def has_reference(self) -> bool:
        """Whether the loss needs the log-probs of the model as it was before training."""
        return False

    @property
    def has_reward_model(self) -> bool:
        return bool(self.reward and self.reward.model)

    @property
    def reads_data_itself(self) -> bool:
        """Whether the trainer reads the data as it is. OpenRLHF and verl do if the job has no [reward]."""
        return not self.is_builtin and self.kind.needs_reward and self.reward is None

    @property
    def score(self) -> str:
        """The metric that ranks checkpoints."""
        if self.checkpoint.score:
            return self.checkpoint.score
        return self.kind.eval_score if self.data.eval else self.kind.train_score

    @property
    def in_fp32(self) -> bool:
        """Whether the job surely trains in fp32. With "auto", GPUs that lack bf16 do too."""
        if self.train.precision == "auto":
            return self.placement.device == "cpu"
        return self.train.precision == "fp32"

    @property
    def zero_stages(self) -> list[int]:
        """The ZeRO stages to choose from, for a placement that is filled in."""
        ranks = max(self.placement.learners or 1, self.placement.critics)
        stages = self.train.zero_stages(ranks, self.in_fp32)
        if self.model.quantization:
            return [stage for stage in stages if stage < 3]
        return stages

    def at_zero_stage(self, stage: int) -> Self:
        """Returns a copy of the job with this `train.zero_stage`."""
        train = self.train.model_copy(update={"zero_stage": stage})
        return self.model_copy(update={"train": train})

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self._fill_in_defaults()
        self._check_tables()
        return self

    def _fill_in_defaults(self) -> None:
        """Fills in the defaults that depend on the task or on other tables."""
        self.fill_in("train", **self.kind.default_rates(self.train.lora_rank))
        if self.is_builtin and self.kind.trains and self.data.eval and self.checkpoint.every:
            self.fill_in("checkpoint", keep=1)  # or a run that collapses would leave only the collapsed model

    def _check_tables(self) -> None:
        """Raises ValueError if keys of different tables contradict each other."""
        if self.is_builtin and self.kind.trains:
            self._check_quantization()
        self._check_score()

        if self.data.eval is None and self.train.eval_every:
            raise InvalidKey(
                f"train.eval_every is {self.train.eval_every}, but there is no data.eval; "
                "add one, or remove this key",
                key="train.eval_every",
            )
        if self.checkpoint.keep and not self.checkpoint.every:
            raise InvalidKey(
                f"checkpoint.keep is {self.checkpoint.keep}, but checkpoint.every = 0 saves none; set both",
                key="checkpoint.keep",
            )

    def _check_quantization(self) -> None:
        if not self.model.quantization:
            return

        given = f'model.quantization is "{self.model.quantization}"'
        if not self.train.lora_rank:
            raise InvalidKey(
                f"{given}, but weights of 4 bits cannot be trained, and train.lora_rank is 0; "
                "set a rank, such as 16",
                key="model.quantization",
            )
        if self.train.zero_stage == 3:
            raise InvalidKey(
                f"{given}, but train.zero_stage = 3 cannot split weights of 4 bits; set it to 0, 1 or 2",
                key="model.quantization",
            )

    def _check_score(self) -> None:
        if self.data.eval is None and self.score.startswith("eval/"):
            raise InvalidKey(
                f'checkpoint.score is "{self.score}", but there is no data.eval; '
                f'add one, or use "{self.kind.train_score}"',
                key="checkpoint.score",
            )

        named_sets = self.data.eval if isinstance(self.data.eval, dict) else {}
        parts = self.score.split("/")
        if len(parts) == 3 and parts[1] not in named_sets:
            raise InvalidKey(
                f'checkpoint.score is "{self.score}", but data.eval has no set of that name; '
                f'name one of its sets, or use "{self.kind.eval_score}"',
                key="checkpoint.score",
            )


class SamplingJob(TrainJob, _SamplingKeys):
    """A job that samples responses to the prompts in its data."""

    @property
    def length(self) -> int:
        if self._planned_length:
            return self._planned_length
        if self.agent:
            return self.agent.max_tokens or USUAL_EPISODE
        longest_prompt = self.data.max_prompt_tokens or USUAL_PROMPT
        return longest_prompt + self.rollout.longest_response

    @property
    def most_sampled(self) -> int:
        """The most tokens that may be sampled for one sequence."""
        turns = self.agent.max_turns if self.agent else 1
        return min(self.rollout.longest_response * turns, self.length)

    @property
    def rows_per_step(self) -> int:
        return self.rollout.prompts

    @property
    def sequences_per_row(self) -> int:
        return self.rollout.samples

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def has_reference(self) -> bool:
        return self.algorithm.kl_coef > 0

    @model_validator(mode="before")
    @classmethod
    def _default_reward(cls, document: Any) -> Any:
        """Makes [reward] optional beside an [agent], whose environment may give the rewards."""
        if isinstance(document, dict) and "agent" in document:
            return {"reward": None} | document
        return document

    def _fill_in_defaults(self) -> None:
        super()._fill_in_defaults()
        if self.algorithm.advantage in GROUPED:
            self.fill_in("rollout", samples=GROUP_SIZE)

    def _check_tables(self) -> None:
        self._check_overlong()
        self._check_groups()
        self._check_critic()
        super()._check_tables()
        self._check_samplers()

    def _check_overlong(self) -> None:
        overlong_tokens = self.algorithm.overlong_tokens
        if self.agent and overlong_tokens:
            raise InvalidKey(
                f"algorithm.overlong_tokens is {overlong_tokens}, but it measures a single "
                "response, and [agent] has several; remove it, and subtract a cost in get_reward",
                key="algorithm.overlong_tokens",
            )
        if self.rollout.max_new_tokens and overlong_tokens > self.rollout.max_new_tokens:
            raise InvalidKey(
                f"algorithm.overlong_tokens is {overlong_tokens}, above "
                f"rollout.max_new_tokens = {self.rollout.max_new_tokens}; lower it",
                key="algorithm.overlong_tokens",
            )

    def _check_groups(self) -> None:
        if self.rollout.samples >= 2:
            return

        if self.algorithm.advantage in GROUPED:
            raise InvalidKey(
                f'algorithm.advantage = "{self.algorithm.advantage}" compares the responses to one prompt, '
                f"but rollout.samples is {self.rollout.samples}; set it to 2 or more",
                key="algorithm.advantage",
            )
        if self.rollout.refill:
            raise InvalidKey(
                "rollout.refill compares the responses to one prompt, but rollout.samples is 1; "
                "set it to 2 or more",
                key="rollout.refill",
            )

    def _check_critic(self) -> None:
        if self.has_critic:
            return

        for key in ("placement.critics", "train.critic_warmup"):
            value = keys.value_at(self, key)
            if value:
                raise InvalidKey(
                    f'{key} is {value}, but algorithm.advantage = "{self.algorithm.advantage}" '
                    'has no critic; remove it, or use "gae"',
                    key=key,
                )

    def _check_samplers(self) -> None:
        if self.rollout.eval_samples > 1 and not self.rollout.eval_temperature:
            raise InvalidKey(
                f"rollout.eval_samples is {self.rollout.eval_samples}, but at rollout.eval_temperature = 0 "
                "all samples are the same; set that above 0, such as 0.6",
                key="rollout.eval_samples",
            )
        if self.train.park_frozen and self.placement.mode == "split":
            raise InvalidKey(
                'train.park_frozen makes room for an engine, but with placement.mode = "split" engines have '
                "GPUs of their own; remove it",
                key="train.park_frozen",
            )
        if self.placement.tensor_parallel > 1 and self.rollout.backend == "transformers":
            raise InvalidKey(
                f"placement.tensor_parallel is {self.placement.tensor_parallel}, but only vLLM can split a "
                'model; set it to 1, or rollout.backend to "vllm"',
                key="placement.tensor_parallel",
            )


class SupervisedJob(TrainJob):
    """A job that learns from its rows as they are. It samples nothing and has no reward."""

    @property
    def reward(self) -> None:
        return None

    @property
    def agent(self) -> None:
        return None

    @property
    def length(self) -> int:
        return self.data.max_example_tokens or USUAL_EXAMPLE

    @model_validator(mode="before")
    @classmethod
    def _refuse_sampling_keys(cls, document: Any) -> Any:
        """Explains why a key of another task is refused. For OpenRLHF, its translation does that."""
        if not isinstance(document, dict) or document.get("engine", "builtin") != "builtin":
            return document

        (task,) = get_args(cls.model_fields["task"].annotation)
        foreign_tables = [name for name in _SamplingKeys.model_fields if name not in cls.model_fields]
        unused = [f"[{table}]" for table in foreign_tables if document.get(table)]
        unused += cls._keys_of_absent_roles(document, TASKS[task])
        if unused:
            raise ValueError(
                f'task = "{task}" samples and scores nothing, so it has no {unused[0]}; remove it'
            )

        return {key: value for key, value in document.items() if key not in foreign_tables}

    @classmethod
    def _keys_of_absent_roles(cls, document: dict[str, Any], kind: TaskKind) -> list[str]:
        """Returns the keys that are about a role which the task lacks, and that are not at their default."""
        found = []
        for key, marker in keys.marked(cls, keys.NeedsRole).items():
            value = keys.value_at(document, key)
            if marker.role not in kind.roles and value not in (None, keys.default_of(cls, key)):
                found.append(key)
        return found
