"""Collects the commands that a shell script would run, and those of the scripts that it calls."""

import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from clusterctl.common.config.load import read_text
from clusterctl.control.convert.scripts import syntax
from clusterctl.control.convert.scripts.bash import children, conditions, slurm, utilities
from clusterctl.control.convert.scripts.bash.builtins import ASSIGNMENT, DECLARERS
from clusterctl.control.convert.scripts.bash.flow import Flow, Stage
from clusterctl.control.convert.scripts.bash.scope import MAX_LENGTH, ExitStatus, UnknownValue, Variables
from clusterctl.control.convert.scripts.bash.state import Jump, ShellCommand, joined
from clusterctl.control.convert.scripts.syntax import Malformed, Source
from clusterctl.errors import BadInput

MAX_CALLS = 30  # of functions and scripts, one inside the other
_STRAY = re.compile(r"--\w|\+*\w+(\.\w+)+=")  # an option where a command should be
_PLACEHOLDER = re.compile(r"([\w.+-]+=)?<\w[\w ./-]*>")
_SUCCEED = ("mkdir", "rm", "cp", "mv", "ln", "touch", "chmod", "sleep", "pip", "conda", "module", "ulimit")
_NPU_PROBE = re.compile(r"torch_npu|npu-smi")  # guessed to fail, since most clusters have GPUs
_ENVIRONMENT = re.compile(r"^~/\.\w+$|^/etc/|(^|/)(activate|conda\.sh|set_env\.sh)$")  # the machine's set-up


