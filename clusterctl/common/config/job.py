"""The keys that every job has, and the job that runs a command.

The trainer reads the same classes back from a run's job.json.
"""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from clusterctl.common.config.base import Env, InvalidKey, Name, Section, Text, Variable

MAX_WORKERS = 100_000
# An early verl placed its driver by these variables.
DRIVER_VARIABLES = {"VERL_DRIVER_NUM_GPUS": "gpus", "VERL_DRIVER_RESOURCES": "resources"}


def _whole_or_share(amount: float) -> float:
    if amount > 1 and amount % 1:
        raise ValueError(f"{amount:g} is neither whole nor a share of one device, which is what Ray takes")
    return amount


DeviceShare = Annotated[NonNegativeFloat, AfterValidator(_whole_or_share)]


class Resources(Section):
    """The resources that one process reserves."""

    cpus: NonNegativeFloat = 0
    gpus: DeviceShare = 0
    npus: DeviceShare = 0
    resources: dict[Text, NonNegativeFloat] = Field(default_factory=dict)

    @property
    def bundle(self) -> dict[str, float]:
        """The resources as Ray takes them, without those of which none is needed."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus, "NPU": self.npus} | self.resources
        return {name: amount for name, amount in amounts.items() if amount}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in ("CPU", "GPU"):
            if name in self.resources:
                raise ValueError(f"resources.{name} is Ray's own; set {name.lower()}s instead")
        return self


class Driver(Resources):
    """Where the job's entry point runs. With nothing set, it runs on the head."""

    labels: dict[Text, Text] = Field(default_factory=dict)


class Wandb(Section):
    """Where in Weights & Biases a run's metrics go."""

    project: Text
    entity: Text | None = None
    mode: Literal["online", "offline"] | None = None  # default: as WANDB_MODE says, else online


class Recovery(Section):
    """What happens when a run fails, stalls or loses a node."""

    max_failures: NonNegativeInt = 0
    stall: NonNegativeFloat | None = None  # seconds without progress, 0 for never; default: 1800
    shrink: bool = False  # go on with fewer learners when a node stays away


class Job(Section):
    """The keys that every engine takes."""

    format: Literal[1] = 1
    name: Name = "job"
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0  # higher goes first in the queue
    working_dir: Text | None = None
    secrets: list[Variable] = Field(default_factory=list)
    env: Env = Field(default_factory=dict)
    pip: list[Text] | Text = Field(default_factory=list)  # requirements, or a file of them
    recovery: Recovery = Field(default_factory=Recovery)
    driver: Driver = Field(default_factory=Driver)
    wandb: Wandb | None = None

    @model_validator(mode="before")
    @classmethod
    def _driver_from_variables(cls, document: Any) -> Any:
        """Moves the variables of `DRIVER_VARIABLES` out of [env], and into the keys of [driver]."""
        env = document.get("env")
        driver = document.get("driver", {})
        if not isinstance(env, dict) or not isinstance(driver, dict):
            return document

        for variable, key in DRIVER_VARIABLES.items():
            if variable not in env:
                continue
            value = _parse_driver_variable(variable, env[variable])
            if driver.get(key, value) != value:
                raise InvalidKey(
                    f"env.{variable} and driver.{key} say different things; remove one", key=f"env.{variable}"
                )

            driver = driver | {key: value}
            env = {name: text for name, text in env.items() if name != variable}
            document = document | {"env": env, "driver": driver}
        return document


def _parse_driver_variable(variable: str, text: object) -> Any:
    try:
        return json.loads(str(text))
    except (ValueError, RecursionError):
        example = "1" if DRIVER_VARIABLES[variable] == "gpus" else '{"driver": 1}'
        raise InvalidKey(
            f"env.{variable} is not JSON; write it like '{example}'", key=f"env.{variable}"
        ) from None


class Needs(Resources):
    """The number of a command's workers, and the resources that each reserves."""

    workers: Annotated[int, Field(gt=0, le=MAX_WORKERS)] = 1


class CommandJob(Job):
    """A job that runs any command."""

    engine: Literal["command"]
    command: Text
    needs: Needs = Field(default_factory=Needs)
    per_worker: bool = False  # run the command once for each worker, as torchrun would
