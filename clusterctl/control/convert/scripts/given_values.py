"""Applies `--set NAME=VALUE` to a launch script, and tells the user which values it still needs.

NAME may be a shell variable, a positional argument such as 1, or one of the trainer's options.
"""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from clusterctl.control.convert.scripts.bash.state import ShellCommand
from clusterctl.control.convert.scripts.script import Script
from clusterctl.control.convert.scripts.shell import Shell
from clusterctl.control.engines import dialects
from clusterctl.errors import BadInput

_VARIABLE = re.compile(r"([A-Za-z_]\w*|[1-9]\d?)=(.*)", re.DOTALL | re.ASCII)


def variables(settings: Sequence[str]) -> dict[str, str]:
    """Returns the --set values whose name could be a shell variable or a positional argument."""
    return {found[1]: found[2] for found in map(_VARIABLE.fullmatch, settings) if found}


def arguments(given: dict[str, str]) -> list[str]:
    """Returns a script's positional arguments $1, $2 and so on, from --set 1=VALUE and the like."""
    count = max((int(name) for name in given if name.isdigit()), default=0)
    return [given.get(str(number), "") for number in range(1, count + 1)]


def apply(script: Script, settings: Sequence[str], shell: Shell) -> set[str]:
    """Overrides the trainer's options in a script with the --set values, and returns those options' names.

    A setting that names only a shell variable is skipped. One name may be both a variable and an option.
    """
    used = shell.scope.read | shell.scope.assigned
    all_text = " ".join(shell.texts)
    overridden: set[str] = set()
    for setting in settings:
        name = "".join(variables([setting]))
        if name not in script.written:
            in_text = name.isupper() and re.search(rf"\b{name}\b", all_text)
            if name in used or name.isdigit() or in_text:
                continue
            if name.isupper():
                like = difflib.get_close_matches(name, re.findall(r"\w+", all_text), 1)
                advice = f"did you mean {like[0]}?" if like else "leave it out, or add it to the job's [env]"
                raise BadInput(f"--set {name}: {script.path} has no such variable; {advice}")
        overridden |= _override(script, setting, used)
    return overridden


def _override(script: Script, setting: str, variable_names: set[str]) -> set[str]:
    """Sets a trainer's option from one --set value, and returns its name in a set. Notes a likely typo."""
    options, stray = dialects.overrides([setting.removeprefix("--")])
    if stray:
        raise BadInput(f"--set {setting}: write it as OPTION=VALUE, with the script's name for it")

    known = [*script.written, *dialects.FLAT_PPO.values(), *dialects.FLAT_SFT.values(), *script.flat]
    for option in options.keys() - known:
        for similar in difflib.get_close_matches(option, [*known, *variable_names], 1, cutoff=0.92):
            script.notes.append(f"--set {option} adds an option to the script; did you mean {similar}?")

    changes = {script.spelling(option): value for option, value in options.items()}
    script.written |= changes
    return set(changes)


def wanted(command: ShellCommand, overridden: set[str]) -> dict[str, str]:
    """Returns a note for each value in the launch command that is unknown until the script runs.

    The notes are keyed by the script's text for the value. Values of options in `overridden` are left out.
    """
    options = [(unknown, _option(command.words[: at + 1])) for at, unknown in command.unknown]
    options += [(unknown, "") for unknown in command.required if unknown not in dict(options)]
    notes: dict[str, str] = {}
    for unknown, option in options:
        if option in overridden:
            continue
        why = "is not set" if unknown.unset else "is known only when the script runs"
        advice = unknown.advice
        if option and not advice:
            advice = f"; give it with --set {option}=VALUE"
        notes.setdefault(unknown.text, f"{unknown.brief} {why}{advice}")
    return notes


def already_noted(command: ShellCommand, guessed: set[str]) -> set[str]:
    """Returns the texts of the launch's unknown values that a note on a condition has explained already."""
    unknowns = [unknown for _, unknown in command.unknown] + command.required
    return {unknown.text for unknown in unknowns if not unknown.unset and unknown.brief in guessed}


def _option(words: list[str]) -> str:
    """Returns the name of the option whose value is the last of `words`, or "" if there is none."""
    found = re.match(r"(?:--)?([+\w.-]+)=", words[-1]) or re.fullmatch(r"--([\w.-]+)", "".join(words[-2:-1]))
    return found[1] if found else ""


@contextmanager
def explained(script: Script) -> Iterator[None]:
    """Extends a BadInput that mentions a script's unknown value, with advice on giving it by --set."""
    try:
        yield
    except BadInput as error:
        quoted = [note for text, note in script.unknown.items() if text in str(error)]
        if quoted or ("$" in str(error) and script.unknown):
            raise BadInput("\n".join([str(error), *(quoted or script.unknown.values())])) from None
        raise
