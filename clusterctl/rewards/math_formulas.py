"""Compares two formulas with math-verify, and checks the cases in which that is too lenient."""

import threading
from collections.abc import Iterator
from typing import Any

TINY = 1e-3  # math-verify rounds to 6 decimals, which leaves a smaller number under 4 digits
TINY_ERROR = 1e-4  # relative, where a tiny number is written with decimals
EXACT_ERROR = 1e-50  # relative, where neither is


def equal(expected: str, given: str, seconds: int) -> bool:
    """Returns whether two formulas in LaTeX are equal. Each step of the comparison may take `seconds`."""
    # These import SymPy, which takes a second.
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # math-verify's timeout is an alarm signal, which only the main thread can have.
    limit = seconds if threading.current_thread() is threading.main_thread() else None
    reading = NormalizationConfig(units=False, malformed_operators=True, nits=True)  # its units include `t`
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=reading)]

    def read(text: str) -> Any:
        return parse(rf"\boxed{{{text}}}", config, extraction_mode="first_match", parsing_timeout=limit)

    expected_readings = read(expected)
    given_readings = read(given)
    if not verify(expected_readings, given_readings, timeout_seconds=limit):
        return False
    try:
        return timeout(limit)(_really_equal)(expected_readings[0], given_readings[0])
    except TimeoutException:
        return False


def _really_equal(expected: Any, given: Any) -> bool:
    """Checks two values that math-verify calls equal, as it does any tiny numbers, or a pair and a set."""
    from sympy import Float
    from sympy.core.relational import Relational

    if isinstance(expected, str) or isinstance(given, str):
        return True
    if _are_set_and_sequence(expected, given) or _are_set_and_sequence(given, expected):
        return False
    try:
        expected_numbers = list(_numbers(expected))
        given_numbers = list(_numbers(given))
    except (ArithmeticError, TypeError, ValueError, AttributeError):  # there is no value to check
        return True

    is_rounded = expected.has(Float) or given.has(Float)
    # Equal relations, such as x = 2y and x - 2y = 0, need not hold the same numbers.
    only_tiny = is_rounded or expected.has(Relational) or given.has(Relational)

    for numbers, others in ((expected_numbers, given_numbers), (given_numbers, expected_numbers)):
        for number in numbers:
            if only_tiny and not 0 < abs(number) < TINY:
                continue
            if not any(_is_close(number, other, is_rounded) for other in others):
                return False
    return True


def _are_set_and_sequence(first: Any, second: Any) -> bool:
    from sympy import FiniteSet, Interval, Tuple

    return isinstance(first, FiniteSet) and isinstance(second, Tuple | Interval)


def _is_close(number: Any, other: Any, is_rounded: bool) -> bool:
    if number.is_Rational and other.is_Rational and not is_rounded:
        return number == other
    relative_error = TINY_ERROR if is_rounded else EXACT_ERROR
    return abs(number - other) <= abs(number) * relative_error


def _numbers(value: Any) -> Iterator[Any]:
    """Yields the numbers in a set, a matrix or a relation. Each variable takes an arbitrary value."""
    from sympy import Expr, MatrixBase, Rational

    if isinstance(value, MatrixBase) or not isinstance(value, Expr):
        parts = value if isinstance(value, MatrixBase) else value.args
        for part in parts:
            yield from _numbers(part)
        return

    point = {}
    for symbol in value.free_symbols:  # the value follows from the name, so both formulas get the same
        name = str(symbol).lower()
        point[symbol] = Rational(sum(name.encode()), 71)
    number = value.doit().subs(point).doit()
    if not number.is_number:
        raise ValueError(value)
    if number.is_finite:
        yield number if number.is_Rational else number.evalf(60, strict=True)
