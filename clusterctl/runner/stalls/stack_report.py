"""Finds the rank that the others wait for, and writes out a stuck run's stacks."""

import re
from collections import defaultdict
from typing import NamedTuple

from clusterctl.node.jobs.stacks import ProcessSample
from clusterctl.runner.stalls.progress import Samples

MAX_NAMED = 3
STATES = {"T": "stopped by a signal", "t": "stopped by a debugger", "D": "blocked in a disk or a driver"}
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_COLLECTIVE = re.compile(
    r"torch/distributed/(distributed_c10d|c10d_logger|rendezvous)|deepspeed/comm/| in wait_for_collective\b"
)


class Rank(NamedTuple):
    """One rank of a distributed job: its node, and a sample of its process."""

    node: str
    process: ProcessSample

    @property
    def stack(self) -> str:
        """The stack of the thread in which Ray runs an actor's method, or else that of the main thread."""
        threads = self.process["threads"]
        for stack in threads:
            if " in _resume_span\n" in stack:
                return stack
        return threads[-1] if threads else ""

    @property
    def idle(self) -> bool:
        """Whether the rank is a Ray actor that waits in Ray's main loop for its next call."""
        return self.stack.partition("\n")[0].endswith(" in main_loop")

    @property
    def in_collective(self) -> bool:
        """Whether the rank waits for other ranks in a collective operation."""
        return bool(_COLLECTIVE.search(self.stack)) and self.process["state"] not in STATES

    @property
    def role(self) -> str:
        """The rank's name without its number."""
        return self.process["name"].rpartition(" ")[0]

    @property
    def place(self) -> str:
        """A phrase that says where the rank is, such as "in connect (rank.py:7)" or "idle"."""
        if self.idle:
            return "idle"
        frame = _FRAME.search(self.stack)
        if not frame:
            return STATES.get(self.process["state"], "with no Python stack")
        path, line, function = frame.groups()
        return f"in {function} ({path.rpartition('/')[2]}:{line})"

    def __str__(self) -> str:
        return f"{self.process['name']} on {self.node}, {self.place}"


def ranks_of(samples: Samples) -> list[Rank]:
    """Returns the ranks among the sampled processes.

    A rank's shell and its helper processes have the same RANK variable. The rank itself is the first Python
    process among them.
    """
    ranks = []
    for node, processes in samples.items():
        by_pid = {process["pid"]: process for process in processes}
        python_names = {process["name"] for process in processes if process["threads"]}
        for process in processes:
            if process["name"] and _is_rank(process, _ancestors(process, by_pid), python_names):
                ranks.append(Rank(node, process))
    return ranks


def _ancestors(process: ProcessSample, by_pid: dict[int, ProcessSample]) -> list[ProcessSample]:
    """Returns the sampled ancestors of a process, from its parent upwards."""
    ancestors: list[ProcessSample] = []
    while process["parent"] in by_pid and len(ancestors) < len(by_pid):
        process = by_pid[process["parent"]]
        ancestors.append(process)
    return ancestors


def _is_rank(process: ProcessSample, ancestors: list[ProcessSample], python_names: set[str]) -> bool:
    """Returns whether a process with a rank's name is that rank, and not its helper or its wrapper."""
    is_helper = any(ancestor["name"] and ancestor["threads"] for ancestor in ancestors)
    if is_helper:
        return False
    if process["threads"]:
        return True

    wraps_python = process["name"] in python_names and process["state"] not in STATES
    repeats_ancestor = any(ancestor["name"] == process["name"] for ancestor in ancestors)
    return not wraps_python and not repeats_ancestor


def blame(samples: Samples) -> str:
    """Returns a phrase that names the ranks which the others wait for, or "" if the stacks do not tell.

    The ranks in a collective operation count as waiting. So does the largest group of ranks with equal
    stacks, because on GPUs a rank waits wherever it next needs a result.
    """
    ranks = ranks_of(samples)
    waiting_roles = {rank.role for rank in ranks if rank.in_collective}

    groups: dict[str, list[Rank]] = defaultdict(list)
    for rank in ranks:
        if not rank.idle and not rank.in_collective:
            groups[rank.stack].append(rank)

    ordered = sorted(groups.values(), key=len)
    if len(ordered) > 1 and len(ordered[-1]) > len(ordered[-2]):
        ordered.pop()
    late = [rank for group in ordered for rank in group]
    if not late:
        late = [rank for rank in ranks if rank.idle and rank.role in waiting_roles]
    if not late:
        return (
            "all active ranks wait in a collective, so a network link may be broken" if waiting_roles else ""
        )

    named = "; ".join(map(str, late[:MAX_NAMED]))
    if len(late) > MAX_NAMED:
        named += f"; and {len(late) - MAX_NAMED} more"
    if len(late) < len(ranks):
        return f"the others wait for {named}"
    return f"the job is stuck at {named}"


def text(summary: str, samples: Samples, silent: dict[str, str]) -> str:
    """Returns the report on a stuck run: the summary, the nodes that did not answer, and all stacks."""
    parts = [summary]
    parts += [f"== {node} did not answer: {cause}" for node, cause in silent.items()]
    for node, processes in samples.items():
        parts += [_process_text(node, process) for process in processes]
    return "\n\n".join(parts) + "\n"


def _process_text(node: str, process: ProcessSample) -> str:
    """Returns the report's section on one process: a heading, and the stack of each thread."""
    facts = [node, process["name"], f"process {process['pid']}", STATES.get(process["state"], "")]
    lines = [f"== {', '.join(filter(None, facts))}: {process['command']}"]
    for number, stack in enumerate(reversed(process["threads"])):
        which = "Another" if number else "The main"
        lines.append(f"{which} thread, innermost call first:")
        lines.append(stack.rstrip())
    if not process["threads"]:
        lines.append("No Python stack")
    return "\n".join(lines)
