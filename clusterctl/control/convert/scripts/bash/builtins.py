"""Simulates bash's variable assignments, and the builtins that change only the shell's own state."""

import re
from collections.abc import Callable

from clusterctl.control.convert.scripts.bash import conditions
from clusterctl.control.convert.scripts.bash.expansion import Expander, separator_pattern
from clusterctl.control.convert.scripts.bash.scope import ExitStatus, UnknownValue, Variables
from clusterctl.control.convert.scripts.syntax import items_of

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^=]+)\])?(\+?)=(.*)", re.DOTALL)
DECLARERS = ("export", "local", "declare", "typeset", "readonly")


class Builtins:
    """Simulates builtins such as `cd`, `set` and `read`. `table` maps each name to its function."""

    def __init__(self, expander: Expander) -> None:
        self.expander = expander
        self.scope = expander.scope
        self.stdin: str | None = None  # None if it is not known
        self.frames: list[Variables] = []  # for each running function, the values that its locals hide
        self.export_all = False
        self._integers: set[str] = set()
        self._folders: list[str] = []  # the stack of `pushd`
        self.table: dict[str, Callable[[list[str]], ExitStatus]] = {
            ":": lambda words: ExitStatus(),
            "true": lambda words: ExitStatus(),
            "false": lambda words: ExitStatus(1),
            "test": lambda words: conditions.single(words, expander),
            "[": lambda words: conditions.single(words[:-1], expander),
            "let": self.let,
            "cd": self.cd,
            "pushd": self.pushd,
            "popd": self.popd,
            "set": self.set,
            "shift": self.shift,
            "unset": self.unset,
            "read": self.read,
            "mapfile": self.mapfile,
            "readarray": self.mapfile,
            "getopts": self.getopts,
        }

    def assign(self, word: str, expanded: bool = False) -> str:
        """Performs a shell assignment NAME=VALUE, and returns the name.

        `expanded` means that the value has been expanded already.
        """
        scope = self.scope
        found = ASSIGNMENT.fullmatch(word)
        assert found
        name, subscript, appends, raw = found.groups("")

        with scope.assigning(name):
            if raw.startswith("(") and raw.endswith(")"):
                self._assign_array(name, raw[1:-1], scope.items(name) if appends else {})
            else:
                key = self.expander.key(name, subscript) if subscript else "0"
                before = scope.items(name).get(key, "") if appends else ""
                if name in self._integers:
                    value = self.expander.value(f"$(({before or 0} + ({raw or 0})))")
                elif expanded:
                    value = before + raw
                else:
                    value = before + self.expander.value(raw)
                scope.set(name, value, key)

        if self.export_all:
            scope.exported[name] = None
        return name

    def _assign_array(self, name: str, text: str, items: dict[str, str]) -> None:
        """Performs the array assignment NAME=(TEXT), adding to `items`. A --set value may replace it."""
        scope = self.scope
        index = self.expander.next_index(items)
        for word in items_of(text):
            found = re.fullmatch(r"\[([^=]+)\]=(.*)", word, re.DOTALL)
            if found:
                items[self.expander.key(name, found[1])] = self.expander.value(found[2])
                index = self.expander.next_index(items)
                continue
            for value in self.expander.arguments(word):
                items[str(index)] = value
                index += 1

        if name in scope.given and (name not in scope.read or scope.unknowns("".join(items.values()))):
            items = _numbered(scope.given[name].split())
        scope.set_all(name, items)

    def declare(self, command: str, words: list[str]) -> list[str]:
        """Simulates `export`, `local`, `declare`, `typeset` or `readonly` with its unexpanded arguments.

        Returns the arguments whose variable name is unknown, as in `export $(cat .env)`.
        """
        scope = self.scope
        flags = "".join(word[1:] for word in words if word.startswith("-"))
        if "f" in flags:  # the arguments name functions
            return []
        is_local = bool(self.frames) and command not in ("export", "readonly") and "g" not in flags

        # bash expands all the arguments before it assigns any.
        arguments = self._expand_declarations(words)
        for word in arguments:
            found = ASSIGNMENT.fullmatch(word)
            name = found[1] if found else word
            if not name.isidentifier():
                continue

            if is_local:
                self.frames[-1].setdefault(name, scope.variables.get(name))
            if "A" in flags:
                scope.maps.add(name)
            if "i" in flags:
                self._integers.add(name)

            if found:
                self.assign(word, expanded=True)
            elif is_local:
                scope.variables[name] = []

            if command == "export" and "n" in flags:
                scope.exported.pop(name, None)
            elif command == "export" or "x" in flags:
                scope.exported[name] = None
            elif set(flags) & set("nlu"):  # name references and forced letter case are not simulated
                scope.set(name, scope.unknown(f"${name}"))
        return [word for word in arguments if scope.unknowns(word[:1])]

    def _expand_declarations(self, words: list[str]) -> list[str]:
        """Expands the arguments of `export` or a similar builtin, leaving out its options."""
        expanded: list[str] = []
        for word in words:
            if word.startswith(("-", "+")):
                continue
            found = ASSIGNMENT.fullmatch(word)
            if not found:
                expanded += self.expander.arguments(word)
            elif found[4].startswith("("):  # an array is expanded when it is assigned
                expanded.append(word)
            else:
                with self.scope.assigning(found[1]):
                    expanded.append(word[: found.start(4)] + self.expander.value(found[4]))
        return expanded

    def restore_variables(self, saved: Variables) -> None:
        """Sets shell variables back to saved values. A saved value of None removes the variable."""
        for name, value in saved.items():
            self.scope.variables.pop(name, None)
            if value is not None:
                self.scope.variables[name] = value

    def env(self, words: list[str]) -> list[str]:
        """Applies the variable settings in the arguments of `env`, and returns the command after them."""
        while words and (words[0].startswith("-") or ASSIGNMENT.fullmatch(words[0])):
            if words[0] == "-u":
                self.unset(words[1:2])
                words = words[2:]
                continue
            if not words[0].startswith("-"):
                name = self.assign(words[0], expanded=True)
                self.scope.exported[name] = None
            words = words[1:]
        return words

    def calculate(self, text: str) -> ExitStatus:
        """Simulates the arithmetic command ((TEXT)), which succeeds if the result is not 0."""
        number = self.expander.number(text, unset_is_zero=True)
        if isinstance(number, int):
            return ExitStatus(int(not number))
        return ExitStatus(1, self.scope.doubt(number) or UnknownValue(f"(({text}))"))

    def let(self, words: list[str]) -> ExitStatus:
        """Simulates `let`, which evaluates each argument as arithmetic."""
        status = ExitStatus(1)
        for word in words:
            status = self.calculate(word)
        return status

    def cd(self, words: list[str]) -> ExitStatus:
        """Simulates `cd`. It always succeeds, since a folder that the laptop lacks may be on the nodes."""
        scope = self.scope
        path = next((word for word in words if word not in ("-P", "-L", "--")), "~")
        folder = scope.peek("OLDPWD") if path == "-" else scope.absolute(path)
        if "-P" in words:
            local_folder = scope.local(folder)
            if local_folder:
                folder = str(local_folder.resolve())

        scope.variables |= {"OLDPWD": [scope.peek("PWD")], "PWD": [folder]}
        return ExitStatus()

    def popd(self, words: list[str]) -> ExitStatus:
        return self.cd([self._folders.pop()] if self._folders else [])

    def pushd(self, words: list[str]) -> ExitStatus:
        self._folders.append(self.scope.peek("PWD"))
        return self.cd(words)

    def set(self, words: list[str]) -> ExitStatus:
        """Simulates `set`: the options -a and -u, and new positional parameters."""
        while words and words[0] != "--" and words[0].startswith(("-", "+")):
            size = 2 if words[0].endswith("o") else 1  # -o takes the option's name
            turns_on = words[0].startswith("-")
            if "a" in words[0] or "allexport" in words[:size]:
                self.export_all = turns_on
            if "u" in words[0] or "nounset" in words[:size]:
                self.scope.strict = turns_on
            words = words[size:]

        if words:
            parameters = words[1:] if words[0] == "--" else words[:]
            self.scope.variables |= {"@": parameters, "#": []}
        return ExitStatus()

    def shift(self, words: list[str]) -> ExitStatus:
        count = self.expander.number("".join(words[:1]) or "1")
        arguments = self.scope.variables["@"]
        if isinstance(count, str) or not 0 <= count <= len(arguments):
            return ExitStatus(1)
        self.scope.variables["@"] = arguments[count:]
        return ExitStatus()

    def unset(self, words: list[str]) -> ExitStatus:
        if "-f" in words:  # the arguments name functions
            return ExitStatus()
        for word in words:
            name, _, subscript = word.removesuffix("]").partition("[")
            items = self.scope.items(name) if subscript else {}
            items.pop(self.expander.key(name, subscript or "0"), None)
            self.scope.variables[name] = items
        return ExitStatus()

    def read(self, words: list[str]) -> ExitStatus:
        """Simulates `read`. If the standard input is unknown, the variables get unknown values."""
        scope = self.scope
        options, names = _options(words, "adnNptu")
        if "a" in options:
            names = [options["a"]]
        elif not names:
            names = ["REPLY"]

        has_unsupported_option = options.keys() & set("nNu")
        if self.stdin is None or has_unsupported_option or scope.unknowns(self.stdin.strip()[:1]):
            for name in names:
                with scope.assigning(name):
                    scope.set(name, scope.unknown(f"${name}", self.stdin or ""))
            return ExitStatus(0, scope.doubt(scope.peek(names[0])))

        delimiter = options.get("d", "\n")[:1] or "\0"
        line, end, self.stdin = self.stdin.partition(delimiter)
        status = ExitStatus(0 if end else 1)
        if "r" not in options:
            line = re.sub(r"\\\n|\\(.)", r"\1", line)

        separators = scope.get("IFS", " \t\n")
        line = line.strip("".join(filter(str.isspace, separators)))
        fields = re.split(separator_pattern(separators), line)
        if not fields[-1]:
            fields.pop()
        if "a" in options:
            scope.set_all(names[0], _numbered(fields))
            return status

        if len(fields) > len(names):  # the last variable gets the rest of the line
            splits = len(names) - 1
            fields = re.split(separator_pattern(separators), line, maxsplit=splits) if splits else [line]
        for name, value in zip(names, fields + [""] * len(names), strict=False):
            scope.set(name, value)
        return status

    def mapfile(self, words: list[str]) -> ExitStatus:
        """Simulates `mapfile -t`. With any other options, or unknown input, the array is unknown."""
        options, names = _options(words, "dnOsuCc")
        name = "".join(names[:1]) or "MAPFILE"
        if self.stdin is None or options.keys() != {"t"}:
            return self.read(["-u0", name])
        self.scope.set_all(name, _numbered(self.stdin.splitlines()))
        return ExitStatus()

    def getopts(self, words: list[str]) -> ExitStatus:
        """Simulates `getopts`. For combined options such as -ab, the result is only a guess."""
        scope = self.scope
        letters, name, *arguments = words + [""] * (2 - len(words))
        optind = scope.get("OPTIND")
        index = int(optind) if optind.isdecimal() else 1
        unread = (arguments or scope.variables["@"])[index - 1 :]
        word, *rest = unread or [""]
        if not re.match(r"-\w", word):
            scope.set("OPTIND", str(index + 1 if word == "--" else index))
            return ExitStatus(1)

        letter = word[1]
        attached = word[2:]
        value = ""
        words_used = 1
        doubt = None
        if f"{letter}:" not in letters:
            if attached:
                doubt = UnknownValue(f"getopts of {word}")
        elif attached:
            value = attached
        else:
            value = "".join(rest[:1])
            words_used = 2

        scope.set(name, letter if letter in letters else "?")
        scope.set("OPTARG", value)
        scope.set("OPTIND", str(index + words_used))
        return ExitStatus(0, doubt)


def _numbered(values: list[str]) -> dict[str, str]:
    """Returns a list as the items of a shell array, keyed by "0", "1" and so on."""
    return {str(at): value for at, value in enumerate(values)}


def _options(words: list[str], with_values: str) -> tuple[dict[str, str], list[str]]:
    """Splits a builtin's arguments into its one-letter options and the remaining words.

    `with_values` holds the letters of the options that take a value.
    """
    options = {}
    words = [*words]
    while words and words[0].startswith("-"):
        letters = words.pop(0)[1:]
        while letters:
            letter = letters[0]
            letters = letters[1:]
            options[letter] = ""
            if letter in with_values:
                if not letters and words:
                    letters = words.pop(0)
                options[letter] = letters
                letters = ""
    return options, words
