"""A job in the making, and what there is to say about it."""

import re
from dataclasses import dataclass, field
from typing import Any

from clusterctl.engines.native import Options, Table

TABLES = ["model", "data", "reward", "algorithm", "rollout", "train", "placement", "checkpoint", "needs"]
TABLES += ["recovery", "driver", "env", "extra"]


@dataclass
class Imported:
    job: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # what could not be carried over

    def set(self, key: str, value: Any) -> None:
        """None sets nothing."""
        table, _, name = key.partition(".")
        if value is not None:
            (self.job.setdefault(table, {}) if name else self.job)[name or table] = value

    def name(self, text: object) -> None:
        self.job["name"] = re.sub(r"[^A-Za-z0-9_.-]+", "-", str(text))[:63].strip("_.-") or "job"

    def toml(self) -> str:
        import tomlkit

        remarks = self.notes + [f"Not carried over: {thing}" for thing in self.dropped]
        comments = "".join(f"# {''.join(c if c.isprintable() else ' ' for c in text)}\n" for text in remarks)
        keys = sorted(self.job, key=lambda key: TABLES.index(key) if key in TABLES else -1)
        return comments + "\n" * bool(comments) + tomlkit.dumps({key: self.job[key] for key in keys})


def move(options: Options, result: Imported, table: Table, defaults: Options, but: str = "") -> None:
    """The options that are keys under another name. A twin that differs, if only by its default, stays."""
    for key, (name, *twins) in table.items():
        if key == but:
            continue
        result.set(key, value := options.pop(name, None))
        for twin in twins:
            if value is not None and twin in defaults:
                options.setdefault(twin, defaults[twin])
            if options.get(twin, value) == value:
                options.pop(twin, None)
