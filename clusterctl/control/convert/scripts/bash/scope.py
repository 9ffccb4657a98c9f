"""Holds a simulated shell's variables, and the values that only running the script could give.

Such an unknown value is stored in a string as a placeholder, called a mark, which is one private-use Unicode
character. A mark survives quoting and word splitting, and cannot be mistaken for a `$` that the script
quoted.
"""

import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from clusterctl.control.convert.scripts.syntax import Malformed

MAX_LENGTH = 1 << 20
Variables = dict[str, Any]  # a list of strings, one for a plain variable; a dict for a sparse array or a map
_FIRST = 0xF0000  # the code point of the first mark
_MARK = re.compile("[\U000f0000-\U0010ffff]")


@dataclass(frozen=True)
class UnknownValue:
    """A value in a shell script that is known only when the script runs, such as $(hostname)."""

    text: str  # as the script wrote it
    name: str = ""  # the variable that `--set` can give in its place
    unset: bool = False  # a variable that the caller may set; conditions and defaults treat it as empty
    filled: bool = False  # it is known not to be empty
    causes: tuple["UnknownValue", ...] = ()  # what it was computed from

    @property
    def brief(self) -> str:
        """The script's text for this value, shortened to 100 characters for a message."""
        return textwrap.shorten(self.text, 100, placeholder=" ...")

    @property
    def advice(self) -> str:
        """The end of a message that says how to supply this value with --set, or "" if one cannot."""
        return f"; give it with --set {self.name}=VALUE" if self.name else ""


@dataclass(frozen=True)
class ExitStatus:
    """The exit status of a simulated shell command.

    If `doubt` is set, the code is only a guess, and `doubt` is the unknown value that it depends on.
    """

    code: int = 0
    doubt: UnknownValue | None = None

    def negated(self) -> "ExitStatus":
        return ExitStatus(int(not self.code), self.doubt)


