"""Assignments, and the builtins that change only a shell's variables."""

import re
from collections.abc import Callable

from clusterctl.control.convert.scripts.bash import conditions
from clusterctl.control.convert.scripts.bash.expansion import Expander, separator_pattern
from clusterctl.control.convert.scripts.bash.scope import ExitStatus, UnknownValue, Variables
from clusterctl.control.convert.scripts.syntax import items_of

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^=]+)\])?(\+?)=(.*)", re.DOTALL)
DECLARERS = ("export", "local", "declare", "typeset", "readonly")


class Builtins:
    def __init__(self, expander: Expander) -> None:
        self.expander = expander
        self.scope = expander.scope
        self.stdin: str | None = None  # None if it is not known
        self.frames: list[Variables] = []  # for each running function, what its local variables hide
        self.export_all = False
        self._integers: set[str] = set()
        self._folders: list[str] = []
        self.table: dict[str, Callable[[list[str]], ExitStatus]] = {
            ":": lambda words: ExitStatus(),
            "true": lambda words: ExitStatus(),
            "false": lambda words: ExitStatus(1),
            "test": lambda words: conditions.single(words, expander),
            "[": lambda words: conditions.single(words[:-1], expander),
            "let": lambda words: [ExitStatus(1), *map(self.calculate, words)][-1],
            "popd": lambda words: self.cd(self._folders[-1:] and [self._folders.pop()]),
            "readarray": self.mapfile,
        }
        for name in ("cd", "pushd", "set", "shift", "unset", "read", "mapfile", "getopts"):
            self.table[name] = getattr(self, name)

    def assign(self, word: str, expanded: bool = False) -> str:
        """Carries out NAME=VALUE, as the script wrote it, and returns the name."""
        found = ASSIGNMENT.fullmatch(word)
        scope = self.scope
        assert found
        name, subscript, appends, raw = found.groups("")
        scope.target, outer = name, scope.target
        if raw.startswith("(") and raw.endswith(")"):
            self._assign_array(name, raw[1:-1], scope.items(name) if appends else {})
        else:
            key = self.expander.key(name, subscript) if subscript else "0"
            before = scope.items(name).get(key, "") if appends else ""
            if name in self._integers:
                raw = f"$(({before or 0} + ({raw or 0})))"
                before = ""
                expanded = False
            scope.set(name, before + (raw if expanded else self.expander.value(raw)), key)
        scope.target = outer
        scope.exported |= {name: None} if self.export_all else {}
        return name

    def _assign_array(self, name: str, text: str, items: dict[str, str]) -> None:
        at = self.expander.next_index(items)
        scope = self.scope
        for word in items_of(text):
            found = re.fullmatch(r"\[([^=]+)\]=(.*)", word, re.DOTALL)
            if found:
                items[self.expander.key(name, found[1])] = self.expander.value(found[2])
                at = self.expander.next_index(items)
                continue
            for value in self.expander.arguments(word):
                items[str(at)] = value
                at = at + 1
        if name in scope.given and (name not in scope.read or scope.unknowns("".join(items.values()))):
            items = _numbered(scope.given[name].split())
        scope.set_all(name, items)

    def declare(self, command: str, words: list[str]) -> list[str]:
        """Takes the words as written, and returns those that are unknown."""
        scope = self.scope
        flags = "".join(word[1:] for word in words if word.startswith("-"))
        local = self.frames and command not in ("export", "readonly") and "g" not in flags
        pending: list[str] = []  # bash expands all the words before it assigns any
        for word in (word for word in words if not word.startswith(("-", "+")) and "f" not in flags):
            found = ASSIGNMENT.fullmatch(word)
            if found and not found[4].startswith("("):
                scope.target, outer = found[1], scope.target
                pending.append(word[: found.start(4)] + self.expander.value(found[4]))
                scope.target = outer
            else:
                pending += [word] if found else self.expander.arguments(word)
        for word in pending:
            found = ASSIGNMENT.fullmatch(word)
            name = found[1] if found else word
            if not name.isidentifier():
                continue
            if local:
                self.frames[-1].setdefault(name, scope.variables.get(name))
            scope.maps |= {name} if "A" in flags else set()
            self._integers |= {name} if "i" in flags else set()
            if found:
                self.assign(word, expanded=True)
            elif local:
                scope.variables[name] = []
            if command == "export" and "n" in flags:
                scope.exported.pop(name, None)
            elif command == "export" or "x" in flags:
                scope.exported[name] = None
            elif set(flags) & set("nlu"):  # a reference, or a case that later assignments keep
                scope.set(name, scope.unknown(f"${name}"))
        return [word for word in pending if scope.unknowns(word[:1])]

    def unhide(self, hidden: Variables) -> None:
        for name, value in hidden.items():
            self.scope.variables.pop(name, None)
            self.scope.variables |= {} if value is None else {name: value}

    def env(self, words: list[str]) -> list[str]:
        """Exports what the command `env` would, and returns the command that it starts."""
        while words and (words[0].startswith("-") or ASSIGNMENT.fullmatch(words[0])):
            if words[0] == "-u":
                self.unset(words[1:2])
            elif not words[0].startswith("-"):
                self.scope.exported[self.assign(words[0], expanded=True)] = None
            words = words[1 + (words[0] == "-u") :]
        return words

    def calculate(self, text: str) -> ExitStatus:
        number = self.expander.number(text, unset_is_zero=True)
        if isinstance(number, int):
            return ExitStatus(int(not number))
        return ExitStatus(1, self.scope.doubt(number) or UnknownValue(f"(({text}))"))

    def cd(self, words: list[str]) -> ExitStatus:
        """A folder that is not here is taken to be on the nodes."""
        scope = self.scope
        path = next((word for word in words if word not in ("-P", "-L", "--")), "~")
        folder = scope.peek("OLDPWD") if path == "-" else scope.absolute(path)
        if "-P" in words and (here := scope.local(folder)):
            folder = str(here.resolve())
        scope.variables |= {"OLDPWD": [scope.peek("PWD")], "PWD": [folder]}
        return ExitStatus()

    def pushd(self, words: list[str]) -> ExitStatus:
        self._folders.append(self.scope.peek("PWD"))
        return self.cd(words)

    def set(self, words: list[str]) -> ExitStatus:
        while words and words[0] != "--" and words[0].startswith(("-", "+")):
            size = 2 if words[0].endswith("o") else 1
            if "a" in words[0] or "allexport" in words[:size]:
                self.export_all = words[0][0] == "-"
            if "u" in words[0] or "nounset" in words[:size]:
                self.scope.strict = words[0][0] == "-"
            words = words[size:]
        if words:
            self.scope.variables |= {"@": words[words[0] == "--" :], "#": []}
        return ExitStatus()

    def shift(self, words: list[str]) -> ExitStatus:
        count = self.expander.number("".join(words[:1]) or "1")
        arguments = self.scope.variables["@"]
        if isinstance(count, str) or not 0 <= count <= len(arguments):
            return ExitStatus(1)
        self.scope.variables["@"] = arguments[count:]
        return ExitStatus()

    def unset(self, words: list[str]) -> ExitStatus:
        for word in words if "-f" not in words else ():
            name, _, subscript = word.removesuffix("]").partition("[")
            items = self.scope.items(name) if subscript else {}
            items.pop(self.expander.key(name, subscript or "0"), None)
            self.scope.variables[name] = items
        return ExitStatus()

    def read(self, words: list[str]) -> ExitStatus:
        scope = self.scope
        options, names = _options(words, "adnNptu")
        names = [options["a"]] if "a" in options else names or ["REPLY"]
        if self.stdin is None or options.keys() & set("nNu") or scope.unknowns(self.stdin.strip()[:1]):
            for name in names:
                scope.target, outer = name, scope.target
                scope.set(name, scope.unknown(f"${name}", self.stdin or ""))
                scope.target = outer
            return ExitStatus(0, scope.doubt(scope.peek(names[0])))
        line, end, self.stdin = self.stdin.partition(options.get("d", "\n")[:1] or "\0")
        line = line if "r" in options else re.sub(r"\\\n|\\(.)", r"\1", line)
        separators = scope.get("IFS", " \t\n")
        line = line.strip("".join(c for c in separators if c.isspace()))
        fields = re.split(separator_pattern(separators), line)
        fields = fields if fields[-1] else fields[:-1]
        if "a" in options:
            scope.set_all(names[0], _numbered(fields))
            return ExitStatus(int(not end))
        if len(fields) > len(names):
            fields = (
                re.split(separator_pattern(separators), line, maxsplit=len(names) - 1)
                if names[1:]
                else [line]
            )
        for name, value in zip(names, fields + [""] * len(names), strict=False):
            scope.set(name, value)
        return ExitStatus(int(not end))

    def mapfile(self, words: list[str]) -> ExitStatus:
        options, names = _options(words, "dnOsuCc")
        name = "".join(names[:1]) or "MAPFILE"
        if self.stdin is None or options.keys() != {"t"}:
            return self.read(["-u0", name])
        self.scope.set_all(name, _numbered(self.stdin.splitlines()))
        return ExitStatus()

    def getopts(self, words: list[str]) -> ExitStatus:
        scope, (letters, name, *arguments) = self.scope, words + [""] * (2 - len(words))
        at = int(index) if (index := scope.get("OPTIND")).isdecimal() else 1
        word, *rest = (arguments or scope.variables["@"])[at - 1 :] or [""]
        if not re.match(r"-\w", word):
            scope.set("OPTIND", str(at + (word == "--")))
            return ExitStatus(1)
        takes_value = f"{word[1]}:" in letters
        scope.set(name, word[1] if word[1] in letters else "?")
        scope.set("OPTARG", word[2:] or "".join(rest[:1]) if takes_value else "")
        scope.set("OPTIND", str(at + 1 + (takes_value and not word[2:])))
        return ExitStatus(0, UnknownValue(f"getopts of {word}") if word[2:] and not takes_value else None)


def _numbered(values: list[str]) -> dict[str, str]:
    return {str(at): value for at, value in enumerate(values)}


def _options(words: list[str], with_values: str) -> tuple[dict[str, str], list[str]]:
    options = {}
    words = [*words]
    while words and words[0].startswith("-"):
        letters = words.pop(0)[1:]
        while letters:
            letter = letters[0]
            letters = letters[1:]
            options[letter] = ""
            if letter in with_values:
                options[letter] = letters or (words.pop(0) if words else "")
                letters = ""
    return options, words
