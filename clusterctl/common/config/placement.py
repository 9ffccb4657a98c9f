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

    learners: Selector | None = Field(
        default=None,
        description=(
            "The GPUs of the learners. The default is the largest set of identical GPUs that the other "
            "selectors leave, or the engines' GPUs if they leave none."
        ),
    )
    engines: Selector | None = Field(
        default=None,
        description=(
            "The GPUs of the sampling engines. The default is the remaining GPUs if the models differ or "
            'the mode is `"split"`, and otherwise the learners\' GPUs.'
        ),
    )
    critics: Selector | None = Field(
        default=None,
        description=(
            "The GPUs of the critics. With this key, `placement.critics` defaults to as many as they hold, "
            "lowered until it divides the batch."
        ),
    )

    @property
    def given(self) -> dict[str, list[str]]:
        """The selectors that are set, by role."""
        return {role: selector for role, selector in self if selector}


class Placement(Section):
    """How many processes each role has, and where. The planner fills in the numbers that are left out."""

    mode: Annotated[Literal["shared", "split"], NeedsRole(SAMPLER)] = Field(
        default="shared",
        description=(
            'With `"shared"`, the engines take turns with the learners on their GPUs. With `"split"`, they '
            'have their own. The planner may choose `"split"` on mixed GPUs or over a slow link.'
        ),
    )
    device: Annotated[Literal["cuda", "cpu"] | None, UsedByEval()] = Field(
        default=None, description='What the job runs on. The default is `"cuda"` if any node has a GPU.'
    )
    learners: PositiveInt | None = Field(
        default=None,
        description=(
            "The number of data-parallel ranks. The default is one for each GPU, or for each node on CPUs, "
            "and half of that in split mode. It is lowered until it divides `train.batch`."
        ),
    )
    critics: Annotated[NonNegativeInt, NeedsRole(CRITIC)] = Field(
        default=0,
        description=(
            "The number of ranks that hold only the critic, on GPUs of their own. With 0, the learners "
            "hold it."
        ),
    )
    engines: Annotated[PositiveInt | None, UsedByEval()] = Field(
        default=None,
        description=(
            "The number of sampling engines, each of which is a Ray actor. The default is as many as fit."
        ),
    )
    tensor_parallel: Annotated[PositiveInt, NeedsRole(SAMPLER), UsedByEval()] = Field(
        default=1,
        description=(
            "The GPUs of one engine, all on one node. It must divide the model's attention heads. The "
            "planner raises the default where an engine needs more memory."
        ),
    )
    link_gbps: Gbps | None = Field(
        default=None,
        description=(
            "The speed of the slowest link between nodes in Gbit/s, for the plan and its choices. The "
            "default is the nodes' own. See docs/guides/train-over-ethernet.md."
        ),
    )
    cpus: Annotated[PositiveInt | None, UsedByEval()] = Field(
        default=None,
        description=(
            "The CPUs of each process. The default is 1 for each GPU, or with `train.offload` the GPU's "
            "share of its node. On CPUs it is all those of the smallest node. Both are limited to 16. "
            "`OMP_NUM_THREADS` overrides the number of threads."
        ),
    )
    timeout: Annotated[PositiveFloat, UsedByEval()] = Field(
        default=600,
        description=(
            "The seconds to wait for resources, for a node to come back, or for a peer in a collective."
        ),
    )
    on: On = Field(
        default_factory=On,
        description=(
            "Chooses each role's GPUs by node, label or model. Without this table, a job takes any GPUs if "
            "all are identical, and otherwise chooses by model. See docs/guides/mix-gpus.md."
        ),
    )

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
