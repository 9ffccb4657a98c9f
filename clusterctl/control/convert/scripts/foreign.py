"""Recognises launch scripts that use an unsupported entry point, config or back end of a trainer."""

import re

from clusterctl.control.convert.scripts.script import OTHER, SIMPLE_RL, VERL, Script
from clusterctl.control.engines import dialects
from clusterctl.control.engines.verl import options as verl_options
from clusterctl.errors import BadInput

_OWN_ENTRY = re.compile(r"(^|/)(verl[./]trainer|openrlhf[./]cli)[./]\w+(\.py)?$")
_OWN_CONFIG = {"name": r"ppo_trainer(\.yaml)?", "path": r"(\./|.*verl/trainer/)?config/?"}
_AS_COMMAND = 'or run it whole, as a job with engine = "command"'


def refuse(script: Script, any_backend: bool = False) -> None:
    """Raises BadInput if a script uses an entry point, config or back end that is not supported.

    With `any_backend`, verl's back end is not checked, because the job will run on another trainer.
    """
    if script.trainer in (SIMPLE_RL, OTHER):
        return
    if not _OWN_ENTRY.search(script.start[-1]):
        raise BadInput(
            f"{script.path}: {script.start[-1]} is not the entry point of {script.trainer}, and its options "
            f"and needs are not known; start the trainer's own, {_AS_COMMAND}"
        )
    if script.trainer != VERL:
        return

    long_names = {"-cn": "--config-name", "-cp": "--config-path"}
    flags, _ = dialects.flags([long_names.get(word, word) for word in script.strays])
    config = {name: value for name, value in flags.items() if name.startswith("config-")}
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
    """Returns the (nodes, GPUs per node) pairs that an unknown program is given by verl-style options.

    Those options are PREFIX.nnodes and PREFIX.n_gpus_per_node. If any is not a plausible number, returns [].
    """
    overrides, _ = dialects.overrides(script.start)
    options = {name.lstrip("+"): value for name, value in overrides.items()}

    sizes = []
    for name, gpus_per_node in options.items():
        if not name.endswith(".n_gpus_per_node"):
            continue
        nodes = options.get(name.removesuffix("n_gpus_per_node") + "nnodes", 1)
        if not all(type(number) is int and 0 < number < 1 << 16 for number in (nodes, gpus_per_node)):
            return []
        sizes.append((nodes, gpus_per_node))
    return sizes
