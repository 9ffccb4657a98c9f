"""Holds the result of importing a script: the job, notes for the user, and what could not be carried over."""

import re
from dataclasses import dataclass, field
from typing import Any

from clusterctl.control.engines.external import Options, Table

TABLES = ["model", "data", "reward", "algorithm", "rollout", "train", "placement", "checkpoint", "needs"]
TABLES += ["recovery", "driver", "env", "extra"]


@dataclass
class Imported:
    """A job that is being built from a script, with notes and a list of the settings that were lost."""

    job: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any) -> None:
        """Sets a job key such as "train.steps", unless the value is None."""
        if value is None:
            return
        table, _, name = key.partition(".")
        if name:
            self.job.setdefault(table, {})[name] = value
        else:
            self.job[table] = value

    def name(self, text: object) -> None:
        """Sets the job's name from `text`, replacing the characters that a name may not have."""
        self.job["name"] = re.sub(r"[^A-Za-z0-9_.-]+", "-", str(text))[:63].strip("_.-") or "job"

    def lose_reward(self, what: str) -> None:
        """Records that the script's reward cannot be converted, and leaves [reward] empty.

        An empty [reward] is invalid, so the job cannot silently train on a different reward.
        """
        self.job["reward"] = {}
        self.notes.append(f"{what} cannot be carried over, so the job is refused until you fill in [reward]")

    def toml(self) -> str:
        """Returns the text of the job file, with the notes and the lost settings as comments at the top."""
        import tomlkit

        header = ""
        for remark in self.notes + [f"Not carried over: {thing}" for thing in self.dropped]:
            printable = "".join(character if character.isprintable() else " " for character in remark)
            header += f"# {printable}\n"
        if header:
            header += "\n"

        keys = sorted(self.job, key=lambda key: TABLES.index(key) if key in TABLES else -1)
        return header + tomlkit.dumps({key: self.job[key] for key in keys})


def move(options: Options, result: Imported, table: Table, defaults: Options, but: str = "") -> None:
    """Moves a trainer's options into the job keys that `table` maps them to, except for the key `but`.

    One job key may set several options, such as the actor's and the critic's. The first gives the key's
    value. Any of the others stays in `options` if its value differs, counting its default in `defaults`.
    """
    for key, (name, *twins) in table.items():
        if key == but:
            continue
        value = options.pop(name, None)
        result.set(key, value)
        for twin in twins:
            if value is not None and twin in defaults:
                options.setdefault(twin, defaults[twin])
            if options.get(twin, value) == value:
                options.pop(twin, None)
