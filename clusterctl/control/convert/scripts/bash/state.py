"""Holds the state of a simulated shell: its variables, its output, and the commands it would have run.

Where a condition's result is unknown, both branches are simulated and one of them is kept.
"""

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
    """A command that a shell script would run, with its expanded arguments and its environment.

    A mark is the placeholder character for a value that is known only when the script runs.
    """

    line: int
    words: list[str]
    env: dict[str, str]  # what the script has exported by then
    place: object = None  # the file
    folder: str = "."
    exported: Variables = field(default_factory=dict)  # `env`, with marks for its unknown values
    # Each unknown value in the arguments, with the index of the word that holds it.
    unknown: list[tuple[int, UnknownValue]] = field(default_factory=list)
    # The unset variables at which bash would have stopped with an error before this command.
    required: list[UnknownValue] = field(default_factory=list)
    marked: list[str] = field(default_factory=list)  # `words`, with marks for their unknown values
    notes: int = 0  # how many of the shell's notes came before this command


@dataclass(frozen=True)
class ShellNote:
    """A remark for the user on how the script was read."""

    text: str
    guessed: str = ""  # for a condition that was guessed: the `brief` of the unknown value in it


class Jump(Exception):
    """Raised to simulate the shell's `exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, number: int, where: str = "") -> None:
        self.kind = kind
        self.number = number
        self.where = where


@dataclass
class _Outcome:
    """The effects of simulating one branch of a shell condition whose result is unknown."""

    scope: Scope
    commands: list[ShellCommand]
    notes: list[ShellNote]
    output: list[str | None]
    status: ExitStatus
    jump: Jump | None


class State:
    """The state of a simulated shell, and its position in the script that it is reading."""

    def __init__(self) -> None:
        self.expander = Expander({})
        self.scope = self.expander.scope
        self.variables = self.expander.variables
        self.builtins = Builtins(self.expander)
        self.commands: list[ShellCommand] = []
        self.notes: list[ShellNote] = []
        self.is_launch: Callable[[list[str]], bool] = lambda words: False
        self.functions: dict[str, tuple[Source, Node]] = {}
        self.output: list[str | None] = []  # None for what an unknown command prints
        self.status = ExitStatus()
        self.source = Source("", "", 1)
        self.offset = 0
        self.top: object = None  # the script that the user named
        self.condition = ""  # the last condition that was tested, as the script wrote it

    @property
    def line(self) -> int:
        return self.source.line(self.offset)

    @property
    def where(self) -> str:
        """The current position for a message: "line 3", or "line 3 of FILE" inside a called script."""
        if self.source.place == self.top:
            return f"line {self.line}"
        return f"line {self.line} of {self.source.place}"

    def note(self, text: str) -> None:
        """Adds a note for the user."""
        self.notes.append(ShellNote(text))

    @contextmanager
    def subshell(self) -> Iterator[None]:
        """Simulates a subshell: changes to variables and functions are undone, and `exit` ends only it."""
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
        """Collects what the simulated commands in the block print, in the list that it yields."""
        outer = self.output
        self.output = []
        try:
            yield self.output
        finally:
            self.output = outer

    def record(self, words: list[str]) -> None:
        """Adds a command to those that the script would run, with the current folder and environment."""
        exported = {name: [value] for name, value in self.scope.environment().items()}
        env = {name: self.scope.shown(value[0]) for name, value in exported.items()}
        folder = self.scope.shown(self.scope.peek("PWD"))

        command = ShellCommand(self.line, [], env, self.source.place, folder, exported)
        command.required = [*self.scope.required]
        self.extend(command, words)
        self.commands.append(command)

    def extend(self, command: ShellCommand, words: list[str]) -> None:
        """Appends expanded arguments to a recorded command, and notes the unknown values in them."""
        for word in words:
            command.unknown += [(len(command.words), unknown) for unknown in self.scope.unknowns(word)]
            command.words.append(self.scope.shown(word))
        command.marked += words
        command.notes = len(self.notes)

    def guess(self, holds: ExitStatus, yes: Callable[[], object], no: Callable[[], object]) -> None:
        """Simulates both branches of a condition whose result is unknown, and keeps the effects of one.

        It prefers the branch that launches a trainer, then the one that does not exit, and then the one
        that `holds` guesses. If the choice may matter, a note tells the user.
        """
        assert holds.doubt
        where = self.where
        if_true = self._try(yes)
        if_false = self._try(no)
        likelier_first = [if_false, if_true] if holds.code else [if_true, if_false]
        taken, other = sorted(likelier_first, key=self._merit, reverse=True)
        self.scope.restore(taken.scope)

        guessed = holds.doubt.brief
        matters = self._choice_matters(taken, other)
        if matters and not any(note.guessed == guessed for note in self.notes):
            variable = holds.doubt.name or self.scope.target or _first_change(taken, other)
            advice = UnknownValue("", variable).advice
            verdict = "hold" if taken is if_true else "fail"
            cause = f"{guessed} is known only when the script runs"
            text = f"{where}: {cause}, so the condition is taken to {verdict}{advice}"
            self.notes.append(ShellNote(text, guessed))
        self.notes += [note for note in taken.notes if not matters or note.guessed != guessed]

        for command in taken.commands:
            command.notes = len(self.notes)
        self.commands += taken.commands
        self.output += taken.output

        # If the branches differ in success, the exit status is as uncertain as the condition.
        branches_agree = bool(taken.status.code) == bool(other.status.code)
        doubt = other.status.doubt if branches_agree else holds.doubt
        self.status = ExitStatus(taken.status.code, taken.status.doubt or doubt)
        if taken.jump:
            raise taken.jump

    def _choice_matters(self, taken: _Outcome, other: _Outcome) -> bool:
        """True if the branch that was not taken would launch a trainer, or go on with different values."""
        taken_launches, _ = self._merit(taken)
        other_launches, other_goes_on = self._merit(other)
        if other_launches:
            return True
        if taken_launches or not other_goes_on:
            return False

        if self.scope.target and taken.output != other.output:  # the output is being assigned to a variable
            return True
        return _values(taken.scope) != _values(other.scope) or bool(taken.jump) != bool(other.jump)

    def _merit(self, branch: _Outcome) -> tuple[bool, bool]:
        """Returns whether a simulated branch launches a trainer, and whether the script goes on after it."""
        launches = any(self.is_launch(command.words) for command in branch.commands)
        jump = branch.jump
        ends = jump and (jump.kind == "exit" or (jump.kind == "return" and jump.number != 0))
        return launches, not ends

    def _try(self, branch: Callable[[], object]) -> _Outcome:
        """Simulates one branch of a condition, undoes its effects, and returns what they were."""
        saved = self.scope.save()
        commands = len(self.commands)
        notes = len(self.notes)
        jump = None
        with self.captured() as output:
            try:
                branch()
            except Jump as caught:
                jump = caught
        outcome = _Outcome(
            self.scope.save(), self.commands[commands:], self.notes[notes:], output, self.status, jump
        )
        del self.commands[commands:]
        del self.notes[notes:]
        self.scope.restore(saved)
        return outcome


def _values(scope: Scope) -> Variables:
    """Returns a shell's named variables and its arguments, without special parameters such as $?."""
    return {name: value for name, value in scope.variables.items() if name.isidentifier() or name == "@"}


def _first_change(one: _Outcome, other: _Outcome) -> str:
    """Returns the name of the first variable whose value differs between two branches, or ""."""
    ours = _values(one.scope)
    theirs = _values(other.scope)
    return next((name for name in ours | theirs if name != "@" and ours.get(name) != theirs.get(name)), "")


def joined(output: list[str | None]) -> str | None:
    """Joins the pieces of a command's output, or returns None if any piece is unknown."""
    return None if None in output else "".join(filter(None, output))
