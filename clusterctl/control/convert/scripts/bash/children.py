"""Finds the script that a command gives to a new shell, behind `srun` and its like."""

import re
from dataclasses import dataclass

SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_WRAPPERS = ("srun", "sbatch", "nohup", "setsid", "timeout", "stdbuf", "nice", "numactl", "taskset", "env")


@dataclass
class Child:
    before: list[str]  # the wrapper and its options
    text: str | None  # after -c, or on stdin; else `name` is a file
    name: str
    arguments: list[str]


def child_of(words: list[str], stdin: str | None) -> Child:
    """Its name is empty, and it has no text, if the command starts no shell."""
    names = [word.rpartition("/")[2] for word in words]
    start = next((at for at, name in enumerate(names) if name in ("bash", "sh")), None)
    text = None
    if start is None or names[0] in ("which", "type", "command"):
        candidates = names if names[0] in _WRAPPERS else names[:1]
        start = at = next((at for at, name in enumerate(candidates) if name.endswith(SUFFIXES)), len(words))
        text = stdin if names[0] == "sbatch" and at == len(words) else None
    else:
        at = start + 1
        while at < len(words) and words[at].startswith(("-", "+")):
            at += 2 if re.fullmatch(r"[-+]\w*o", words[at]) else 1
        if any(re.fullmatch(r"-\w*c\w*", word) for word in words[start:at]) and words[at:]:
            text = words[at]
            at = at + 1
        elif at >= len(words) or "-s" in words[start:at]:
            return Child(words[:start], stdin, "", words[at:])
    return Child(words[:start], text, "".join(words[at : at + 1]), words[at + 1 :])
