"""A scorer that adds up the rewards of other scorers."""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.rewards.base import Completion, Grade, Scorer


class Term(NamedTuple):
    """One of the scorers in a sum."""

    scorer: Scorer
    part: str | None = None  # if set, this term's reward is also reported as a part of that name


class SumScorer:
    """Adds up the rewards of its terms, and merges their parts.

    As in TRL, a term with no verdict adds nothing, and the sum has no verdict only if no term has one.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        grades_by_term = [term.scorer.grade(completions) for term in self.terms]
        return [self._add(grades) for grades in zip(*grades_by_term, strict=True)]

    def close(self) -> None:
        for term in self.terms:
            term.scorer.close()

    def _add(self, grades: Sequence[Grade]) -> Grade:
        """Returns the sum of one completion's grades, which are in the order of the terms."""
        totals = []
        parts: dict[str, float] = {}
        for term, grade in zip(self.terms, grades, strict=True):
            if grade.total is not None:
                totals.append(grade.total)
                if term.part:
                    parts[term.part] = grade.total
            parts |= grade.parts

        total = sum(totals) if totals else None
        for grade in grades:
            if grade.error is not None:
                return Grade(total, parts, grade.error, term_fallback=grade.fallback)
        return Grade(total, parts)
