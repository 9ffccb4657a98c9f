"""One module per trainer: a job becomes a command and a resource demand. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clusterctl.config.job import CommandJob, Job
from clusterctl.config.ppo import PpoJob
from clusterctl.engines import builtin, command
from clusterctl.engines.base import Capacity, Launch
from clusterctl.errors import BadInput


@dataclass(frozen=True)
class Engine:
    model: type[Job]
    prepare: Callable[[Any, list[Capacity]], Launch]
    resumes: bool  # it saves when asked to stop, and goes on from a checkpoint


ENGINES = {
    "builtin": Engine(PpoJob, builtin.prepare, resumes=True),
    "command": Engine(CommandJob, command.prepare, resumes=False),
}


def engine_of(document: dict[str, Any], place: object) -> Engine:
    name = document.get("engine", "builtin")
    if not isinstance(name, str) or name not in ENGINES:
        raise BadInput(f"{place}: engine = {name!r} is not known; use one of {', '.join(ENGINES)}")
    return ENGINES[name]
