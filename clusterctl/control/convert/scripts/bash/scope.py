"""A shell's variables, and the values that only running the script could give.

Such a value is one private-use character inside a string. It passes through quoting and word splitting
whole, and cannot be mistaken for a `$` that the script quoted.
"""

import os
import re
import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from clusterctl.control.convert.scripts.syntax import Malformed

MAX_LENGTH = 1 << 20
Variables = dict[str, Any]  # a list of strings, one for a plain variable; a dict for a sparse array or a map
_FIRST = 0xF0000
_MARK = re.compile("[\U000f0000-\U0010ffff]")


@dataclass(frozen=True)
class UnknownValue:
    text: str  # as the script wrote it
    name: str = ""  # the variable that `--set` can give in its place
    unset: bool = False  # a variable of the caller's, which conditions and defaults take to be empty
    filled: bool = False  # it is known not to be empty
    causes: tuple["UnknownValue", ...] = ()  # what it was computed from

    @property
    def brief(self) -> str:
        return textwrap.shorten(self.text, 100, placeholder=" ...")

    @property
    def advice(self) -> str:
        return f"; give it with --set {self.name}=VALUE" if self.name else ""


@dataclass(frozen=True)
class ExitStatus:
    """A command's exit status. With a `doubt`, it is a guess."""

    code: int = 0
    doubt: UnknownValue | None = None

    def negated(self) -> "ExitStatus":
        return ExitStatus(int(not self.code), self.doubt)


@dataclass
class Scope:
    variables: Variables
    exported: dict[str, None] = field(default_factory=dict)
    maps: set[str] = field(default_factory=set)  # associative arrays
    own: set[str] = field(default_factory=set)  # what the script assigns somewhere, so expects of no caller
    given: dict[str, str] = field(default_factory=dict)  # by --set
    read: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    strict: bool = False  # after set -u
    required: dict[UnknownValue, None] = field(
        default_factory=dict
    )  # unset variables at which bash would stop
    target: str = ""  # the variable whose value is being expanded
    _unknowns: list[UnknownValue] = field(default_factory=list)

    def items(self, name: str) -> dict[str, str]:
        self.read.add(name)
        value = self.variables.get(name, [])
        if name.isdigit() and not value and int(name):
            value = self.variables.get("@", [])[int(name) - 1 : int(name)]
        return dict(value) if isinstance(value, dict) else {str(at): item for at, item in enumerate(value)}

    def get(self, name: str, default: str = "") -> str:
        return self.items(name).get("0", default)

    def set(self, name: str, value: str, key: str = "0") -> None:
        """--set wins over a value that is unknown, and over one that would hide it before it is read."""
        if name in self.given and key == "0" and (name not in self.read or self.unknowns(value)):
            value = self.given[name]
        before = self.variables.get(name, [])
        items = dict(before) if isinstance(before, dict) else {str(at): old for at, old in enumerate(before)}
        self.set_all(name, items | {key: value})

    def set_all(self, name: str, items: dict[str, str]) -> None:
        if sum(map(len, items.values())) + len(items) > MAX_LENGTH:
            raise Malformed("a value grows beyond 1 MiB")
        self.assigned.add(name)
        ordered = name in self.maps or not all(key.isdecimal() for key in items)
        self.variables[name] = items if ordered else dict(sorted(items.items(), key=lambda p: int(p[0])))

    def unset(self, name: str, required: bool = False) -> str:
        """What a variable that has no value expands to."""
        unknown = UnknownValue(f"${name}", name, unset=True)
        inner = name.isdigit() and "#" in self.variables  # the script chose these arguments itself
        if (required or self.strict) and not inner:
            self.required[unknown] = None
        elif inner or name in self.own or name in self.variables:
            return ""
        return self.mark(unknown)

    def unknown(self, text: str, *sources: str) -> str:
        """Returns the mark for `text`, which was computed from the unknown parts of `sources`."""
        causes = tuple(self.unknowns("".join(sources)))
        return self.mark(UnknownValue(self.shown(text)[:MAX_LENGTH], self.target, causes=causes))

    def mark(self, unknown: UnknownValue) -> str:
        if unknown not in self._unknowns:
            self._unknowns.append(unknown)
        return chr(_FIRST + self._unknowns.index(unknown))

    def _of(self, mark: str) -> UnknownValue:
        at = ord(mark) - _FIRST
        return self._unknowns[at] if at < len(self._unknowns) else UnknownValue(mark)

    def unknowns(self, text: str) -> list[UnknownValue]:
        """The first causes of whatever is unknown in `text`."""
        found = map(self._of, dict.fromkeys(_MARK.findall(text)))
        return list(dict.fromkeys(cause for unknown in found for cause in unknown.causes or [unknown]))

    def doubt(self, text: str) -> UnknownValue | None:
        return next(iter(self.unknowns(text)), None)

    def without_unset(self, text: str) -> str:
        return _MARK.sub(lambda mark: "" if self._of(mark[0]).unset else mark[0], text)

    def shown(self, text: str) -> str:
        """Puts back what the script wrote for each unknown part."""

        def written(mark: re.Match[str]) -> str:
            unknown = self._of(mark[0])
            runs_on = unknown.unset and re.match(r"\w", text[mark.end() : mark.end() + 1])
            return f"${{{unknown.name}}}" if runs_on else unknown.text

        return _MARK.sub(written, text)

    def environment(self) -> dict[str, str]:
        return {name: self.peek(name) for name in self.exported if self.variables.get(name)}

    def peek(self, name: str) -> str:
        """A variable's value, for a reader other than the script."""
        value = self.variables.get(name) or [""]
        return str(value.get("0", "") if isinstance(value, dict) else value[0])

    def absolute(self, path: str) -> str:
        start = "" if path.startswith(("/", "~")) or _MARK.match(path) else f"{self.peek('PWD')}/"
        return os.path.normpath(start + path)

    def local(self, path: str) -> Path | None:
        """The file or folder on this machine that the script means by `path`."""
        found = os.path.expanduser(self.absolute(path).replace("\0", ""))  # noqa: PTH111  (never raises)
        return Path(found) if path and os.path.exists(found) else None  # noqa: PTH110  (nor does this)

    def save(self) -> "Scope":
        copies = {name: getattr(self, name).copy() for name in ("variables", "exported", "maps")}
        return replace(self, **copies)

    def restore(self, saved: "Scope") -> None:
        self.variables.clear()
        self.variables |= saved.variables
        self.exported = {**saved.exported}
        self.maps = {*saved.maps}
        self.strict = saved.strict
