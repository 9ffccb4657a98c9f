"""How far a run is through its data. A prompt's position keeps counting up through all epochs."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class DataPosition:
    """The positions that a run is done with: all below `drawn`, except those in `untrained`."""

    drawn: int = 0
    untrained: tuple[int, ...] = ()  # later prompts were trained on before these, because they ended sooner

    def next(self, count: int, begun: Collection[int] = ()) -> list[int]:
        """Returns the first positions that are neither done nor begun."""
        left = itertools.chain(self.untrained, itertools.count(self.drawn))
        free = (position for position in left if position not in begun)
        return list(itertools.islice(free, count))

    def after(self, done: Collection[int]) -> Self:
        """Returns the position of a run that is also done with these prompts."""
        drawn = max(self.drawn, max(done) + 1)
        left = [*self.untrained, *range(self.drawn, drawn)]
        untrained = tuple(position for position in left if position not in done)
        return type(self)(drawn, untrained)
