"""Checks of nodes and links. Each finding names the node, the cause and the fix."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    node: str
    level: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.detail}; {self.fix}" if self.fix else self.detail
