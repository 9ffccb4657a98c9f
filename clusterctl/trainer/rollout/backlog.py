"""Divides groups among the samplers by their speeds, and holds each until its sampler has room."""

from collections import deque
from typing import Generic, TypeVar

from clusterctl.trainer.workers.speeds import Speeds

Item = TypeVar("Item")


class Backlog(Generic[Item]):
    """A group shares a prompt, so it stays together. `busy` counts the items that each sampler has taken."""

    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self.samplers = range(len(speeds.relative))
        self.queues: list[deque[list[Item]]] = [deque() for _ in self.samplers]
        self.queued = [0 for _ in self.samplers]  # items
        self.dealt = [0.0 for _ in self.samplers]  # items so far, over the sampler's speed

    def __bool__(self) -> bool:
        return any(self.queued)

    def deal(self, groups: list[list[Item]], busy: list[int]) -> None:
        """An idle sampler comes first. Where whole groups are too few to divide, they are split."""
        speeds = self.speeds.relative
        if not any(self.dealt) and len(groups) < len(speeds) / min(speeds):
            groups = [[item] for group in groups for item in group]
        for group in groups:
            _, _, sampler = min(
                (busy[at] + self.queued[at] > 0, self.dealt[at] + len(group) / 2 / speeds[at], at)
                for at in self.samplers
            )
            self.dealt[sampler] += len(group) / speeds[sampler]
            self.push(sampler, group)

    def take(self, sampler: int) -> list[Item]:
        """Returns the sampler's oldest group."""
        group = self.queues[sampler].popleft()
        self.queued[sampler] -= len(group)
        return group

    def rebalance(self, busy: list[int]) -> None:
        """Moves groups from the sampler that would finish last, while another would finish them sooner."""

        def end(sampler: int, more: int = 0) -> float:
            return (busy[sampler] + self.queued[sampler] + more) / self.speeds.relative[sampler]

        while self:
            late = max((at for at in self.samplers if self.queued[at]), key=end)
            size = len(self.queues[late][-1])
            soonest, early = min((end(at, size), at) for at in self.samplers)
            if soonest >= end(late):
                return
            self.queued[late] -= size
            self.push(early, self.queues[late].pop())

    def push(self, sampler: int, group: list[Item]) -> None:
        self.queues[sampler].append(group)
        self.queued[sampler] += len(group)
