"""How far a run is through its data. A prompt's position counts on through all epochs."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class DataPosition:
    drawn: int = 0  # the run is done with every position below this, but for those in `untrained`
    untrained: tuple[int, ...] = ()  # later ones were trained on first, as they ended sooner

    def next(self, count: int, begun: Collection[int] = ()) -> list[int]:
        """Returns the first positions that are neither done nor begun."""
        left = itertools.chain(self.untrained, itertools.count(self.drawn))
        return list(itertools.islice((position for position in left if position not in begun), count))

    def after(self, done: Collection[int]) -> Self:
        drawn = max(self.drawn, max(done) + 1)
        left = [*self.untrained, *range(self.drawn, drawn)]
        return type(self)(drawn, tuple(position for position in left if position not in done))
