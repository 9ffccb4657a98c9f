"""What a shell has seen so far. Where a condition is unknown, it tries both ways and keeps one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tree_sitter import Node

from clusterctl.control.convert.scripts.bash.builtins import Builtins
from clusterctl.control.convert.scripts.bash.expansion import Expander
from clusterctl.control.convert.scripts.bash.scope import ExitStatus, Scope, UnknownValue, Variables
from clusterctl.control.convert.scripts.syntax import Source


@dataclass
class ShellCommand:
    line: int
    words: list[str]
    env: dict[str, str]  # what the script has exported by then
    place: object = None  # the file
    folder: str = "."
    exported: Variables = field(default_factory=dict)  # `env`, with the marks of what is unknown
    unknown: list[tuple[int, UnknownValue]] = field(default_factory=list)  # by the word that holds it
    required: list[UnknownValue] = field(
        default_factory=list
    )  # unset variables at which bash would have stopped
    marked: list[str] = field(default_factory=list)  # the words, with the marks of what is unknown
    notes: int = 0  # how many of the shell's notes came before it


@dataclass(frozen=True)
class ShellNote:
    """A remark for the user on how the script was read."""

    text: str
    guessed: str = ""  # for a condition that was guessed: the `brief` of the unknown value in it


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, number: int, where: str = "") -> None:
        self.kind = kind
        self.number = number
        self.where = where


@dataclass
class _Outcome:
    scope: Scope
    commands: list[ShellCommand]
    notes: list[ShellNote]
    output: list[str | None]
    status: ExitStatus
    jump: Jump | None


class State:
    def __init__(self) -> None:
        self.expander = Expander({})
        self.scope, self.variables = self.expander.scope, self.expander.variables
        self.builtins = Builtins(self.expander)
        self.commands: list[ShellCommand] = []
        self.notes: list[ShellNote] = []
        self.is_launch: Callable[[list[str]], bool] = lambda words: False
        self.functions: dict[str, tuple[Source, Node]] = {}
        self.output: list[str | None] = []  # None for what an unknown command prints
        self.status = ExitStatus()
        self.source = Source("", "", 1)
        self.offset = 0
        self.top: object = None  # the file that was asked for
        self.condition = ""  # the last one, as written

    @property
    def line(self) -> int:
        return self.source.line(self.offset)

    @property
    def where(self) -> str:
        return f"line {self.line}" + f" of {self.source.place}" * (self.source.place != self.top)

    def note(self, text: str) -> None:
        """Adds a note for the user."""
        self.notes.append(ShellNote(text))

    @contextmanager
    def subshell(self) -> Iterator[None]:
        saved = self.scope.save()
        functions = {**self.functions}
        export_all = self.builtins.export_all
        try:
            yield
        except Jump as jump:
            self.status = ExitStatus(jump.number if jump.kind in ("exit", "return") else 0)
        finally:
            self.scope.restore(saved)
            self.functions = functions
            self.builtins.export_all = export_all

    @contextmanager
    def captured(self) -> Iterator[list[str | None]]:
        outer = self.output
        self.output = []
        try:
            yield self.output
        finally:
            self.output = outer

    def guess(self, holds: ExitStatus, yes: Callable[[], object], no: Callable[[], object]) -> None:
        """Takes the way that launches, else the one that does not exit, else the likelier.

        A note says so if the other way would have launched, or have gone on with other values.
        """
        assert holds.doubt
        where = self.where
        ways = [self._try(yes), self._try(no)]
        taken, other = sorted(ways[::-1] if holds.code else ways, key=self._merit, reverse=True)
        self.scope.restore(taken.scope)
        launches, _ = self._merit(taken)
        other_launches, other_goes_on = self._merit(other)
        printed = self.scope.target and taken.output != other.output
        differs = (
            printed or _values(taken.scope) != _values(other.scope) or bool(taken.jump) != bool(other.jump)
        )
        guessed = holds.doubt.brief
        matters = other_launches or (other_goes_on and differs and not launches)
        if matters and not any(note.guessed == guessed for note in self.notes):
            advice = (
                holds.doubt.advice
                or UnknownValue("", self.scope.target or _first_change(taken, other)).advice
            )
            verdict = "hold" if taken is ways[0] else "fail"
            cause = f"{guessed} is known only when the script runs"
            text = f"{where}: {cause}, so the condition is taken to {verdict}{advice}"
            self.notes.append(ShellNote(text, guessed))
        self.notes += [note for note in taken.notes if not matters or note.guessed != guessed]
        for command in taken.commands:
            command.notes = len(self.notes)
        self.commands += taken.commands
        self.output += taken.output
        same = bool(taken.status.code) == bool(other.status.code)
        self.status = ExitStatus(
            taken.status.code, taken.status.doubt or (other.status if same else holds).doubt
        )
        if taken.jump:
            raise taken.jump

    def _merit(self, way: _Outcome) -> tuple[bool, bool]:
        """Whether it launches, and whether it goes on."""
        ends = way.jump and (way.jump.kind == "exit" or (way.jump.kind == "return" and way.jump.number))
        return any(self.is_launch(command.words) for command in way.commands), not ends

    def _try(self, way: Callable[[], object]) -> _Outcome:
        """Runs `way`, and then undoes it."""
        saved = self.scope.save()
        commands = len(self.commands)
        notes = len(self.notes)
        jump = None
        with self.captured() as output:
            try:
                way()
            except Jump as caught:
                jump = caught
        outcome = _Outcome(
            self.scope.save(), self.commands[commands:], self.notes[notes:], output, self.status, jump
        )
        del self.commands[commands:], self.notes[notes:]
        self.scope.restore(saved)
        return outcome


def _values(scope: Scope) -> Variables:
    return {name: value for name, value in scope.variables.items() if name.isidentifier() or name == "@"}


def _first_change(one: _Outcome, other: _Outcome) -> str:
    ours = _values(one.scope)
    theirs = _values(other.scope)
    return next((name for name in ours | theirs if name != "@" and ours.get(name) != theirs.get(name)), "")


def joined(output: list[str | None]) -> str | None:
    return None if None in output else "".join(filter(None, output))
