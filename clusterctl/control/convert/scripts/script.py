"""What was read from a launch script: its trainer, and what that is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterctl.control.engines import dialects
from clusterctl.control.engines.external import Options

PPO = "OpenRLHF"
SFT = "OpenRLHF's SFT"
BOX = "simpleRL-reason"
VERL = "verl"
OTHER = "another program"


@dataclass
class Script:
    path: Path
    trainer: str = OTHER
    start: list[str] = field(default_factory=list)  # the command, up to the trainer's own options
    written: Options = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    submit: dict[str, Any] = field(default_factory=dict)  # job keys for the options of `ray job submit`
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)  # the trainer's arguments that are not options
    unjudged: list[str] = field(default_factory=list)  # the part of `dropped` that a plan warns of
    guessed: set[str] = field(
        default_factory=set
    )  # the `brief` of each value that a note on a condition names
    unknown: dict[str, str] = field(default_factory=dict)  # the note on each part that only a run could give

    @property
    def flat(self) -> dict[str, str]:
        """The dotted name of each flat flag, if the script is written in those."""
        if self.trainer == VERL or any("." in name for name in self.written):
            return {}
        return dialects.FLAT_SFT if self.trainer == SFT else dialects.FLAT_PPO

    @property
    def options(self) -> Options:
        """The options under today's dotted names. A flat flag with no successor keeps its name."""
        options = {self.flat.get(name, name): value for name, value in self.written.items()}
        if self.trainer == BOX:
            options = {"prompt_max_len": 1024, "rollout.max_new_tokens": 1024} | options
        prompt = options.get("prompt_max_len")
        response = options.get("rollout.max_new_tokens", 1024)
        if isinstance(prompt, int) and isinstance(response, int):
            options = {"data.max_len": prompt + response, "rollout.max_new_tokens": response} | options
        if isinstance(limit := options.get("data.max_samples"), float):
            options["data.max_samples"] = int(limit)
        return options

    def spelling(self, name: str) -> str:
        """An option's name as this script would write it."""
        names = [flat for flat, dotted in self.flat.items() if dotted == name]
        return next((flat for flat in names if flat in self.written), names[0] if names else name)

    def ranks(self) -> tuple[int, int | None]:
        """The nodes, and the processes on each, that DeepSpeed's launcher or torchrun is told to start."""
        told = {name.replace("-", "_"): value for name, value in dialects.flags(self.start)[0].items()}
        told = {name: value[0] if isinstance(value, list) else value for name, value in told.items()}
        visible = self.env.get("CUDA_VISIBLE_DEVICES") or self.env.get("ASCEND_RT_VISIBLE_DEVICES")
        slots = str(told.get("include", "")).split("@")[0].partition(":")[2] or visible
        each = told.get("num_gpus") or told.get("nproc_per_node") or (slots and slots.count(",") + 1)
        hosts = told.get("num_nodes") or told.get("nnodes") or str(told.get("include")).count("@") + 1
        return max(1, hosts) if isinstance(hosts, int) else 1, max(1, each) if isinstance(each, int) else None
