"""A job's [checkpoint]."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints

from clusterctl.common.config.base import Section, either

Score = Literal["eval/reward", "eval/length", "reward/mean", "response/length", "kl", "entropy"]
SetScore = Annotated[str, StringConstraints(pattern=r"^eval/[^/]+/reward$")]  # of a named held-out set

USUAL_CHECKPOINT_STEPS = 20
CHECKPOINT_DESCRIPTION = "When checkpoints are saved, and which of the trained models are kept."


class Checkpoint(Section):
    """When checkpoints are saved, and which of the trained models are kept."""

    every: Annotated[NonNegativeInt | Literal["auto"], either('a number of steps, 0 or "auto"')] = Field(
        default="auto",
        description=(
            "The steps between checkpoints. The last step has one too, and 0 saves only on `stop`. "
            '`"auto"` is 20 steps, which the built-in trainer adjusts by the clock. See '
            "docs/reference/trainer.md#when-a-run-saves."
        ),
    )
    keep: NonNegativeInt = Field(
        default=0,
        description=(
            "How many of the best policies to keep, besides the latest checkpoint. With `data.eval`, the "
            "built-in trainer's default is 1."
        ),
    )
    copies: PositiveInt = Field(
        default=2,
        description=(
            "How many nodes hold the latest checkpoint, the head included, where no storage is shared. See "
            "docs/guides/run-unattended.md."
        ),
    )
    score: Annotated[
        Score | SetScore | None, either(f"one of {', '.join(get_args(Score))} and eval/NAME/reward")
    ] = Field(
        default=None,
        description=(
            "The metric that ranks policies for `keep`. The default is `eval/reward`, or `reward/mean` "
            "with no `data.eval`. `eval/NAME/reward` ranks by a named set. An `eval/` score causes an "
            "evaluation at each step that is ranked."
        ),
    )
    order: Literal["max", "min"] = Field(
        default="max", description="Whether the highest or the lowest score is the best."
    )

    @property
    def steps(self) -> int:
        """The steps between regular checkpoints. With "auto" the built-in trainer also goes by the clock."""
        return USUAL_CHECKPOINT_STEPS if self.every == "auto" else self.every
