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
    node: str
    process: ProcessSample

    @property
    def stack(self) -> str:
        """Of the thread in which Ray runs an actor's method, or else of the main thread."""
        threads = self.process["threads"]
        return next((one for one in threads if " in _resume_span\n" in one), threads[-1] if threads else "")

    @property
    def idle(self) -> bool:
        return self.stack.partition("\n")[0].endswith(" in main_loop")  # Ray's

    @property
    def in_collective(self) -> bool:
        return bool(_COLLECTIVE.search(self.stack)) and self.process["state"] not in STATES

    @property
    def role(self) -> str:
        return self.process["name"].rpartition(" ")[0]

    @property
    def place(self) -> str:
        frame = _FRAME.search(self.stack)
        if frame and not self.idle:
            return f"in {frame[3]} ({frame[1].rpartition('/')[2]}:{frame[2]})"
        return "idle" if self.idle else STATES.get(self.process["state"], "with no Python stack")

    def __str__(self) -> str:
        return f"{self.process['name']} on {self.node}, {self.place}"


def ranks_of(samples: Samples) -> list[Rank]:
    """A rank's shell and its helpers have its RANK too. The rank is the first Python process among them."""
    found = []
    for node, processes in samples.items():
        by_pid = {one["pid"]: one for one in processes}
        pythons = {(one["name"], one["pid"]) for one in processes if one["threads"]}
        for one in (one for one in processes if one["name"]):
            above = list[ProcessSample]()
            at = one
            while at["parent"] in by_pid and len(above) < len(by_pid):
                above.append(at := by_pid[at["parent"]])
            helper = any(other["name"] and other["threads"] for other in above)
            wrapper = not one["threads"] and (
                any(name == one["name"] for name, _ in pythons) and one["state"] not in STATES
            )
            repeated = not one["threads"] and any(other["name"] == one["name"] for other in above)
            found += [] if helper or wrapper or repeated else [Rank(node, one)]
    return found


def blame(samples: Samples) -> str:
    """Says whom the ranks wait for, or returns "" if their stacks do not tell.

    On GPUs a rank waits wherever it next needs a result, so the largest group of equal stacks counts as
    waiting, like those in a collective.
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
    late = late or [rank for rank in ranks if rank.idle and rank.role in waiting_roles]
    if not late:
        return "every rank at work is in a collective, so a link may be broken" * bool(waiting_roles)
    named = "; ".join(map(str, late[:MAX_NAMED])) + f"; and {len(late) - MAX_NAMED} more" * (
        len(late) > MAX_NAMED
    )
    return f"the others wait for {named}" if len(late) < len(ranks) else f"it stands at {named}"


def text(summary: str, samples: Samples, silent: dict[str, str]) -> str:
    parts = [summary, *(f"== {node} did not answer: {cause}" for node, cause in silent.items())]
    for node, processes in samples.items():
        for one in processes:
            facts = [node, one["name"], f"process {one['pid']}", STATES.get(one["state"], "")]
            lines = [f"== {', '.join(filter(None, facts))}: {one['command']}"]
            for number, stack in enumerate(reversed(one["threads"])):
                lines += [
                    f"{'Another' if number else 'The main'} thread, innermost call first:",
                    stack.rstrip(),
                ]
            parts.append("\n".join(lines if one["threads"] else [*lines, "No Python stack"]))
    return "\n\n".join(parts) + "\n"
