"""A job's [placement]."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from clusterctl.common.config.base import Gbps, Section, Text
from clusterctl.common.config.keys import NeedsRole, UsedByEval
from clusterctl.common.config.tasks import CRITIC, SAMPLER

ASSUMED_GBPS = 1.0  # of a link of which nothing is known


def _as_terms(value: Any) -> Any:
    """Returns a selector as a list of texts. Any other value is left for pydantic to refuse."""
    if value == []:
        raise ValueError('is empty; name a node, a label or a GPU model, like ["gpu1"], or remove the key')

    terms = [value] if type(value) in (str, int) else value
    if not isinstance(terms, list):
        return terms
    return [str(term) if type(term) is int else term for term in terms]  # a model such as 4090


Selector = Annotated[
    list[Text], BeforeValidator(_as_terms, json_schema_input_type=list[Text | int] | Text | int)
]


class On(Section):
    """Where each role runs. The planner replaces a selector by the nodes or GPUs that it matches."""

    learners: Selector | None = None
    engines: Selector | None = None
    critics: Selector | None = None

    @property
    def given(self) -> dict[str, list[str]]:
        """The selectors that are set, by role."""
        return {role: selector for role, selector in self if selector}


class Placement(Section):
    """How many processes each role has, and where. The planner fills in the numbers that are left out."""

    mode: Annotated[Literal["shared", "split"], NeedsRole(SAMPLER)] = "shared"
    device: Annotated[Literal["cuda", "cpu"] | None, UsedByEval()] = None
    learners: PositiveInt | None = None
    critics: Annotated[NonNegativeInt, NeedsRole(CRITIC)] = 0
    engines: Annotated[PositiveInt | None, UsedByEval()] = None
    tensor_parallel: Annotated[PositiveInt, NeedsRole(SAMPLER), UsedByEval()] = 1
    link_gbps: Gbps | None = None  # of the slowest link between its nodes
    # The CPUs for each GPU, or for each process where there is no GPU.
    cpus: Annotated[PositiveInt | None, UsedByEval()] = None
    timeout: Annotated[PositiveFloat, UsedByEval()] = 600
    on: On = Field(default_factory=On)

    def bundles(self) -> list[dict[str, float]]:
        """Return Ray's bundles: for the engines, for learners that share none of those, for the critics."""
        assert self.learners and self.engines and self.cpus, "the planner has not filled these in"
        shared = self.engines * self.tensor_parallel if self.mode == "shared" else 0
        engine_widths = [self.tensor_parallel] * self.engines
        other_widths = [1] * (self.learners - shared + self.critics)
        widths = engine_widths + other_widths

        if self.device == "cpu":
            return [{"CPU": self.cpus} for _ in widths]
        return [{"CPU": self.cpus * width, "GPU": width} for width in widths]
