"""Expands shell words as bash does: quotes, variables, arithmetic, commands, braces and globs.

A value that only running the script could give becomes a mark, which is a placeholder character (see
scope.py).
"""

import glob
import math
import re
from collections.abc import Callable, Iterator

from clusterctl.control.convert.scripts.bash import arithmetic, parameters, patterns
from clusterctl.control.convert.scripts.bash.scope import MAX_LENGTH, Scope, Variables
from clusterctl.control.convert.scripts.syntax import Malformed, check_time, piece_end, split

# A part of an expanded word is its kind and its text. The kinds are:
#   "quoted"    literal text
#   "bare"      unquoted text, which may be a glob pattern
#   "expanded"  the result of an unquoted expansion, which may be a pattern and is also split at IFS
#   "break"     the end of an argument, as between the items of "$@"
_Part = tuple[str, str]
_PLAIN = re.compile(r"""[^$`"'\\]+""")
_PARAMETER = re.compile(
    r"([#!](?=[\w@*]))?(\w+|[@*#?])(?:\[((?:[^\[\]]|\[[^\]]*\])+)\])?"
    r"(?:(:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@])(.*))?",
    re.DOTALL,
)


class Expander:
    """Expands shell words into text or into a command's arguments, using the shell's variables."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.scope = Scope(variables)
        self.deadline = math.inf  # by time.thread_time()
        self.output_of: Callable[[str], str | None] = lambda commands: None  # for $(...)

    def fields(self, word: str) -> list[str]:
        """Expands a shell word into arguments. Unknown values appear as the script wrote them."""
        return [self.scope.shown(field) for field in self.arguments(word)]

    def text(self, word: str, quoted: bool = False) -> str:
        """Expands a shell word into one string. Unknown values appear as the script wrote them."""
        return self.scope.shown(self.value(word, quoted))

    def arguments(self, word: str) -> list[str]:
        """Expands a shell word into arguments. Unknown values appear as placeholder characters."""
        arguments = []
        for alternative in patterns.braces(word, piece_end):
            for field in self._split(alternative):
                arguments += self._paths(field)
        return arguments

    def value(self, word: str, quoted: bool = False) -> str:
        """Expands a shell word into one string. Unknown values appear as placeholder characters."""
        text = "".join(text for _, text in self._parts(word, quoted))
        if len(text) > MAX_LENGTH:
            raise Malformed("a value grows beyond 1 MiB")
        return text

    def pattern(self, word: str) -> str:
        """Expands a shell word that is a glob or a regular expression, escaping its quoted parts."""
        return "".join(
            re.escape(text) if kind == "quoted" else text for kind, text in self._parts(word, False)
        )

    def number(self, word: str, unset_is_zero: bool = False) -> int | str:
        """Evaluates a shell word as arithmetic. Returns a string if the number cannot be computed."""
        return arithmetic.evaluate(self.value(word), self.scope, unset_is_zero)

    def key(self, name: str, subscript: str) -> str:
        """Evaluates an array subscript, and returns the item's key, or a placeholder if that is unknown."""
        if name in self.scope.maps:
            return self.value(subscript)
        index = self.number(subscript)
        if isinstance(index, str):
            return self.scope.unknown(subscript, index)
        return str(index if index >= 0 else index + self.next_index(self.scope.items(name)))

    @staticmethod
    def next_index(items: dict[str, str]) -> int:
        """Returns the index at which the next item would be appended to a shell array."""
        return max((int(key) + 1 for key in items if key.isdecimal()), default=0)

    def _split(self, word: str) -> Iterator[list[_Part]]:
        """Expands a shell word and splits it at the IFS characters. Yields the parts of each argument."""
        field: list[_Part] = []
        for kind, text in self._parts(word, False):
            separators = self.scope.get("IFS", " \t\n")
            if kind == "break":
                if field:
                    yield field
                field = []
            elif kind != "expanded" or not separators:
                if text or kind == "quoted":
                    field.append((kind, text))
            else:
                for index, piece in enumerate(re.split(f"({separator_pattern(separators)})", text)):
                    is_separator = index % 2 == 1
                    if is_separator and (field or piece.strip()):
                        yield field
                        field = []
                    elif piece and not is_separator:
                        field.append((kind, piece))
        if field:
            yield field

    def _paths(self, field: list[_Part]) -> list[str]:
        """Expands an argument's glob pattern against the laptop's files. With no match, it stays as it is."""
        whole = "".join(text for _, text in field)
        if "\0" in whole or not any(kind != "quoted" and re.search(r"[*?[]", text) for kind, text in field):
            return [whole]
        pattern = "".join(glob.escape(text) if kind == "quoted" else text for kind, text in field)
        found = []
        for path in glob.iglob(pattern, root_dir=self.scope.peek("PWD") or "."):  # noqa: PTH207
            check_time(self.deadline)
            found.append(path)
        return sorted(found) or [whole]

    def _parts(self, word: str, quoted: bool) -> Iterator[_Part]:
        """Expands a shell word, and yields each part's kind and text. `quoted` means inside double quotes."""
        at = 0
        while at < len(word):
            check_time(self.deadline)
            plain = _PLAIN.match(word, at)
            end = plain.end() if plain else piece_end(word, at, quoted)
            piece = word[at:end]
            at = end
            if piece == "$" and not quoted and word[at : at + 1] == '"':  # $"..." is read as "..."
                continue

            if plain or len(piece) == 1:
                yield "quoted" if quoted else "bare", piece
            elif piece[0] == "\\":
                keeps_backslash = quoted and piece[1] not in '$`"\\\n'
                if piece[1] != "\n":
                    yield "quoted", piece if keeps_backslash else piece[1]
            elif piece == '""':
                yield "quoted", ""
            elif piece[0] == '"':
                yield from self._parts(piece[1:-1], True)
            elif piece[0] == "'":
                yield "quoted", piece[1:-1]
            elif piece.startswith("$'"):
                yield "quoted", patterns.unescape(piece[2:-1])
            elif piece[0] == "`" or piece.startswith(("$(", "$[")):
                yield "quoted" if quoted else "expanded", self._computed(piece)
            else:
                yield from self._parameter(piece, quoted)

    def _computed(self, piece: str) -> str:
        """Expands arithmetic, $((...)) or $[...], or a command substitution, $(...) or `...`."""
        if piece[:3] + piece[-2:] == "$(())" or piece.startswith("$["):
            expression = piece[2:-1] if piece.startswith("$[") else piece[3:-2]
            number = self.number(expression)
            return str(number) if isinstance(number, int) else self.scope.unknown(piece, number)

        commands = re.sub(r"\\([$`\\])", r"\1", piece[1:-1]) if piece[0] == "`" else piece[2:-1]
        output = self.output_of(commands)
        return self.scope.unknown(piece) if output is None else output.rstrip("\n")

    def _parameter(self, piece: str, quoted: bool) -> Iterator[_Part]:
        """Expands a shell variable, $name or ${name...}, with any operator such as :- or %%."""
        scope = self.scope
        found = _PARAMETER.fullmatch(piece[2:-1] if piece.startswith("${") else piece[1:])
        if not found:
            yield "quoted", scope.unknown(piece)
            return

        prefix, name, subscript, sign, operand = found.groups("")
        every = next((part for part in (name, subscript) if part in ("@", "*")), "")  # if it means all items
        if prefix == "!" and not every:  # ${!name}: the value of `name` names the variable to expand
            target = scope.get(name)
            if re.fullmatch(r"\w+(\[.*\])?", target):
                yield from self._parameter("${" + target + sign + operand + "}", quoted)
            else:
                yield "quoted", scope.unknown("${ " + name + "}")
            return

        values = self._lookup(piece, name, subscript, every, keys=prefix == "!")
        if sign[-1:] in ("-", "=", "+", "?"):
            absent = not values or (sign[0] == ":" and not scope.without_unset(" ".join(values)))
            if sign[-1] == ("-" if absent else "+"):
                yield from self._operand_parts(operand, quoted)
                return
            if absent:
                values = self._when_absent(name, sign[-1], operand, quoted)
        elif prefix == "#" and every:
            values = [self._count(piece, values)]
            every = ""
        elif prefix == "#" or sign:
            if not values and not every:
                values = [scope.unset(name)]
            values = self._changed(piece, values, sign or "length", operand, name if every else "")
        elif not values and not every and not subscript:
            values = [scope.unset(name)]

        if every == "*" and quoted:
            values = [scope.get("IFS", " ")[:1].join(values)]
        if not values and every != "@":
            values = [""]
        for index, value in enumerate(values):
            if index:
                yield "break", " "
            yield "quoted" if quoted else "expanded", value

    def _operand_parts(self, operand: str, quoted: bool) -> Iterator[_Part]:
        """Expands the WORD of ${name:-WORD} or ${name:+WORD}, which replaces the variable's value."""
        if quoted:
            yield "quoted", ""
        for kind, text in self._parts(self._operand(operand, quoted), quoted):
            yield "expanded" if kind == "bare" else kind, text

    def _when_absent(self, name: str, sign: str, operand: str, quoted: bool) -> list[str]:
        """Returns the values of ${name:=WORD}, ${name:?WORD} or ${name:+WORD} if the variable has none."""
        scope = self.scope
        if sign == "=":
            with scope.assigning(name):
                scope.set(name, self.value(self._operand(operand, quoted), quoted))
            return [scope.get(name)]
        if sign == "?":
            self.variables[name] = [scope.unset(name, required=True)]
            return self.variables[name]
        return []

    def _lookup(self, piece: str, name: str, subscript: str, every: str, keys: bool) -> list[str]:
        """Returns a shell variable's value as a list, which is empty if the variable is unset.

        With `every`, that is all the items of an array, or all its `keys`.
        """
        scope = self.scope
        if name == "#":
            return [str(len(scope.items("@")))]
        items = scope.items("@" if name == "*" else name)
        if every:
            return [*items] if keys else [*items.values()]
        key = self.key(name, subscript) if subscript else "0"
        if scope.unknowns(key) or (key not in items and scope.unknowns("".join(items.values()))):
            return [scope.unknown(piece, key, *items.values())]
        return [items[key]] if key in items else []

    def _count(self, piece: str, values: list[str]) -> str:
        """Returns the length of a shell array. It is unknown if an item is, as that could be many words."""
        vague = [value for value in values if len(value) == 1 and self.scope.unknowns(value)]
        return self.scope.unknown(piece, *vague) if vague else str(len(values))

    @staticmethod
    def _operand(word: str, quoted: bool) -> str:
        """Removes the quotes from WORD in "${name:-"WORD"}", since they change nothing there."""
        return "".join(split(word, '"', quoted=True)) if quoted else word

    def _changed(self, piece: str, values: list[str], sign: str, operand: str, array: str) -> list[str]:
        """Applies an operator of ${name...}, such as %% or //, to each value of a shell variable.

        `array` is the variable's name if `values` are all the items of an array, and otherwise "".
        """
        scope = self.scope
        if sign == ":":
            return self._sliced(piece, values, operand, array)

        old, *rest = split(operand, "/") if sign[0] == "/" else [operand]
        pattern = self.pattern(old)
        new_parts = list(self._parts("/".join(rest), False))

        def replacement(match: str) -> str:
            return "".join(text if kind == "quoted" else text.replace("&", match) for kind, text in new_parts)

        def change(value: str) -> str:
            if scope.unknowns(value + pattern) or (sign == "@" and operand not in parameters.TRANSFORMS):
                return scope.unknown(piece, value, pattern)
            if sign == "length":
                return str(len(value))
            if sign == "@":
                return parameters.TRANSFORMS[operand](value)
            if sign[0] == "/":
                return parameters.substitute(value, sign, pattern, replacement)
            if sign[0] in "#%":
                return parameters.remove(value, sign, pattern)
            return parameters.recase(value, sign, pattern)

        return [change(value) for value in values]

    def _sliced(self, piece: str, values: list[str], operand: str, array: str) -> list[str]:
        """Expands ${name:OFFSET:LENGTH}, which is a substring or a range of an array's items."""
        scope = self.scope
        numbers = [self.number(part) for part in split(operand, ":")[:2]]
        known = [number for number in numbers if isinstance(number, int)]
        if known != numbers or (not array and scope.unknowns(values[0])):
            return [scope.unknown(piece, *values, *map(str, numbers))]

        if array in ("@", "*"):  # positional parameters are counted from $0
            values = [scope.get("0"), *values]
        if array:
            return values[parameters.span(len(values), *known)]
        text = values[0]
        return [text[parameters.span(len(text), *known)]]


def separator_pattern(separators: str) -> str:
    """Returns a regular expression for the gap between two fields, given the value of the shell's IFS."""
    blanks = "".join(character for character in separators if character in " \t\n")
    others = re.escape("".join(character for character in separators if character not in blanks))

    alternatives = []
    if others:
        padding = f"[{blanks}]*" if blanks else ""
        alternatives.append(f"{padding}[{others}]{padding}")
    if blanks:
        alternatives.append(f"[{blanks}]+")
    return "|".join(alternatives) or "(?!)"  # an empty IFS matches nowhere
