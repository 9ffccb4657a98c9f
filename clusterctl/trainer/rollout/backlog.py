"""Divides groups among the samplers by their speeds, and holds each until its sampler has room."""

from collections import deque
from itertools import chain
from typing import Generic, TypeVar

from clusterctl.trainer.workers.speeds import Speeds

Item = TypeVar("Item")


class Backlog(Generic[Item]):
    """A queue of groups for each sampler. A group's items share a prompt, so they stay together.

    Where a method takes `busy`, that is the number of items on which each sampler is already working.
    """

    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self.samplers = range(len(speeds.relative))
        self.queues: list[deque[list[Item]]] = [deque() for _ in self.samplers]
        self.queued = [0 for _ in self.samplers]  # the number of items in each queue
        self.dealt = [0.0 for _ in self.samplers]  # all items that each has got, divided by its speed

    def __bool__(self) -> bool:
        return any(self.queued)

    def deal(self, groups: list[list[Item]], busy: list[int]) -> None:
        """Queues each group for a sampler. If there are too few groups to divide fairly, they are split."""
        speeds = self.speeds.relative
        if not any(self.dealt) and len(groups) < len(speeds) / min(speeds):
            groups = [[item] for item in chain(*groups)]
        for group in groups:
            sampler = self._next_sampler(len(group), busy)
            self.dealt[sampler] += len(group) / speeds[sampler]
            self.push(sampler, group)

    def _next_sampler(self, size: int, busy: list[int]) -> int:
        """Returns the sampler that has got least for its speed. An idle sampler comes before any other."""

        def priority(sampler: int) -> tuple[bool, float]:
            has_work = busy[sampler] + self.queued[sampler] > 0
            return has_work, self.dealt[sampler] + size / 2 / self.speeds.relative[sampler]

        return min(self.samplers, key=priority)

    def take(self, sampler: int) -> list[Item]:
        """Removes the sampler's oldest group from its queue, and returns it."""
        group = self.queues[sampler].popleft()
        self.queued[sampler] -= len(group)
        return group

    def rebalance(self, busy: list[int]) -> None:
        """Moves groups from the sampler that would finish last, while another would finish them sooner."""

        def finish_time(sampler: int, more: int = 0) -> float:
            return (busy[sampler] + self.queued[sampler] + more) / self.speeds.relative[sampler]

        while self:
            with_queue = [sampler for sampler in self.samplers if self.queued[sampler]]
            late = max(with_queue, key=finish_time)
            size = len(self.queues[late][-1])
            soonest, early = min((finish_time(sampler, size), sampler) for sampler in self.samplers)
            if soonest >= finish_time(late):
                return
            self.queued[late] -= size
            self.push(early, self.queues[late].pop())

    def push(self, sampler: int, group: list[Item]) -> None:
        """Appends a group to the sampler's queue."""
        self.queues[sampler].append(group)
        self.queued[sampler] += len(group)
