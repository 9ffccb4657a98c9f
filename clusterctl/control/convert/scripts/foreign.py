"""Recognises launches that are not of a trainer as we know it: another entry point, config or back end."""

import re

from clusterctl.control.convert.scripts.launch import BOX, OTHER, VERL, Script
from clusterctl.control.engines import dialects
from clusterctl.control.engines.verl import options as verl_options
from clusterctl.errors import BadInput

_OWN_ENTRY = re.compile(r"(^|/)(verl[./]trainer|openrlhf[./]cli)[./]\w+(\.py)?$")
_OWN_CONFIG = {"name": r"ppo_trainer(\.yaml)?", "path": r"(\./|.*verl/trainer/)?config/?"}
_AS_COMMAND = 'or run it whole, as a job with engine = "command"'


def refuse(script: Script, any_backend: bool = False) -> None:
    """With `any_backend`, the job is for another trainer, to which verl's back end means nothing."""
    if script.trainer in (BOX, OTHER):
        return
    if not _OWN_ENTRY.search(script.start[-1]):
        raise BadInput(
            f"{script.path}: {script.start[-1]} is not the entry point of {script.trainer}, and its options "
            f"and needs are not known; start the trainer's own, {_AS_COMMAND}"
        )
    if script.trainer != VERL:
        return
    spelt = [{"-cn": "--config-name", "-cp": "--config-path"}.get(word, word) for word in script.strays]
    told = dialects.flags(spelt)[0]
    config = {name: value for name, value in told.items() if name.startswith("config-")}
    backend = verl_options.other_backend(script.options)
    megatron = re.search(r"\w*megatron\w*", str(config.get("config-name")))
    if megatron:
        backend = f"the config {megatron[0]}"
        config.pop("config-name")
    if backend and not any_backend:
        raise BadInput(
            f"{script.path}: {backend} is for a back end that clusterctl does not run, such as Megatron; use "
            f"FSDP, verl's default, {_AS_COMMAND}"
        )
    for name, value in config.items():
        value = value[0] if isinstance(value, list) else value
        if not re.fullmatch(_OWN_CONFIG.get(name.removeprefix("config-"), ""), str(value)):
            raise BadInput(
                f"{script.path}: --{name} {value} takes settings from another config than ppo_trainer; "
                f"write them as overrides, {_AS_COMMAND}"
            )


def pools(script: Script) -> list[tuple[int, int]]:
    """The nodes, and the GPUs on each, that another program is given by options named as verl's are."""
    given = {name.lstrip("+"): value for name, value in dialects.overrides(script.start)[0].items()}
    prefixes = [name.removesuffix("n_gpus_per_node") for name in given if name.endswith(".n_gpus_per_node")]
    sizes = [(given.get(f"{prefix}nnodes", 1), given[f"{prefix}n_gpus_per_node"]) for prefix in prefixes]
    return sizes if all(type(n) is int and 0 < n < 1 << 16 for size in sizes for n in size) else []
