"""Checks that a job's batch sizes divide evenly among its ranks, and suggests the nearest sizes that do."""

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
REACH = 4096  # the most candidates that the search for a valid size tries in each direction


@dataclass(frozen=True)
class Batches:
    """A job's batch sizes and numbers of ranks, with the trainer's rules for how they must divide."""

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
    names: dict[str, str] = field(default_factory=lambda: JOB_KEYS)  # each size's name in messages

    @property
    def sequences(self) -> int:
        """The number of sequences in one optimizer step."""
        return self.batch * (self.samples if self.in_prompts else 1)

    def sums(self) -> list[str]:
        """Returns lines for the plan that show how a step divides into updates, ranks and passes."""
        lines = []
        if self.prompts:
            step = self.prompts * self.samples
            updates = f"{step / self.sequences:g} x {self.sequences} in an update"
            lines.append(f"a step: {self.prompts} prompts x {self.samples} = {step} sequences = {updates}")
        for role, ranks in self.trained.items():
            each = self.sequences / ranks
            line = f"{role}: {self.sequences} / {ranks} ranks = {each:g} each"
            if self.micro > 1:
                line += f" = {each / self.micro:g} passes x {self.micro}"
            lines.append(line)
        return lines

    def problems(self) -> list[str]:
        """Returns a message for the first broken rule, with the nearest valid sizes; or an empty list."""
        if self.divide:
            return []

        offers = []
        for fix in self.nearest():
            offers.append(" with ".join(f"{key} = {size}" for key, size in fix.items()))
        message = next(self._broken())
        if offers:
            message += f"; the nearest that work: {', or '.join(offers)}"
        return [message]

    def nearest(self) -> list[dict[str, int]]:
        """Returns the smallest changes that make the sizes divide, each as a dict of keys and new values.

        Each change alters one key, up or down. Only if no such change works are two keys altered.
        """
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
        """Whether all the sizes divide as the trainer requires."""
        return next(self._broken(), None) is None

    def _around(self, key: str, unit: int) -> Iterator[dict[str, int]]:
        """Yields the nearest multiples of `unit` for the size `key` at which all sizes divide.

        The batch and the prompts are searched downwards and upwards; the micro batches only downwards.
        """
        now = getattr(self, key)
        if now is None:
            return
        below = range((now - 1) // unit * unit, 0, -unit)
        upper_limit = min(8 * (now + unit + self.sequences), 1 << 24)
        above = range(now // unit * unit + unit, upper_limit, unit)
        directions = [below, above] if key in ("batch", "prompts") else [below]

        # Where one setting gives both micro batch sizes, they change together.
        tied = ["forward"] if key == "micro" and self.names["forward"] == self.names["micro"] else []
        for sizes in directions:
            for size in sizes[:REACH]:
                if replace(self, **dict.fromkeys([key, *tied], size)).divide:  # type: ignore[arg-type]
                    yield {key: size}
                    break

    def _broken(self) -> Iterator[str]:
        """Yields a message for each rule of divisibility that the sizes break."""
        names = self.names
        size = self.sequences
        batch = f"{names['batch']} is {self.batch}"
        if size != self.batch:
            batch += f" ({size} sequences)"

        for role, ranks in self.trained.items():
            if size % (ranks * self.micro):
                micro = f" x {self.micro} {names['micro']}" if self.micro > 1 else ""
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
                forward = f" x {self.forward} {names['forward']}" if self.forward > 1 else ""
                yield f"{step} do not divide by the {role}'s {ranks} ranks{forward}"