class Shell(Flow):
    def __init__(self, arguments: list[str], given: Mapping[str, str] | None = None) -> None:
        """`given` holds variables from the caller."""
        super().__init__()
        self.scope.given = {name: value for name, value in (given or {}).items() if not name.isdigit()}
        self.variables |= {"HOME": ["~"], "PWD": [str(Path.cwd())], "@": arguments}
        self.variables |= {name: [value] for name, value in self.scope.given.items()}
        self.texts: list[str] = []  # all that was read
        self.missing: list[str] = []  # scripts that are called, and are not here
        self.exit: Jump | None = None
        self._calls = 0
        self._inherited = {"HOME", "PWD", *self.scope.given}  # by a child, beside what is exported
        self.expander.output_of = self._output_of

    def read(self, text: str, place: object, first_line: int = 1) -> None:
        self.top = self.top or place
        self.expander.deadline = time.thread_time() + syntax.MAX_SECONDS
        self.variables |= {"0": [str(place)], "BASH_SOURCE": [str(place)]}
        options = slurm.directives(text)
        if options or str(place).endswith((".sbatch", ".slurm")):
            self._slurm(options, batch=True)
        try:
            self._text(text, place, first_line)
        except Jump as jump:
            self.exit = jump
        except RecursionError:
            raise BadInput(f"{place}: it is too long or too deeply nested to be read; simplify it") from None

    def submitted(self, command: ShellCommand, size: int, env: dict[str, str], folder: str) -> None:
        """Starts anew, with the script that the last `size` words of `ray job submit` start, if they do."""
        self.commands, self.notes, self.source = [], [], Source("", command.place, command.line)
        self.variables["PWD"] = [os.path.normpath(Path.cwd() / folder)]
        self.scope.exported = dict.fromkeys(env)
        self.offset = 0
        self.variables |= command.exported | {
            name: [value] for name, value in env.items() if command.env.get(name) != value
        }
        self._follow(command.marked[-size:])

    @contextmanager
    def _inside(self, source: Source) -> Iterator[None]:
        outer = (self.source, self.offset)
        self._calls = self._calls + 1
        try:
            if self._calls > MAX_CALLS:
                raise Malformed(f"functions or scripts call each other more than {MAX_CALLS} deep")
            self.source = source
            self.offset = 0
            yield
        except Malformed as error:
            raise BadInput(
                f"{self.source.place}: line {self.line}: {error}; check it with `bash -n`"
            ) from None
        finally:
            (self.source, self.offset), self._calls = outer, self._calls - 1

    def _text(self, text: str, place: object, first_line: int) -> None:
        with self._inside(Source(text, place, first_line)):
            root = syntax.parse(text)
            for offset, reason in syntax.errors(root, text):
                self.offset = offset
                raise Malformed(reason)
            self.texts.append(text)
            self.scope.own.update(self.source.own_variables(root))
            self.status = ExitStatus()
            self.run([root])

    def _output_of(self, text: str) -> str | None:
        if any(syntax.errors(syntax.parse(text), text)) or text.lstrip().startswith("<"):
            return None
        count = len(self.commands)
        notes = len(self.notes)
        with self.captured() as output, self.subshell():
            self._text(text, self.source.place, self.line)
        self.commands[count:] = [found for found in self.commands[count:] if self.is_launch(found.words)]
        if None in output and count == len(self.commands):
            del self.notes[notes:]  # it is unknown as a whole
        return joined(output)

    def simple(self, stage: Stage) -> None:
        words = self.source.words([stage.node])
        for redirect in stage.redirects:  # the grammar takes the words after a redirect for its own
            words += self.source.words(redirect.children_by_field_name("destination"))[1:]
        words = list(itertools.dropwhile(lambda word: word in ("time", "{", "}"), words))
        first = words[0] if words else ""
        last = self.status
        self.variables["?"] = [self.scope.unknown("$?") if last.doubt else str(last.code)]
        if first in ("then", "else", "elif", "fi", "do", "done", "esac"):
            raise Malformed(syntax.UNREADABLE)
        if first.startswith(("[", "((", "test")):
            self.condition = " ".join(words)
        found = next(filter(None, map(_PLACEHOLDER.match, words)), None)
        if found:
            self.note(f"{self.where}: {found[0]} is a placeholder, which bash refuses; fill it in")
        self.status = ExitStatus()
        if first.startswith("[["):
            self.status = conditions.double(" ".join(words)[2:-2], self.expander)
        elif first.startswith("(("):
            self.status = self.builtins.calculate(first[2:-2])
        elif first in DECLARERS:
            unknown = self.builtins.declare(first, words[1:])
            if unknown:
                self._note_unread(f"{first} {self.scope.shown(unknown[0])}")
            self.status = ExitStatus()
        else:
            self._with_assignments(words, last)

    def _with_assignments(self, words: list[str], last: ExitStatus) -> None:
        prefix = list(itertools.takewhile(ASSIGNMENT.fullmatch, words))
        fields = [field for word in words[len(prefix) :] for field in self.expander.arguments(word)]
        if sum(map(len, fields)) + len(fields) > MAX_LENGTH:
            raise Malformed("a command grows beyond 1 MiB")
        if words[-1:] == ["\\ "]:
            fields.pop()
            self.note(f"{self.where}: a space follows the last \\; remove it")
        before = self.scope.save()
        names = [self.builtins.assign(word) for word in prefix]
        if not fields:
            return
        self.scope.exported |= dict.fromkeys(names)
        try:
            self._dispatch(fields, last)
        finally:
            self.builtins.unhide({name: before.variables.get(name) for name in names})
            for name in set(names) - before.exported.keys():
                self.scope.exported.pop(name, None)

    def _dispatch(self, words: list[str], last: ExitStatus) -> None:
        name = words[0]
        arguments = words[1:]
        if name in self.functions:
            source, body = self.functions[name]
            with self._inside(source), self._call({"@": arguments, "#": [], "FUNCNAME": [name]}):
                self.run([body])
        elif name in self.builtins.table:
            self.status = self.builtins.table[name](arguments)
            if name == "cd" and not self.scope.local("."):
                self._record(words)
        elif name in ("exit", "return", "break", "continue"):
            default = last.code if name in ("exit", "return") else 1
            number = int(arguments[0]) % 256 if re.fullmatch(r"-?\d{1,9}", "".join(arguments)) else default
            self.status = last if not arguments else ExitStatus(number)
            raise Jump(name, number, self.where)
        elif name in ("exec", "command", "builtin") and arguments and not arguments[0].startswith("-"):
            self._program(arguments) if arguments[0] in self.functions else self._dispatch(arguments, last)
            if name == "exec":
                raise Jump("exit", 0, self.where)
        elif name == "eval":
            if self.scope.unknowns("".join(arguments)[:1]) and not re.search(
                "conda|mamba", self.scope.shown(arguments[0])
            ):
                self._note_unread(self.scope.shown(" ".join(words))[:80])
            self._text(" ".join(arguments), self.source.place, self.line)
        elif name in ("source", ".") and arguments:
            self._source(words)
        elif words[:2] == ["printf", "-v"] and arguments[2:]:
            text = utilities.output([name, *arguments[2:]], None, self.scope)
            self.scope.set(arguments[1], self.scope.unknown(f"${arguments[1]}") if text is None else text)
        elif _STRAY.match(name) and self.commands:
            self.note(
                f"{self.where}: a shell would end the command above, at a comment or a missing "
                "\\; it is read as if it went on"
            )
            self._extend(self.commands[-1], words)
        else:
            self._program(words)

    @contextmanager
    def _call(self, variables: Variables) -> Iterator[None]:
        """The frame of a function or a sourced file."""
        self.builtins.frames.append({name: self.variables.get(name) for name in variables})
        self.variables |= variables
        try:
            yield
        except Jump as jump:
            if jump.kind != "return":
                raise
        finally:
            self.builtins.unhide(self.builtins.frames.pop())

    def _source(self, words: list[str]) -> None:
        name = words[1]
        if _ENVIRONMENT.search(name):
            return self._record(words)
        path = self._file(name)
        if not path:
            return self._note_unread(self.scope.shown(name))
        variables = {"BASH_SOURCE": [self._spelt(name, path), *self.scope.items("BASH_SOURCE").values()]}
        with self._call(variables | ({"@": words[2:]} if words[2:] else {})):
            hidden, self.builtins.frames = self.builtins.frames, self.builtins.frames[:-1]  # it has no locals
            try:
                self._text(read_text(path), name, 1)
            finally:
                self.builtins.frames = hidden

    def _note_unread(self, what: str) -> None:
        self.note(f"{self.where}: {what} cannot be read here; give what it sets with --set NAME=VALUE")

    def _file(self, name: str) -> Path | None:
        """Looks in the current folder, as bash does, and then beside the script."""
        beside = Path(str(self.top)).absolute().parent / name
        found = (self.scope.local(name), None if name.startswith("~") else self.scope.local(str(beside)))
        return next((path for path in found if path and path.is_file()), None)

    def _spelt(self, name: str, path: Path) -> str:
        return name if self.scope.local(name) == path else str(path)

    def _program(self, words: list[str]) -> None:
        text = utilities.output(words, self.builtins.stdin, self.scope)
        if text is not None:
            self.output.append(text)
            return
        with self.subshell():
            if words[0].rpartition("/")[2] == "env" and words[1:]:
                words = self.builtins.env(words[1:]) or words
            if not self.is_launch(words) and self._follow(words):
                return
            self._record(words)
        probe = bool(_NPU_PROBE.search(" ".join(words)))
        self.output.append("" if probe and re.fullmatch(r"import \w+", words[-1]) else None)
        name = Path(self.scope.shown(words[0])).name
        doubt = UnknownValue("whether the nodes have NPUs" if probe else f"the result of {name}")
        self.status = ExitStatus(int(probe), None if name in _SUCCEED else doubt)

    def _follow(self, words: list[str]) -> bool:
        """Reads what a command gives to a new shell. Returns whether there is any."""
        child = children.child_of(words, self.builtins.stdin)
        text = child.text
        name = child.name
        place = self.source.place
        line = self.line
        if text is None:
            path = self._file(name)
            if not path:
                self.missing += [self.scope.shown(name)] * name.endswith(children.SUFFIXES)
                return False
            text, name, place, line = read_text(path), self._spelt(name, path), name, 1
        with self.subshell():
            kept = self._inherited | self.scope.exported.keys()
            self.builtins.unhide({name: None for name in self.variables if name not in kept})
            self.variables |= {"0": [name or "bash"], "BASH_SOURCE": [name], "@": child.arguments, "#": []}
            self.functions = {}
            self.builtins.export_all = False
            self.scope.strict = False
            self.builtins.env(
                [word for word in child.before if ASSIGNMENT.fullmatch(word)]
            )  # as of `docker run -e`
            if child.before[:1] in (["srun"], ["sbatch"]):
                batch = child.before[0] == "sbatch"
                self._slurm(" ".join([slurm.directives(text) * batch, *child.before]), batch)
            self._text(text, place, line)
        return True

    def _slurm(self, options: str, batch: bool) -> None:
        found = slurm.variables(options, batch) | (
            {"SLURM_SUBMIT_DIR": self.scope.peek("PWD")} if batch else {}
        )
        found |= {"SLURM_JOB_ID": self.scope.mark(UnknownValue("$SLURM_JOB_ID", "SLURM_JOB_ID", filled=True))}
        self.variables |= {name: [value] for name, value in found.items() if name not in self.scope.given}
        self._inherited |= found.keys()

    def _record(self, words: list[str]) -> None:
        exported = {name: [value] for name, value in self.scope.environment().items()}
        env = {name: self.scope.shown(value[0]) for name, value in exported.items()}
        folder = self.scope.shown(self.scope.peek("PWD"))
        self.commands.append(ShellCommand(self.line, [], env, self.source.place, folder, exported))
        self._extend(self.commands[-1], words)
        self.commands[-1].required = [*self.scope.required]

    def _extend(self, command: ShellCommand, words: list[str]) -> None:
        for word in words:
            command.unknown += [(len(command.words), unknown) for unknown in self.scope.unknowns(word)]
            command.words.append(self.scope.shown(word))
        command.marked += words
        command.notes = len(self.notes)
