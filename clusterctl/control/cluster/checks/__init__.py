"""The checks of nodes and network links that `doctor` and `up` run from the laptop."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check on one node: its level, what was found, and how to fix a problem."""

    name: str
    node: str
    level: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.detail}; {self.fix}" if self.fix else self.detail
