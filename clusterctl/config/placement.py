"""A job's [placement]."""

from typing import Literal

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from clusterctl.config.base import Section


class Placement(Section):
    """The planner fills in whatever is None."""

    mode: Literal["shared", "split"] = "shared"
    device: Literal["cuda", "cpu"] | None = None
    learners: PositiveInt | None = None
    critics: NonNegativeInt = 0
    engines: PositiveInt | None = None
    tensor_parallel: PositiveInt = 1
    cpus: PositiveInt | None = None  # for each GPU, or for each process where there is no GPU
    timeout: PositiveFloat = 600

    def bundles(self) -> list[dict[str, float]]:
        """Return Ray's bundles: for the engines, for learners that share none of those, for the critics."""
        assert self.learners and self.engines and self.cpus, "the planner has not filled these in"
        shared = self.engines * self.tensor_parallel if self.mode == "shared" else 0
        widths = [self.tensor_parallel] * self.engines + [1] * (self.learners - shared + self.critics)
        if self.device == "cpu":
            return [{"CPU": self.cpus} for _ in widths]
        return [{"CPU": self.cpus * width, "GPU": width} for width in widths]
