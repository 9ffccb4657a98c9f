"""The job file. The trainer reads the same models back from a run's job.json."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from clusterctl.config.base import Env, Name, Section, Text


class Recovery(Section):
    max_failures: NonNegativeInt = 0


class Job(Section):
    """What every engine takes."""

    format: Literal[1] = 1
    name: Name = "job"
    working_dir: Text | None = None
    env: Env = Field(default_factory=dict)
    recovery: Recovery = Field(default_factory=Recovery)


class Needs(Section):
    workers: PositiveInt = 1
    cpus: NonNegativeFloat = 0
    gpus: NonNegativeFloat = 0


class CommandJob(Job):
    engine: Literal["command"]
    command: Text
    needs: Needs = Field(default_factory=Needs)
