"""The keys that every job has, and the job that runs a command.

The trainer reads the same classes back from a run's job.json.
"""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from clusterctl.common.config.base import Env, InvalidKey, Name, Section, Text, Variable

ENGINE_DESCRIPTION = (
    "What runs the job: the built-in trainer, OpenRLHF, verl, or a command of your own. See "
    "docs/guides/use-other-engines.md."
)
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

    cpus: NonNegativeFloat = Field(default=0, description="The CPUs to reserve.")
    gpus: DeviceShare = Field(
        default=0, description="The GPUs to reserve: a whole number, or a share of one."
    )
    npus: DeviceShare = Field(
        default=0, description="The NPUs to reserve: a whole number, or a share of one."
    )
    resources: dict[Text, NonNegativeFloat] = Field(
        default_factory=dict, description="Ray's custom resources to reserve, such as `{ driver = 1 }`."
    )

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

    labels: dict[Text, Text] = Field(
        default_factory=dict,
        description='The labels that the node must have. A value is written `"a"`, `"!a"` or `"in(a,b)"`.',
    )


class Wandb(Section):
    """Where in Weights & Biases a run's metrics go."""

    project: Text = Field(description="The project that gets the run.")
    entity: Text | None = Field(
        default=None,
        description="The user or team that owns the project. The default is your default entity.",
    )
    mode: Literal["online", "offline"] | None = Field(
        default=None,
        description=(
            '`"offline"` writes `wandb/` in the run folder, for `wandb sync`. The default is what '
            '`WANDB_MODE` says, or else `"online"`.'
        ),
    )


class Recovery(Section):
    """What happens when a run fails, stalls or loses a node."""

    max_failures: NonNegativeInt = Field(
        default=0,
        description=(
            "How often a failed job is started again, from its checkpoint if it has one. With `shrink`, "
            "the default is 3."
        ),
    )
    stall: NonNegativeFloat | None = Field(
        default=None,
        description=(
            "The seconds without progress after which a run counts as stuck. 0 means never. The default is "
            "1800, or twice `reward.timeout` if that is more. A stuck command is ended only if this key is "
            "set, and otherwise gets a warning."
        ),
    )
    shrink: bool = Field(default=False, description="Continues with fewer learners when a node stays away.")


class Job(Section):
    """The keys that every engine takes."""

    format: Literal[1] = Field(default=1, description="The version of the file's format.")
    name: Name = Field(default="job", description="The start of the run's ID.")
    priority: Annotated[int, Field(ge=-1000, le=1000)] = Field(
        default=0, description="A job with a higher priority goes first in the queue."
    )
    working_dir: Text | None = Field(
        default=None,
        description=(
            "A folder to ship with the job. Left out are `.env`, private keys, and what `.gitignore` and "
            "`.rayignore` name in the folder or above it in its repository. Each attempt runs in its own "
            "copy on every node, which stays in `/tmp` until `rm`."
        ),
    )
    secrets: list[Variable] = Field(
        default_factory=list,
        description=(
            'The names of variables, such as `["HF_TOKEN"]`, whose values are taken from your shell and '
            "kept private. See docs/guides/secure-a-cluster.md#keep-secrets-private."
        ),
    )
    env: Env = Field(
        default_factory=dict,
        description=(
            "Variables for every process of the job. Every client of the cluster can read them, but `ps` "
            "does not show them."
        ),
    )
    pip: list[Text] | Text = Field(
        default_factory=list,
        description=(
            "Requirements, or a file of them, to install for this job alone. Local wheels travel with the "
            "job. See docs/guides/set-up-python.md#add-packages-for-one-job."
        ),
    )
    recovery: Recovery = Field(
        default_factory=Recovery,
        description=(
            "What happens when a run fails, is stuck or loses a node. See docs/guides/run-unattended.md."
        ),
    )
    driver: Driver = Field(
        default_factory=Driver,
        description=(
            "Where the job's entry point runs. Without this table, it runs on the head and reserves "
            "nothing. See docs/guides/use-other-engines.md."
        ),
    )
    wandb: Wandb | None = Field(
        default=None,
        description="Sends the run's metrics to Weights & Biases. See docs/guides/watch-a-run.md.",
    )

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

    workers: Annotated[int, Field(gt=0, le=MAX_WORKERS)] = Field(
        default=1, description="The number of workers. Each reserves the resources of this table."
    )


class CommandJob(Job):
    """A job that runs any command."""

    engine: Literal["command"] = Field(description=ENGINE_DESCRIPTION)
    command: Text = Field(description="The command line, which `sh` runs.")
    needs: Needs = Field(
        default_factory=Needs,
        description=(
            "What the command will take, for the plan and the queue. See docs/guides/use-other-engines.md."
        ),
    )
    per_worker: bool = Field(
        default=False,
        description="Runs the command once for each worker, as torchrun would. Otherwise it runs once.",
    )
