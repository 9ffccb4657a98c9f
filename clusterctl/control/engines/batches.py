"""The rules by which batches must divide, and the nearest sizes that keep them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

JOB_KEYS = {
    "prompts": "rollout.prompts",
    "samples": "rollout.samples",
    "batch": "train.batch",
    "micro": "train.micro_batch",
    "forward": "train.micro_batch",
}
REACH = 4096  # how many steps from a size the search for another goes


@dataclass(frozen=True)
class Batches:
    batch: int  # of one optimizer step: sequences, or prompts if `in_prompts`
    micro: int  # sequences in one backward pass; 1 where they are packed by tokens
    trained: dict[str, int]  # the data-parallel ranks of each role that trains
    prompts: int | None = None  # of one step; None for SFT, which has no rollout
    samples: int = 1
    forward: int = 1  # sequences in one pass without gradients
    scoring: dict[str, int] = field(default_factory=dict)  # the ranks that share a step's passes evenly
    in_prompts: bool = False
    whole_groups: bool = False  # a batch holds all the samples of its prompts
    padded: bool = False  # a step's last batch may be short
    names: dict[str, str] = field(default_factory=lambda: JOB_KEYS)

    @property
    def sequences(self) -> int:
        return self.batch * (self.samples if self.in_prompts else 1)

    def sums(self) -> list[str]:
        lines = []
        if self.prompts:
            step = self.prompts * self.samples
            updates = f"{step / self.sequences:g} x {self.sequences} in an update"
            lines.append(f"a step: {self.prompts} prompts x {self.samples} = {step} sequences = {updates}")
        for role, ranks in self.trained.items():
            each = self.sequences / ranks
            passes = f" = {each / self.micro:g} passes x {self.micro}" * (self.micro > 1)
            lines.append(f"{role}: {self.sequences} / {ranks} ranks = {each:g} each{passes}")
        return lines

    def problems(self) -> list[str]:
        if self.divide:
            return []
        offers = [" with ".join(f"{key} = {size}" for key, size in fix.items()) for fix in self.nearest()]
        return [next(self._broken()) + (f"; the nearest that work: {', or '.join(offers)}" if offers else "")]

    def nearest(self) -> list[dict[str, int]]:
        """The nearest valid sizes, below and above, changing one key. If there are none, changing two."""
        if self.divide:
            return []
        unit = math.lcm(*(ranks * self.micro for ranks in self.trained.values()))
        unit = math.lcm(unit, self.samples if self.whole_groups or self.in_prompts else 1)
        batch_unit = unit // self.samples if self.in_prompts else unit
        fixes = [*self._around("batch", batch_unit), *self._around("prompts", 1), *self._around("micro", 1)]
        if self.names["forward"] != self.names["micro"]:
            fixes += self._around("forward", 1)
        if not fixes and self.prompts:
            batch = max(1, round(self.batch / batch_unit)) * batch_unit
            fixes = [{"batch": batch} | fix for fix in replace(self, batch=batch)._around("prompts", 1)]
        return [{self.names[key]: size for key, size in fix.items()} for fix in fixes]

    @property
    def divide(self) -> bool:
        return next(self._broken(), None) is None

    def _around(self, key: str, unit: int) -> Iterator[dict[str, int]]:
        now = getattr(self, key)
        if now is None:
            return
        below = range((now - 1) // unit * unit, 0, -unit)
        above = range(now // unit * unit + unit, min(8 * (now + unit + self.sequences), 1 << 24), unit)
        tied = ["forward"] if key == "micro" and self.names["forward"] == self.names["micro"] else []
        for sizes in (below, above) if key in ("batch", "prompts") else (below,):
            for size in sizes[:REACH]:
                if replace(self, **dict.fromkeys([key, *tied], size)).divide:  # type: ignore[arg-type]
                    yield {key: size}
                    break

    def _broken(self) -> Iterator[str]:
        names = self.names
        size = self.sequences
        batch = f"{names['batch']} is {self.batch}" + f" ({size} sequences)" * (size != self.batch)
        for role, ranks in self.trained.items():
            if size % (ranks * self.micro):
                micro = f" x {self.micro} {names['micro']}" * (self.micro > 1)
                yield f"{batch}, which does not divide by the {role}'s {ranks} ranks{micro}"
        if self.whole_groups and size % self.samples:
            yield f"{batch}, but must hold whole prompts, each with {self.samples} {names['samples']}"
        if self.prompts is None:
            return
        count = self.prompts * self.samples
        step = f"the {count} sequences of a step ({self.prompts} {names['prompts']} x {self.samples} "
        step += f"{names['samples']})"
        if count < size or (count % size and not self.padded):
            yield f"{batch}, which does not divide {step}"
        for role, ranks in self.scoring.items():
            if count % (ranks * self.forward):
                forward = f" x {self.forward} {names['forward']}" * (self.forward > 1)
                yield f"{step} do not divide by the {role}'s {ranks} ranks{forward}"
