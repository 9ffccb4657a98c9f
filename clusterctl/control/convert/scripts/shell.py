"""Simulates a shell script to collect the commands that it would run, without running any.

Scripts that it calls or sources are followed too.
"""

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
_ENVIRONMENT = re.compile(
    r"^~/\.\w+$|^/etc/|(^|/)(activate|conda\.sh|set_env\.sh)$"
)  # machine set-up scripts


class Shell(Flow):
    """A simulated bash. After `read`, `commands` holds what the script would run, and `notes` any caveats."""

    def __init__(self, arguments: list[str], given: Mapping[str, str] | None = None) -> None:
        """`arguments` are the script's $1, $2 and so on. `given` holds the variables from --set."""
        super().__init__()
        self.scope.given = {name: value for name, value in (given or {}).items() if not name.isdigit()}
        self.variables |= {"HOME": ["~"], "PWD": [str(Path.cwd())], "@": arguments}
        self.variables |= {name: [value] for name, value in self.scope.given.items()}
        self.texts: list[str] = []  # every script text that was read
        self.missing: list[str] = []  # the called scripts that are not on this machine
        self.exit: Jump | None = None
        self._calls = 0
        self._inherited = {"HOME", "PWD", *self.scope.given}  # reach a child shell without an export
        self.expander.output_of = self._output_of

    def read(self, text: str, place: object, first_line: int = 1) -> None:
        """Simulates a whole script. `place` is its file name, for messages and for $0."""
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
        """Forgets the commands so far, and simulates the script that `ray job submit` starts, if any.

        The job's entry point is the last `size` words of `command`. It runs in `folder` with the variables
        `env`.
        """
        self.commands = []
        self.notes = []
        self.source = Source("", command.place, command.line)
        self.offset = 0

        self.variables["PWD"] = [os.path.normpath(Path.cwd() / folder)]
        self.scope.exported = dict.fromkeys(env)
        set_by_ray = {name: [value] for name, value in env.items() if command.env.get(name) != value}
        self.variables |= command.exported | set_by_ray
        self._follow(command.marked[-size:])

    @contextmanager
    def _inside(self, source: Source) -> Iterator[None]:
        """Makes `source` the current script for the block, and adds the line to any syntax error."""
        outer_source = self.source
        outer_offset = self.offset
        self._calls += 1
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
            self.source = outer_source
            self.offset = outer_offset
            self._calls -= 1

    def _text(self, text: str, place: object, first_line: int) -> None:
        """Parses a piece of shell text, and simulates it in the current shell."""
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
        """Returns the output of the commands inside a $(...), or None if it cannot be known."""
        if any(syntax.errors(syntax.parse(text), text)) or text.lstrip().startswith("<"):
            return None

        commands_before = len(self.commands)
        notes_before = len(self.notes)
        with self.captured() as output, self.subshell():
            self._text(text, self.source.place, self.line)

        launches = [command for command in self.commands[commands_before:] if self.is_launch(command.words)]
        self.commands[commands_before:] = launches
        if None in output and not launches:
            del self.notes[notes_before:]  # the whole output is unknown, so notes on its parts add nothing
        return joined(output)

    def simple(self, stage: Stage) -> None:
        """Simulates one simple command: a test, an assignment, a builtin, or a function or program call."""
        words = self.source.words([stage.node])
        for redirect in stage.redirects:  # the grammar counts arguments after a redirect as part of it
            words += self.source.words(redirect.children_by_field_name("destination"))[1:]
        words = list(itertools.dropwhile(lambda word: word in ("time", "{", "}"), words))
        first = words[0] if words else ""

        last = self.status
        self.variables["?"] = [self.scope.unknown("$?") if last.doubt else str(last.code)]
        if first in ("then", "else", "elif", "fi", "do", "done", "esac"):
            raise Malformed(syntax.UNREADABLE)
        if first.startswith(("[", "((", "test")):
            self.condition = " ".join(words)
        placeholder = next(filter(None, map(_PLACEHOLDER.match, words)), None)
        if placeholder:
            self.note(f"{self.where}: {placeholder[0]} is a placeholder, which bash refuses; fill it in")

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
        """Expands and simulates a command that may begin with assignments, as in `A=1 program`.

        The assignments last only for that command, unless there is none. `last` is the previous command's
        exit status.
        """
        prefix = list(itertools.takewhile(ASSIGNMENT.fullmatch, words))
        fields = []
        for word in words[len(prefix) :]:
            fields += self.expander.arguments(word)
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
            self.builtins.restore_variables({name: before.variables.get(name) for name in names})
            for name in set(names) - before.exported.keys():
                self.scope.exported.pop(name, None)

    def _dispatch(self, words: list[str], last: ExitStatus) -> None:
        """Simulates an expanded command as a function, a builtin or a program, according to its name."""
        name = words[0]
        arguments = words[1:]
        if name in self.functions:
            source, body = self.functions[name]
            with self._inside(source), self._call({"@": arguments, "#": [], "FUNCNAME": [name]}):
                self.run([body])
        elif name in self.builtins.table:
            self.status = self.builtins.table[name](arguments)
            if name == "cd" and not self.scope.local("."):
                self.record(words)
        elif name in ("exit", "return", "break", "continue"):
            self._jump(name, arguments, last)
        elif name in ("exec", "command", "builtin") and arguments and not arguments[0].startswith("-"):
            if arguments[0] in self.functions:  # these builtins bypass a function of that name
                self._program(arguments)
            else:
                self._dispatch(arguments, last)
            if name == "exec":
                raise Jump("exit", 0, self.where)
        elif name == "eval":
            starts_unknown = self.scope.unknowns("".join(arguments)[:1])
            if starts_unknown and not re.search("conda|mamba", self.scope.shown(arguments[0])):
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
                "\\; this line is read as part of that command"
            )
            self.extend(self.commands[-1], words)
        else:
            self._program(words)

    def _jump(self, name: str, arguments: list[str], last: ExitStatus) -> None:
        """Simulates `exit`, `return`, `break` or `continue`, by raising Jump."""
        if re.fullmatch(r"-?\d{1,9}", "".join(arguments)):
            number = int(arguments[0]) % 256
        else:
            number = last.code if name in ("exit", "return") else 1
        self.status = ExitStatus(number) if arguments else last
        raise Jump(name, number, self.where)

    @contextmanager
    def _call(self, variables: Variables) -> Iterator[None]:
        """Sets `variables` for the duration of a shell function or a sourced file, and handles `return`."""
        self.builtins.frames.append({name: self.variables.get(name) for name in variables})
        self.variables |= variables
        try:
            yield
        except Jump as jump:
            if jump.kind != "return":
                raise
        finally:
            self.builtins.restore_variables(self.builtins.frames.pop())

    def _source(self, words: list[str]) -> None:
        """Simulates `source FILE`. A machine set-up script, such as conda's `activate`, is only recorded."""
        name = words[1]
        if _ENVIRONMENT.search(name):
            self.record(words)
            return
        path = self._file(name)
        if not path:
            self._note_unread(self.scope.shown(name))
            return

        variables = {"BASH_SOURCE": [self._name_for(name, path), *self.scope.items("BASH_SOURCE").values()]}
        if words[2:]:
            variables["@"] = words[2:]
        with self._call(variables):
            frames = self.builtins.frames
            self.builtins.frames = frames[:-1]  # a sourced file has no local variables of its own
            try:
                self._text(read_text(path), name, 1)
            finally:
                self.builtins.frames = frames

    def _note_unread(self, what: str) -> None:
        """Notes for the user that the script sets variables from a source that cannot be read."""
        self.note(f"{self.where}: {what} cannot be read here; give what it sets with --set NAME=VALUE")

    def _file(self, name: str) -> Path | None:
        """Finds a script that is called by name: in the current folder, or else beside the main script."""
        beside = Path(str(self.top)).absolute().parent / name
        found = (self.scope.local(name), None if name.startswith("~") else self.scope.local(str(beside)))
        return next((path for path in found if path and path.is_file()), None)

    def _name_for(self, name: str, path: Path) -> str:
        """Returns a called script's $0: `name` if that leads to it from the current folder, or its path."""
        return name if self.scope.local(name) == path else str(path)

    def _program(self, words: list[str]) -> None:
        """Simulates a call of a program: computes a simple utility, follows a script, or records the rest."""
        text = utilities.output(words, self.builtins.stdin, self.scope)
        if text is not None:
            self.output.append(text)
            return

        with self.subshell():
            if words[0].rpartition("/")[2] == "env" and words[1:]:
                words = self.builtins.env(words[1:]) or words
            if not self.is_launch(words) and self._follow(words):
                return
            self.record(words)

        # The program's output and exit status are unknown, so they are guessed.
        probes_npus = bool(_NPU_PROBE.search(" ".join(words)))
        prints_nothing = probes_npus and re.fullmatch(r"import \w+", words[-1])
        self.output.append("" if prints_nothing else None)
        name = Path(self.scope.shown(words[0])).name
        doubt = UnknownValue("whether the nodes have NPUs" if probes_npus else f"the result of {name}")
        self.status = ExitStatus(1 if probes_npus else 0, None if name in _SUCCEED else doubt)

    def _follow(self, words: list[str]) -> bool:
        """Simulates the shell script that a command starts. Returns False if there is none to read."""
        child = children.child_of(words, self.builtins.stdin)
        text = child.text
        name = child.name
        place = self.source.place
        line = self.line
        if text is None:
            path = self._file(name)
            if not path:
                if name.endswith(children.SUFFIXES):
                    self.missing.append(self.scope.shown(name))
                return False
            text = read_text(path)
            name = self._name_for(child.name, path)
            place = child.name
            line = 1

        with self.subshell():
            self._start_child_shell(child, name, text)
            self._text(text, place, line)
        return True

    def _start_child_shell(self, child: children.Child, name: str, text: str) -> None:
        """Resets the state to that of a new bash process, which inherits only the exported variables."""
        kept = self._inherited | self.scope.exported.keys()
        for variable in self.variables.keys() - kept:
            del self.variables[variable]
        self.variables |= {"0": [name or "bash"], "BASH_SOURCE": [name], "@": child.arguments, "#": []}
        self.functions = {}
        self.builtins.export_all = False
        self.scope.strict = False

        # The wrapper's arguments may set variables, as in `docker run -e A=1 IMAGE bash ...`.
        self.builtins.env([word for word in child.before if ASSIGNMENT.fullmatch(word)])
        if child.before[:1] == ["sbatch"]:
            self._slurm(" ".join([slurm.directives(text), *child.before]), batch=True)
        elif child.before[:1] == ["srun"]:
            self._slurm(" ".join(child.before), batch=False)

    def _slurm(self, options: str, batch: bool) -> None:
        """Sets the SLURM_* variables that a job with these options of sbatch or srun would get."""
        env = slurm.variables(options, batch)
        if batch:
            env["SLURM_SUBMIT_DIR"] = self.scope.peek("PWD")
        env["SLURM_JOB_ID"] = self.scope.mark(UnknownValue("$SLURM_JOB_ID", "SLURM_JOB_ID", filled=True))

        self.variables |= {name: [value] for name, value in env.items() if name not in self.scope.given}
        self._inherited |= env.keys()
