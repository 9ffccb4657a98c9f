"""The rule `math`: find the final answer of a text, and let math-verify say whether two are equal.

math-verify can search a text too, but it takes the 5 of "To answer this, add 5 and 13: 18", and it reads
two prices as a formula.
"""

import re
import threading
from decimal import Decimal

SECONDS = 5  # for math-verify to read or compare one formula; after that, the answer is wrong

_MINUS = r"(?:(?<![\w)])-)?"  # not the dash of "3-5"
_CURRENCY = r"(?:\\?[$€£¥₹] ?)?"
_SEPARATOR = r"(?:,\\!|\{,\}|\\,|[,\u00a0\u2009\u202f])"
_NUMBER = rf"(?:[1-9]\d{{0,2}}(?:{_SEPARATOR}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_FORMULA = r"\$\$[^$]+\$\$|(?<![\\\w])\$(?!\s)[^$\n]*[^\s$=+*/(\\-]\$(?!\d)|\\\(.+?\\\)|\\\[(?s:.+?)\\\]"
_FRACTION = r"-?\d*\\[dt]?frac\{[^{}]+\}\{[^{}]+\}|" + _MINUS + r"(?:\d+ )?\d+/\d+(?![.,]?\d)"
_POWER = r"(?<![a-zA-Z])(?:cm|km|mm|ft|in|m)\^\d"  # a unit, so its digit is no answer
_AMOUNT = rf"{_MINUS}{_CURRENCY}{_MINUS}(?:{_NUMBER})(?:[eE][-+]?\d{{1,3}}\b)?(?: ?\\?%)?"
_QUANTITY = re.compile(rf"(?P<formula>{_FORMULA})|{_POWER}|(?P<number>{_FRACTION}|{_AMOUNT})")

_SCALES = r"(?:pi|hundred|thousand|[mb]illion|and|or|to)\b"  # words that change the number before them
_UNIT = rf"(?:(?: +|\\ )(?!{_SCALES})[^\W\d]{{2,}}|\s*\\(?:text|mathrm)\{{ *(?!{_SCALES})[^\d{{}}]*\}})*"
_PLAIN = re.compile(rf"(?P<sign>-?){_CURRENCY}(?P<inner>-?)(?P<digits>{_NUMBER}){_UNIT}\.?")

_HASHES = re.compile(r"####(?!#)\s*(.+)")
_HEADING = re.compile(r"\W*(?:\d+[.):] +\D|[^\W\d]{2})")  # Markdown's "#### Step 2" and "#### 2. Add"
_ANNOUNCED = re.compile(r"answer(?: is|\**:)[\s:*]*(.+?)(?:\.\s|$)", re.IGNORECASE | re.MULTILINE)


def math_reward(prompt: str, response: str, answer: str | None) -> float:
    """1.0 if the response's final answer equals `answer`, else 0.0."""
    if answer is None:
        return 0.0
    expected, given = _expected(_tidy(str(answer))), _given(_tidy(response))
    return float(bool(expected and given) and _equal(expected, given))


def _tidy(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-").strip()


def _expected(answer: str) -> str:
    """An answer column holds the bare answer, or a worked solution that marks it."""
    marked = _HASHES.findall(answer)
    return _unwrapped(marked[-1] if marked else _boxed(answer) or answer)


def _given(response: str) -> str:
    """The last box, else the last `####` line, else what follows "answer is", else the last quantity."""
    if boxed := _boxed(response):
        return boxed
    marked = [line for line in _HASHES.findall(response) if not _HEADING.match(line)]
    lines = marked or _ANNOUNCED.findall(response)
    if lines and (found := _quantities(lines[-1].rpartition("=")[2]) or _quantities(lines[-1])):
        return found[0]
    if found := _quantities(response):
        return found[-1]
    return _unwrapped((_HASHES.findall(response) or lines or [response])[-1])


def _boxed(text: str) -> str | None:
    """What the last closed \\boxed{} that is not empty holds."""
    for box in reversed(list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))):
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                if content := text[box.end() : brace.start()].strip():
                    return content
                break
    return None


def _quantities(text: str) -> list[str]:
    """The numbers of a text, and its formulas that are more than a variable."""
    found = (match["formula"] or match["number"] or "" for match in _QUANTITY.finditer(text))
    return [bare for bare in map(_unwrapped, found) if re.search(r"[\d\\]", bare)]


def _unwrapped(text: str) -> str:
    text = text.strip().removesuffix(".").strip("* ")
    if re.fullmatch(_FORMULA, text):
        return (text.strip("$") if text.startswith("$") else text[2:-2]).strip()
    return text


def _plain(text: str) -> Decimal | None:
    """The value of "$1,200.50" or "18 eggs"; None for anything that needs math-verify."""
    match = _PLAIN.fullmatch(text)
    if match is None:
        return None
    return Decimal((match["sign"] or match["inner"]) + re.sub(_SEPARATOR, "", match["digits"]))


def _equal(expected: str, given: str) -> bool:
    if expected.casefold() == given.casefold():
        return True
    left, right = _plain(expected), _plain(given)
    if left is not None and right is not None:
        return left == right

    from math_verify import parse, verify  # brings SymPy, which takes a second

    # Its deadline is an alarm signal, which only the main thread can have.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    one, other = (
        parse(rf"\boxed{{{_latex(text) if value is None else f'{value:f}'}}}", parsing_timeout=seconds)
        for text, value in ((expected, left), (given, right))
    )
    return verify(one, other, timeout_seconds=seconds)


def _latex(text: str) -> str:
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    return re.sub(r"(?<=\d)[eE]\+?(-?\d+)$", r"\\times 10^{\1}", text)
