"""The table of roles. A role is a model that the learners hold, such as the policy or the critic.

An objective names the roles that it needs. Loading, forward passes, updates, checkpoints, parking and the
choice of a ZeRO stage all read a role's row, so a new kind of model is a new row in `ROLES`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE
from clusterctl.common.config.train_job import TrainJob


class Head(Enum):
    """What a model returns for each sampled token."""

    LOGPROBS = auto()  # the token's log-prob, from the language model's own head
    SCALAR = auto()  # one number, from a new linear layer that starts at zero


class WeightSource(NamedTuple):
    """Where a role's initial weights come from."""

    path: str  # a folder or a model on a hub, spelled as `model.path` is
    quantized: bool = False  # whether its linear layers are rounded to NF4 as they load


@dataclass(frozen=True)
class Role:
    """One row of the table."""

    name: str  # a trained role's file in a checkpoint is `<name>.safetensors`
    weights: Callable[[TrainJob], WeightSource]
    trained: bool  # if so, it has an optimizer and is in checkpoints; if not, it is frozen
    head: Head
    learning_rate_key: str = "train.lr"  # the key that the error about a diverged update names
    sampled: bool = False  # the samplers get its weights, and it is exported as the run's model
    on_critics: bool = False  # it lives in the processes of `placement.critics`, if the job has any
    initial_state_of: str | None = None  # the trained role whose initial weights this frozen role has

    def lora_host(self, job: TrainJob) -> str | None:
        """Returns the role whose model also serves this one, or None if this role loads its own.

        With LoRA, a trained model with its adapter disabled is still the model that training began with.
        """
        return self.initial_state_of if job.train.lora_rank else None


def job_model(job: TrainJob) -> WeightSource:
    """Returns the weights that the job's [model] names."""
    return WeightSource(job.model.path, quantized=job.model.quantization is not None)


ROLES = [
    Role(POLICY, job_model, trained=True, head=Head.LOGPROBS, sampled=True),
    Role(REFERENCE, job_model, trained=False, head=Head.LOGPROBS, initial_state_of=POLICY),
    Role(
        CRITIC,
        job_model,
        trained=True,
        head=Head.SCALAR,
        learning_rate_key="train.critic_lr",
        on_critics=True,
    ),
]


def role_named(name: str) -> Role:
    """Returns a role's row. Raises KeyError if the table has none."""
    rows = {role.name: role for role in ROLES}
    return rows[name]


def roles_named(names: Collection[str]) -> list[Role]:
    """Returns the rows of these roles in the table's order, which is the order in which they are loaded."""
    return sorted(map(role_named, names), key=ROLES.index)


def trained_among(names: Collection[str]) -> list[str]:
    """Returns the names of the trained roles among `names`. A checkpoint has a file for each."""
    return [role.name for role in roles_named(names) if role.trained]
