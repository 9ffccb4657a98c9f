"""A job's [placement]."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from clusterctl.common.config.base import Gbps, Section, Text

ASSUMED_GBPS = 1.0  # of a link of which nothing is known


def _terms(value: Any) -> Any:
    if value == []:
        raise ValueError('is empty; name a node, a label or a GPU model, like ["gpu1"], or remove the key')
    terms = [value] if type(value) in (str, int) else value
    if not isinstance(terms, list):
        return terms
    return [str(term) if type(term) is int else term for term in terms]  # a model such as 4090


Selector = Annotated[
    list[Text], BeforeValidator(_terms, json_schema_input_type=list[Text | int] | Text | int)
]


class On(Section):
    """Where each role lies. The planner turns a selector into the sites that it matches, as in "n1"."""

    learners: Selector | None = None
    engines: Selector | None = None
    critics: Selector | None = None

    @property
    def given(self) -> dict[str, list[str]]:
        return {role: selector for role, selector in self if selector}


class Placement(Section):
    """The planner fills in whatever is None."""

    mode: Literal["shared", "split"] = "shared"
    device: Literal["cuda", "cpu"] | None = None
    learners: PositiveInt | None = None
    critics: NonNegativeInt = 0
    engines: PositiveInt | None = None
    tensor_parallel: PositiveInt = 1
    link_gbps: Gbps | None = None  # of the slowest link between its nodes
    cpus: PositiveInt | None = None  # for each GPU, or for each process where there is no GPU
    timeout: PositiveFloat = 600
    on: On = Field(default_factory=On)

    def bundles(self) -> list[dict[str, float]]:
        """Return Ray's bundles: for the engines, for learners that share none of those, for the critics."""
        assert self.learners and self.engines and self.cpus, "the planner has not filled these in"
        shared = self.engines * self.tensor_parallel if self.mode == "shared" else 0
        widths = [self.tensor_parallel] * self.engines + [1] * (self.learners - shared + self.critics)
        if self.device == "cpu":
            return [{"CPU": self.cpus} for _ in widths]
        return [{"CPU": self.cpus * width, "GPU": width} for width in widths]
