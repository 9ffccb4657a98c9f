"""Finds the shell script that a command starts, even behind a wrapper such as `srun` or `nohup`."""

import re
from dataclasses import dataclass

SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_WRAPPERS = ("srun", "sbatch", "nohup", "setsid", "timeout", "stdbuf", "nice", "numactl", "taskset", "env")


@dataclass
class Child:
    """A shell script that a command starts: its file name or its text, and its arguments."""

    before: list[str]  # the wrapper and its options
    text: str | None  # the script, if given after -c or on stdin; if None, `name` is its file
    name: str
    arguments: list[str]


def child_of(words: list[str], stdin: str | None) -> Child:
    """Returns the shell script that a command starts. If it starts none, the name is "" and the text None."""
    names = [word.rpartition("/")[2] for word in words]
    shell_index = next((index for index, name in enumerate(names) if name in ("bash", "sh")), None)
    if shell_index is not None and names[0] not in ("which", "type", "command"):
        return _child_of_shell(words, shell_index, stdin)

    candidates = names if names[0] in _WRAPPERS else names[:1]
    for index, name in enumerate(candidates):
        if name.endswith(SUFFIXES):
            return Child(words[:index], None, words[index], words[index + 1 :])
    return Child(words[:], stdin if names[0] == "sbatch" else None, "", [])


def _child_of_shell(words: list[str], shell_index: int, stdin: str | None) -> Child:
    """Returns the script of a command in which the word at `shell_index` is `bash` or `sh`."""
    end = shell_index + 1
    while end < len(words) and words[end].startswith(("-", "+")):
        end += 2 if re.fullmatch(r"[-+]\w*o", words[end]) else 1  # -o takes the option's name
    before = words[:shell_index]
    options = words[shell_index:end]
    operands = words[end:]

    if operands and any(re.fullmatch(r"-\w*c\w*", option) for option in options):
        return Child(before, operands[0], "".join(operands[1:2]), operands[2:])
    if not operands or "-s" in options:
        return Child(before, stdin, "", operands)
    return Child(before, None, operands[0], operands[1:])
