"""A job's [checkpoint]."""

from typing import Annotated, Literal, get_args

from pydantic import NonNegativeInt, PositiveInt, StringConstraints

from clusterctl.common.config.base import Section, either

Score = Literal["eval/reward", "eval/length", "reward/mean", "response/length", "kl", "entropy"]
SetScore = Annotated[str, StringConstraints(pattern=r"^eval/[^/]+/reward$")]  # of a named held-out set

USUAL_CHECKPOINT_STEPS = 20


class Checkpoint(Section):
    """When checkpoints are saved, and which of the trained models are kept."""

    every: Annotated[NonNegativeInt | Literal["auto"], either('a number of steps, 0 or "auto"')] = "auto"
    keep: NonNegativeInt = 0  # a job with data.eval puts in 1
    copies: PositiveInt = 2  # on so many nodes, the head included, where no storage is shared
    score: Annotated[
        Score | SetScore | None, either(f"one of {', '.join(get_args(Score))} and eval/NAME/reward")
    ] = None
    order: Literal["max", "min"] = "max"

    @property
    def steps(self) -> int:
        """The steps between regular checkpoints. With "auto" the built-in trainer also goes by the clock."""
        return USUAL_CHECKPOINT_STEPS if self.every == "auto" else self.every
