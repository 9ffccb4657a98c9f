"""Evaluates bash arithmetic, as in $((...)): C's operators on 64-bit integers."""

import operator
import re
from collections.abc import Callable

from clusterctl.control.convert.scripts.bash.scope import Scope

_TOKEN = re.compile(r"\d+#\w+|\w+(?:\[[^\]]*\])?|\+\+|--|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S")
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %", "**"]
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}


def _divide(a: int, b: int) -> int:
    """Divides integers as C does, rounding towards zero."""
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient


def _literal(token: str) -> int:
    """Parses a number as bash writes it: 12, 0x1f, 017 (octal) or BASE#DIGITS."""
    base, _, digits = token.rpartition("#")
    if base:
        return int(digits, int(base))
    if "x" in token.lower():
        return int(digits, 16)
    return int(digits, 8 if token[0] == "0" else 10)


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
    """Evaluates a bash arithmetic expression, and returns the number.

    If the result cannot be computed, returns a string instead: the text with the unknown values that it
    depends on, or "" if the expression is invalid.
    """
    expression = _Expression(scope, unset_is_zero)
    try:
        value = expression.value(text)
    except (ValueError, IndexError, ZeroDivisionError, RecursionError):
        return expression.unknown
    return expression.unknown or value


class _Expression:
    """A recursive-descent parser that evaluates a bash arithmetic expression as it reads it."""

    def __init__(self, scope: Scope, unset_is_zero: bool) -> None:
        self.scope = scope
        self.unset_is_zero = unset_is_zero
        self.tokens: list[str] = []  # the unread tokens, with the next one last
        self.unknown = ""  # the text with unknown values that the result depends on
        self.skipping = False  # True inside an operand of &&, || or ?: that is not evaluated

    def value(self, text: str) -> int:
        """Evaluates an expression. Text with an unknown value is_needed as 1, and is added to `unknown`."""
        if self.unset_is_zero:
            text = self.scope.without_unset(text)
        if self.scope.unknowns(text):
            if not self.skipping:
                self.unknown += text
            return 1

        outer = self.tokens
        self.tokens = _TOKEN.findall(text)[::-1]
        value = self._sequence() if self.tokens else 0
        if self.tokens:
            raise ValueError(text)
        self.tokens = outer
        return value

    def _take(self, *signs: str) -> str:
        """Consumes and returns the next token if it is one of `signs`. Otherwise returns ""."""
        return self.tokens.pop() if self.tokens and self.tokens[-1] in signs else ""

    def _sequence(self) -> int:
        """Evaluates comma-separated expressions, and returns the value of the last."""
        value = self._assignment()
        while self._take(","):
            value = self._assignment()
        return value

    def _assignment(self) -> int:
        """Evaluates an assignment such as `a += 1`, a conditional `a ? b : c`, or any simpler expression."""
        sign = "".join(self.tokens[-2:-1])
        if re.fullmatch(r"(<<|>>|[-+*/%&|^])?=", sign):
            name = self.tokens.pop()
            self.tokens.pop()
            value = self._assignment()
            if sign != "=":
                value = self._apply(sign[:-1], self._load(name, is_updated=True), value)
            return self._store(name, value)

        condition = self._binary(0)
        if not self._take("?"):
            return condition
        if_true = self._only_if(bool(condition), self._sequence)
        if not self._take(":"):
            raise ValueError(sign)
        if_false = self._only_if(not condition, self._assignment)
        return if_true if condition else if_false

    def _only_if(self, is_needed: bool, parse: Callable[..., int], *arguments: int) -> int:
        """Parses an operand, but evaluates it and applies its side effects only if `is_needed`."""
        before = self.skipping
        self.skipping = self.skipping or not is_needed
        value = parse(*arguments)
        self.skipping = before
        return value

    def _binary(self, level: int) -> int:
        """Evaluates a chain of binary operators whose precedence is `level` or higher."""
        left = self._unary()
        while self.tokens and _PRECEDENCE.get(self.tokens[-1], -1) >= level:
            sign = self.tokens.pop()
            short_circuits = sign == ("||" if left else "&&")
            right_level = _PRECEDENCE[sign] if sign == "**" else _PRECEDENCE[sign] + 1  # ** groups rightwards
            right = self._only_if(not short_circuits, self._binary, right_level)
            left = self._apply(sign, left, right)
        return left

    def _apply(self, sign: str, a: int, b: int) -> int:
        """Applies a binary operator, and wraps the result around to a signed 64-bit integer."""
        if self.skipping:
            return 0
        return (_BINARY[sign](a, b) + (1 << 63)) % (1 << 64) - (1 << 63)

    def _unary(self) -> int:
        """Evaluates one operand: a number, a variable or parentheses, with any unary operators."""
        token = self.tokens.pop()
        if token in _UNARY:
            return int(_UNARY[token](self._unary()))
        if token in ("++", "--"):
            name = self.tokens.pop()
            value = self._apply(token[0], self._load(name, is_updated=True), 1)
            return self._store(name, value)
        if token == "(":
            value = self._sequence()
            if not self._take(")"):
                raise ValueError(token)
            return value
        if token[0].isdigit():
            if self._take("--", "++"):  # as in 1--2
                self.tokens.append("+")
            return _literal(token)

        step = self._take("++", "--")
        value = self._load(token, is_updated=bool(step))
        if step:
            self._store(token, self._apply(step[0], value, 1))
        return value

    def _place(self, token: str) -> tuple[str, str]:
        """Returns the variable name and the array key that a token such as `a` or `a[i+1]` refers to."""
        name, _, key = token.removesuffix("]").partition("[")
        if not name.isidentifier():
            raise ValueError(token)
        return name, key if name in self.scope.maps else str(self.value(key))

    def _load(self, token: str, is_updated: bool) -> int:
        """Returns a variable's value as a number.

        An unset variable may be unknown, since the script's caller could set it. But it counts as 0 if it
        `is_updated`, as in `i++`.
        """
        name, key = self._place(token)
        items = self.scope.items(name)
        if key not in items and not (is_updated or self.skipping or name == self.scope.target):
            return self.value(self.scope.unset(name))
        return self.value(items.get(key, ""))

    def _store(self, token: str, value: int) -> int:
        """Assigns a number to a variable, or an unknown value if the expression has met one."""
        name, key = self._place(token)
        if not self.skipping:
            text = self.scope.unknown(f"${name}", self.unknown) if self.unknown else str(value)
            self.scope.set(name, text, key)
        return value