@dataclass
class Scope:
    """The variables of a simulated shell, and the unknown values that they refer to."""

    variables: Variables
    exported: dict[str, None] = field(default_factory=dict)
    maps: set[str] = field(default_factory=set)  # associative arrays
    own: set[str] = field(default_factory=set)  # assigned somewhere in the script, so not by a caller
    given: dict[str, str] = field(default_factory=dict)  # the values from --set
    read: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    strict: bool = False  # after set -u
    # The unset variables at which bash would stop with an error.
    required: dict[UnknownValue, None] = field(default_factory=dict)
    target: str = ""  # the variable whose new value is being expanded
    _unknowns: list[UnknownValue] = field(default_factory=list)

    @contextmanager
    def assigning(self, name: str) -> Iterator[None]:
        """Attributes any unknown value that arises in the block to the shell variable `name`.

        A note about that value can then suggest `--set NAME=VALUE`.
        """
        outer = self.target
        self.target = name
        try:
            yield
        finally:
            self.target = outer

    def items(self, name: str) -> dict[str, str]:
        """Returns a shell variable's items by key, and records the read. A plain value has the key "0"."""
        self.read.add(name)
        value = self.variables.get(name, [])
        if name.isdigit() and not value and int(name):
            value = self.variables.get("@", [])[int(name) - 1 : int(name)]
        return _as_items(value)

    def get(self, name: str, default: str = "") -> str:
        return self.items(name).get("0", default)

    def set(self, name: str, value: str, key: str = "0") -> None:
        """Assigns a shell variable, or one item of an array.

        A value from --set is used instead if `value` is unknown, or if the variable has not been read yet.
        """
        if name in self.given and key == "0" and (name not in self.read or self.unknowns(value)):
            value = self.given[name]
        items = _as_items(self.variables.get(name, []))
        self.set_all(name, items | {key: value})

    def set_all(self, name: str, items: dict[str, str]) -> None:
        """Replaces all the items of a shell variable."""
        if sum(map(len, items.values())) + len(items) > MAX_LENGTH:
            raise Malformed("a value grows beyond 1 MiB")
        self.assigned.add(name)
        is_indexed_array = name not in self.maps and all(key.isdecimal() for key in items)
        if is_indexed_array:
            items = {key: items[key] for key in sorted(items, key=int)}
        self.variables[name] = items

    def unset(self, name: str, required: bool = False) -> str:
        """Returns the expansion of a shell variable that has no value.

        That is an unknown value if the script's caller may set the variable, and otherwise "". `required`
        means that bash would stop with an error here.
        """
        unknown = UnknownValue(f"${name}", name, unset=True)
        is_internal = name.isdigit() and "#" in self.variables  # the script chose these arguments itself
        if (required or self.strict) and not is_internal:
            self.required[unknown] = None
        elif is_internal or name in self.own or name in self.variables:
            return ""
        return self.mark(unknown)

    def unknown(self, text: str, *sources: str) -> str:
        """Returns a placeholder character for the script's `text`, whose value cannot be computed.

        Any unknown values in `sources` are recorded as its causes.
        """
        causes = tuple(self.unknowns("".join(sources)))
        return self.mark(UnknownValue(self.shown(text)[:MAX_LENGTH], self.target, causes=causes))

    def mark(self, unknown: UnknownValue) -> str:
        """Returns the placeholder character that stands for an unknown value inside a string."""
        if unknown not in self._unknowns:
            self._unknowns.append(unknown)
        return chr(_FIRST + self._unknowns.index(unknown))

    def _of(self, mark: str) -> UnknownValue:
        """Returns the unknown value that a placeholder character stands for."""
        at = ord(mark) - _FIRST
        return self._unknowns[at] if at < len(self._unknowns) else UnknownValue(mark)

    def unknowns(self, text: str) -> list[UnknownValue]:
        """Returns the unknown values in a string. One that was computed from others is replaced by those."""
        causes: list[UnknownValue] = []
        for mark in dict.fromkeys(_MARK.findall(text)):
            unknown = self._of(mark)
            causes += unknown.causes or [unknown]
        return list(dict.fromkeys(causes))

    def doubt(self, text: str) -> UnknownValue | None:
        """Returns the first unknown value that a string depends on, or None if it is fully known."""
        return next(iter(self.unknowns(text)), None)

    def without_unset(self, text: str) -> str:
        """Returns a string with the placeholders of unset variables removed, as if they were empty."""
        return _MARK.sub(lambda mark: "" if self._of(mark[0]).unset else mark[0], text)

    def shown(self, text: str) -> str:
        """Returns a string for display, with each unknown value written as it was in the script."""

        def written(mark: re.Match[str]) -> str:
            unknown = self._of(mark[0])
            needs_braces = unknown.unset and re.match(r"\w", text[mark.end() : mark.end() + 1])
            return f"${{{unknown.name}}}" if needs_braces else unknown.text

        return _MARK.sub(written, text)

    def environment(self) -> dict[str, str]:
        """Returns the shell's exported variables that have a value."""
        return {name: self.peek(name) for name in self.exported if self.variables.get(name)}

    def peek(self, name: str) -> str:
        """Returns a shell variable's value without recording that the script has read it."""
        value = self.variables.get(name) or [""]
        return str(value.get("0", "") if isinstance(value, dict) else value[0])

    def absolute(self, path: str) -> str:
        """Returns a path of the script as a normalized one, joined to the simulated current folder."""
        start = "" if path.startswith(("/", "~")) or _MARK.match(path) else f"{self.peek('PWD')}/"
        return os.path.normpath(start + path)

    def local(self, path: str) -> Path | None:
        """Returns the file or folder on the laptop that a path in the script names, or None if absent."""
        found = os.path.expanduser(self.absolute(path).replace("\0", ""))  # noqa: PTH111  (never raises)
        return Path(found) if path and os.path.exists(found) else None  # noqa: PTH110  (nor does this)

    def save(self) -> "Scope":
        """Returns a snapshot of the shell's variables, for `restore`."""
        return replace(self, variables={**self.variables}, exported={**self.exported}, maps={*self.maps})

    def restore(self, saved: "Scope") -> None:
        self.variables.clear()
        self.variables |= saved.variables
        self.exported = {**saved.exported}
        self.maps = {*saved.maps}
        self.strict = saved.strict


def _as_items(value: list[str] | dict[str, str]) -> dict[str, str]:
    """Returns a copy of a shell variable's stored value, as a dictionary of its items by key."""
    if isinstance(value, dict):
        return dict(value)
    return {str(index): item for index, item in enumerate(value)}
