"""Bash's arithmetic: C's operators, on integers of 64 bits."""

import operator
import re
from collections.abc import Callable

from clusterctl.control.convert.scripts.bash.scope import Scope

_TOKEN = re.compile(r"\d+#\w+|\w+(?:\[[^\]]*\])?|\+\+|--|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S")
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %", "**"]
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise ValueError(b)
    return pow(a, b, 1 << 64)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "||": lambda a, b: bool(a or b),
    "&&": lambda a, b: bool(a and b),
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "<<": lambda a, b: a << b % 64,
    ">>": lambda a, b: a >> b % 64,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda a, b: a - b * _divide(a, b),
    "**": _power,
}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "!": operator.not_, "~": operator.inv}


def evaluate(text: str, scope: Scope, unset_is_zero: bool = False) -> int | str:
    """Returns the number; or else a text with the unknown values that it needs, empty after an error."""
    expression = _Expression(scope, unset_is_zero)
    try:
        value = expression.value(text)
    except (ValueError, IndexError, ZeroDivisionError, RecursionError):
        return expression.unknown
    return expression.unknown or value


class _Expression:
    def __init__(self, scope: Scope, unset_is_zero: bool) -> None:
        self.scope = scope
        self.unset_is_zero = unset_is_zero
        self.tokens: list[str] = []  # in reverse
        self.unknown = ""
        self.skipping = False  # in the side of && || or ?: that does not count

    def value(self, text: str) -> int:
        text = self.scope.without_unset(text) if self.unset_is_zero else text
        if self.scope.unknowns(text):
            self.unknown += "" if self.skipping else text
            return 1
        outer = self.tokens
        self.tokens = _TOKEN.findall(text)[::-1]
        value = self._sequence() if self.tokens else 0
        if self.tokens:
            raise ValueError(text)
        self.tokens = outer
        return value

    def _take(self, *signs: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in signs else ""

    def _sequence(self) -> int:
        value = self._assignment()
        while self._take(","):
            value = self._assignment()
        return value

    def _assignment(self) -> int:
        sign = "".join(self.tokens[-2:-1])
        if re.fullmatch(r"(<<|>>|[-+*/%&|^])?=", sign):
            name = self.tokens.pop()
            _ = self.tokens.pop()
            value = self._assignment()
            return self._store(
                name, self._apply(sign[:-1], self._load(name, True), value) if sign[1:] else value
            )
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        yes = self._only_if(bool(condition), self._sequence)
        if not self._take(":"):
            raise ValueError(sign)
        no = self._only_if(not condition, self._assignment)
        return yes if condition else no

    def _only_if(self, counts: bool, parse: Callable[..., int], *arguments: int) -> int:
        before = self.skipping
        self.skipping = self.skipping or not counts
        value = parse(*arguments)
        self.skipping = before
        return value

    def _binary(self, level: int) -> int:
        left = self._unary()
        while self.tokens and _PRECEDENCE.get(self.tokens[-1], -1) >= level:
            sign = self.tokens.pop()
            counts = sign != ("||" if left else "&&")
            left = self._apply(
                sign, left, self._only_if(counts, self._binary, _PRECEDENCE[sign] + (sign != "**"))
            )
        return left

    def _apply(self, sign: str, a: int, b: int) -> int:
        return 0 if self.skipping else (_BINARY[sign](a, b) + (1 << 63)) % (1 << 64) - (1 << 63)

    def _unary(self) -> int:
        token = self.tokens.pop()
        if token in _UNARY:
            return int(_UNARY[token](self._unary()))
        if token in ("++", "--"):
            name = self.tokens.pop()
            return self._store(name, self._apply(token[0], self._load(name, True), 1))
        if token == "(":
            value = self._sequence()
            if not self._take(")"):
                raise ValueError(token)
            return value
        if token[0].isdigit():
            if self._take("--", "++"):  # as in 1--2
                self.tokens.append("+")
            base, _, digits = token.rpartition("#")
            return int(
                digits, int(base) if base else 16 if "x" in token.lower() else 8 if token[0] == "0" else 10
            )
        step = self._take("++", "--")
        value = self._load(token, bool(step))
        if step:
            self._store(token, self._apply(step[0], value, 1))
        return value

    def _place(self, token: str) -> tuple[str, str]:
        name, _, key = token.removesuffix("]").partition("[")
        if not name.isidentifier():
            raise ValueError(token)
        return name, key if name in self.scope.maps else str(self.value(key))

    def _load(self, token: str, counter: bool) -> int:
        name, key = self._place(token)
        items = self.scope.items(name)
        if key not in items and not (counter or self.skipping or name == self.scope.target):
            return self.value(self.scope.unset(name))
        return self.value(items.get(key, ""))

    def _store(self, token: str, value: int) -> int:
        name, key = self._place(token)
        if not self.skipping:
            self.scope.set(
                name, self.scope.unknown(f"${name}", self.unknown) if self.unknown else str(value), key
            )
        return value
