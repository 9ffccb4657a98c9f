"""Expands a shell word as bash does. What only a running shell could know is marked as unknown."""

import glob
import math
import re
from collections.abc import Callable, Iterator

from clusterctl.control.convert.scripts.bash import arithmetic, parameters, patterns
from clusterctl.control.convert.scripts.bash.scope import MAX_LENGTH, Scope, Variables
from clusterctl.control.convert.scripts.syntax import Malformed, check_time, piece_end, split

# Bare text may be a pattern, and the result of an expansion is also split. A break ends an argument.
_Part = tuple[str, str]  # bare, quoted, expanded or break; and the text
_PLAIN = re.compile(r"""[^$`"'\\]+""")
_PARAMETER = re.compile(
    r"([#!](?=[\w@*]))?(\w+|[@*#?])(?:\[((?:[^\[\]]|\[[^\]]*\])+)\])?"
    r"(?:(:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@])(.*))?",
    re.DOTALL,
)


class Expander:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.scope = Scope(variables)
        self.deadline = math.inf  # by time.thread_time()
        self.output_of: Callable[[str], str | None] = lambda commands: None  # for $(...)

    def fields(self, word: str) -> list[str]:
        """Returns the arguments that a word becomes."""
        return [self.scope.shown(field) for field in self.arguments(word)]

    def text(self, word: str, quoted: bool = False) -> str:
        return self.scope.shown(self.value(word, quoted))

    def arguments(self, word: str) -> list[str]:
        """As `fields`, with the marks of what is unknown."""
        words = patterns.braces(word, piece_end)
        return [path for one in words for field in self._split(one) for path in self._paths(field)]

    def value(self, word: str, quoted: bool = False) -> str:
        """As `text`, with the marks of what is unknown."""
        text = "".join(text for _, text in self._parts(word, quoted))
        if len(text) > MAX_LENGTH:
            raise Malformed("a value grows beyond 1 MiB")
        return text

    def pattern(self, word: str) -> str:
        """Expands a pattern or a regular expression, with a backslash before what was quoted."""
        return "".join(
            re.escape(text) if kind == "quoted" else text for kind, text in self._parts(word, False)
        )

    def number(self, word: str, unset_is_zero: bool = False) -> int | str:
        return arithmetic.evaluate(self.value(word), self.scope, unset_is_zero)

    def key(self, name: str, subscript: str) -> str:
        """The key of an array's item. It holds a mark if it is not known."""
        if name in self.scope.maps:
            return self.value(subscript)
        index = self.number(subscript)
        if isinstance(index, str):
            return self.scope.unknown(subscript, index)
        return str(index if index >= 0 else index + self.next_index(self.scope.items(name)))

    @staticmethod
    def next_index(items: dict[str, str]) -> int:
        return max((int(key) + 1 for key in items if key.isdecimal()), default=0)

    def _split(self, word: str) -> Iterator[list[_Part]]:
        field: list[_Part] = []
        for kind, text in self._parts(word, False):
            separators = self.scope.get("IFS", " \t\n")
            if kind == "break":
                yield from [field] if field else []
                field = []
            elif kind != "expanded" or not separators:
                field += [(kind, text)] if text or kind == "quoted" else []
            else:
                for at, piece in enumerate(re.split(f"({separator_pattern(separators)})", text)):
                    if at % 2 and (field or piece.strip()):
                        yield field
                        field = []
                    elif piece and not at % 2:
                        field.append((kind, piece))
        yield from [field] if field else []

    def _paths(self, field: list[_Part]) -> list[str]:
        """A pattern that matches no file here stays as it is."""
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
        at = 0
        while at < len(word):
            check_time(self.deadline)
            plain = _PLAIN.match(word, at)
            end = plain.end() if plain else piece_end(word, at, quoted)
            piece = word[at:end]
            at = end
            if piece == "$" and not quoted and word[at : at + 1] == '"':  # a text to translate
                continue
            if plain or len(piece) == 1:
                yield "quoted" if quoted else "bare", piece
            elif piece[0] == "\\":
                kept = quoted and piece[1] not in '$`"\\\n'
                yield from [("quoted", piece if kept else piece[1])] if piece[1] != "\n" else []
            elif piece[0] == '"':
                yield from self._parts(piece[1:-1], True) if piece != '""' else [("quoted", "")]
            elif piece[0] == "'":
                yield "quoted", piece[1:-1]
            elif piece.startswith("$'"):
                yield "quoted", patterns.unescape(piece[2:-1])
            elif piece[0] == "`" or piece.startswith(("$(", "$[")):
                yield "quoted" if quoted else "expanded", self._computed(piece)
            else:
                yield from self._parameter(piece, quoted)

    def _computed(self, piece: str) -> str:
        if piece[:3] + piece[-2:] == "$(())" or piece.startswith("$["):
            number = self.number(piece[2:-1] if piece[1] == "[" else piece[3:-2])
            return str(number) if isinstance(number, int) else self.scope.unknown(piece, number)
        output = self.output_of(re.sub(r"\\([$`\\])", r"\1", piece[1:-1]) if piece[0] == "`" else piece[2:-1])
        return self.scope.unknown(piece) if output is None else output.rstrip("\n")

    def _parameter(self, piece: str, quoted: bool) -> Iterator[_Part]:
        scope = self.scope
        kind = "quoted" if quoted else "expanded"
        found = _PARAMETER.fullmatch(piece[2:-1] if piece.startswith("${") else piece[1:])
        if not found:
            yield "quoted", scope.unknown(piece)
            return
        prefix, name, subscript, sign, operand = found.groups("")
        every = name if name in ("@", "*") else subscript if subscript in ("@", "*") else ""
        if prefix == "!" and not every:
            target = scope.get(name)
            known = re.fullmatch(r"\w+(\[.*\])?", target)
            yield from self._parameter(f"${{{target}{sign}{operand}}}" if known else f"${{ {name}}}", quoted)
            return
        values = self._lookup(piece, name, subscript, every, keys=prefix == "!")
        if sign[-1:] in ("-", "=", "+", "?"):
            absent = not values or (sign[0] == ":" and not scope.without_unset(" ".join(values)))
            if sign[-1] == "=" and absent:
                scope.target, outer = name, scope.target
                scope.set(name, self.value(self._operand(operand, quoted), quoted))
                scope.target, values = outer, [scope.get(name)]
            elif sign[-1] == "?" and absent:
                values = self.variables[name] = [scope.unset(name, required=True)]
            elif sign[-1] == "+" and absent:
                values = []
            elif sign[-1] == "+" or (sign[-1] == "-" and absent):
                yield from [("quoted", "")] if quoted else []
                for inner, text in self._parts(self._operand(operand, quoted), quoted):
                    yield "expanded" if inner == "bare" else inner, text
                return
        elif prefix == "#" and every:
            values = [self._count(piece, values)]
            every = ""
        elif prefix == "#" or sign:
            values = values or ([] if every else [scope.unset(name)])
            values = self._changed(piece, values, sign or "length", operand, name if every else "")
        elif not values and not every and not subscript:
            values = [scope.unset(name)]
        if every == "*" and quoted:
            values = [scope.get("IFS", " ")[:1].join(values)]
        for at, value in enumerate(values or ([] if every == "@" else [""])):
            yield from [("break", " ")] if at else []
            yield kind, value

    def _lookup(self, piece: str, name: str, subscript: str, every: str, keys: bool) -> list[str]:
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
        """An unknown item may have been any number of words."""
        vague = [value for value in values if len(value) == 1 and self.scope.unknowns(value)]
        return self.scope.unknown(piece, *vague) if vague else str(len(values))

    @staticmethod
    def _operand(word: str, quoted: bool) -> str:
        """Inside double quotes, a default's own double quotes change nothing."""
        return "".join(split(word, '"', quoted=True)) if quoted else word

    def _changed(self, piece: str, values: list[str], sign: str, operand: str, array: str) -> list[str]:
        scope = self.scope
        if sign == ":":
            numbers = [self.number(part) for part in split(operand, ":")[:2]]
            known = [number for number in numbers if isinstance(number, int)]
            if known != numbers or (not array and scope.unknowns(values[0])):
                return [scope.unknown(piece, *values, *map(str, numbers))]
            values = [scope.get("0"), *values] if array in ("@", "*") else values
            if array:
                return values[parameters.span(len(values), *known)]
            return [values[0][parameters.span(len(values[0]), *known)]]
        old, *rest = split(operand, "/") if sign[0] == "/" else [operand]
        pattern, new = self.pattern(old), list(self._parts("/".join(rest), False))

        def replacement(match: str) -> str:
            return "".join(text if kind == "quoted" else text.replace("&", match) for kind, text in new)

        def change(value: str) -> str:
            if scope.unknowns(value + pattern) or (sign == "@" and operand not in parameters.TRANSFORMS):
                return scope.unknown(piece, value, pattern)
            if sign in ("length", "@"):
                return parameters.TRANSFORMS[operand](value) if sign == "@" else str(len(value))
            if sign[0] == "/":
                return parameters.substitute(value, sign, pattern, replacement)
            return (parameters.remove if sign[0] in "#%" else parameters.recase)(value, sign, pattern)

        return [change(value) for value in values]


def separator_pattern(separators: str) -> str:
    """What lies between two fields, for this IFS."""
    blank = "".join(c for c in separators if c in " \t\n")
    others = re.escape("".join(c for c in separators if c not in blank))
    around = f"[{blank}]*" if blank else ""
    return "|".join([f"{around}[{others}]{around}"] * bool(others) + [f"[{blank}]+"] * bool(blank)) or "(?!)"
