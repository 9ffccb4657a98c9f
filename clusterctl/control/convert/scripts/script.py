"""Holds what was read from a launch script: the trainer that it starts, and that trainer's options."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterctl.control.engines import dialects
from clusterctl.control.engines.external import Options

PPO = "OpenRLHF"
SFT = "OpenRLHF's SFT"
SIMPLE_RL = "simpleRL-reason"
VERL = "verl"
OTHER = "another program"


@dataclass
class Script:
    """The trainer launch that was found in a shell script, with its options, environment and notes."""

    path: Path
    trainer: str = OTHER
    start: list[str] = field(default_factory=list)  # the command, up to the trainer's own options
    written: Options = field(default_factory=dict)  # the trainer's options, under the script's names
    env: dict[str, str] = field(default_factory=dict)
    submit: dict[str, Any] = field(default_factory=dict)  # job keys for the options of `ray job submit`
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # what a job cannot carry over from the script
    strays: list[str] = field(default_factory=list)  # the trainer's arguments that are not options
    unjudged: list[str] = field(default_factory=list)  # the part of `dropped` that a plan warns of
    # The `brief` of each unknown value for which a note says that a condition was guessed.
    guessed: set[str] = field(default_factory=set)
    # A note for each value that is known only when the script runs, by the script's text for it.
    unknown: dict[str, str] = field(default_factory=dict)

    @property
    def flat(self) -> dict[str, str]:
        """Maps OpenRLHF's old undotted flags to their dotted names, or is {} if the script uses none."""
        if self.trainer == VERL or any("." in name for name in self.written):
            return {}
        return dialects.FLAT_SFT if self.trainer == SFT else dialects.FLAT_PPO

    @property
    def options(self) -> Options:
        """The trainer's options under their current names. A flag with no successor keeps its name."""
        options = {self.flat.get(name, name): value for name, value in self.written.items()}
        if self.trainer == SIMPLE_RL:
            options = {"prompt_max_len": 1024, "rollout.max_new_tokens": 1024} | options
        prompt = options.get("prompt_max_len")
        response = options.get("rollout.max_new_tokens", 1024)
        if isinstance(prompt, int) and isinstance(response, int):
            options = {"data.max_len": prompt + response, "rollout.max_new_tokens": response} | options

        limit = options.get("data.max_samples")
        if isinstance(limit, float):
            options["data.max_samples"] = int(limit)
        return options

    def spelling(self, name: str) -> str:
        """Returns the name by which this script would write an option, given its current dotted name."""
        old_names = [flat for flat, dotted in self.flat.items() if dotted == name]
        for old_name in old_names:
            if old_name in self.written:
                return old_name
        return old_names[0] if old_names else name

    def ranks(self) -> tuple[int, int | None]:
        """Returns the number of nodes and of processes per node that DeepSpeed or torchrun is to start.

        The second is None if the script does not say.
        """
        flags, _ = dialects.flags(self.start)
        launcher = {}
        for name, value in flags.items():
            launcher[name.replace("-", "_")] = value[0] if isinstance(value, list) else value

        include = str(launcher.get("include", ""))  # DeepSpeed's, as in host1:0,1@host2:0,1
        visible = self.env.get("CUDA_VISIBLE_DEVICES") or self.env.get("ASCEND_RT_VISIBLE_DEVICES")
        devices = include.split("@")[0].partition(":")[2] or visible
        per_node = launcher.get("num_gpus") or launcher.get("nproc_per_node")
        if devices and not per_node:
            per_node = devices.count(",") + 1
        nodes = launcher.get("num_nodes") or launcher.get("nnodes") or include.count("@") + 1

        nodes = max(1, nodes) if isinstance(nodes, int) else 1
        if not per_node or not isinstance(per_node, int):
            return nodes, None
        return nodes, max(1, per_node)
