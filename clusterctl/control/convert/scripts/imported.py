"""The result of an import: the job, notes for the user, and what could not be carried over."""

import re
from dataclasses import dataclass, field
from typing import Any

from clusterctl.control.engines.external import Options, Table

TABLES = ["model", "data", "reward", "algorithm", "rollout", "train", "placement", "checkpoint", "needs"]
TABLES += ["recovery", "driver", "env", "extra"]


@dataclass
class Imported:
    job: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any) -> None:
        """Sets a dotted key, unless the value is None."""
        table, _, name = key.partition(".")
        if value is not None:
            (self.job.setdefault(table, {}) if name else self.job)[name or table] = value

    def name(self, text: object) -> None:
        self.job["name"] = re.sub(r"[^A-Za-z0-9_.-]+", "-", str(text))[:63].strip("_.-") or "job"

    def lose_reward(self, what: str) -> None:
        """An empty [reward] is not valid, so the job cannot run on another reward in this one's place."""
        self.job["reward"] = {}
        self.notes.append(f"{what} cannot be carried over, so the job is refused until you fill in [reward]")

    def toml(self) -> str:
        import tomlkit

        remarks = self.notes + [f"Not carried over: {thing}" for thing in self.dropped]
        comments = "".join(f"# {''.join(c if c.isprintable() else ' ' for c in text)}\n" for text in remarks)
        keys = sorted(self.job, key=lambda key: TABLES.index(key) if key in TABLES else -1)
        return comments + "\n" * bool(comments) + tomlkit.dumps({key: self.job[key] for key in keys})


def move(options: Options, result: Imported, table: Table, defaults: Options, but: str = "") -> None:
    """Moves the options in `table` to their keys. A key's further option stays if its value differs."""
    for key, (name, *twins) in table.items():
        if key == but:
            continue
        result.set(key, value := options.pop(name, None))
        for twin in twins:
            if value is not None and twin in defaults:
                options.setdefault(twin, defaults[twin])
            if options.get(twin, value) == value:
                options.pop(twin, None)
