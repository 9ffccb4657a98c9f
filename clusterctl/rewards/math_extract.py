"""Finds the final answer of a text.

math-verify can search a text too, but it takes the 5 of "To answer this, add 5 and 13: 18", and it reads
two prices as a formula.
"""

import re

from clusterctl.rewards import math_number
from clusterctl.rewards.math_arithmetic import CALL, LINK, is_calculation, with_result
from clusterctl.rewards.math_notation import (
    CURRENCY,
    EVASION,
    FORMULA,
    FRACTIONS,
    FUNCTIONS,
    NUMBER,
    SCALES,
    TEXT,
    UNITS,
    is_product,
    tidy,
)
from clusterctl.rewards.math_thinking import after_thinking

_MINUS = r"(?:(?<![\w)])-)?"  # not the dash of "3-5"
_FRACTION = rf"{_MINUS}(?:{CURRENCY})?(?:\d+ )?\d+/\d+(?![.,]?\d)"
_AMOUNT = rf"{_MINUS}(?:{CURRENCY})?{_MINUS}(?:{NUMBER})(?:[eE][-+]?\d{{1,3}}\b)?(?: ?\\?%)?"
_LAST_QUANTITY = re.compile(rf"(?:{_FRACTION}|{_AMOUNT})(?=(?P<rest>\D*)$)")
# What a last number cannot be taken out of: LaTeX, a power, a base, a product, a time or a pair.
_SYMBOLIC = re.compile(
    rf"{FORMULA}|\\[a-zA-Z]|[\^_]|\b(?:{FUNCTIONS})\b|\d(?![mgL]\b)[a-zA-Z]\b"
    r"|\d:\d|[(\[]-?[\d.]+, *-?[\d.]+[)\]]$"
)

_HASHES = re.compile(r"####(?!#)\s*(.+)")
_HEADING = re.compile(r"[^\w\\]*(?:\d+[.):] +\D|[^\W\d]{2})")  # Markdown's "#### Step 2" and "#### 2. Add"
_TAGGED = re.compile(r"(?is)(?:<answer>|^)((?:(?!</?answer>).)*)</answer>")  # a prompt may have opened it
_ANNOUNCEMENT = re.compile(r"(?i)answer(?: is\b|\*?\s*:)[\s:*]*")
_WHOLE = rf"{FORMULA}|\\begin\{{(?s:.{{1,1000}}?)\\end\{{\w+\}}|{TEXT}"  # no line or word ends within these
_SENTENCE = re.compile(rf"(?:[A-J]\. (?=[-\d$\\]))?(?:{_WHOLE}|(?!\.\s|</\w+>).)*")
_ASIDE = re.compile(r"(?<=\S)[ ,(]+(?:because|since|which|where|as|so)\b.*|(?<=\d) \([^a-zA-Z\\()]*\)\.?$")
_CHOICE = re.compile(r"(?i:option |choice )?(?:\([A-J]\)|[A-J][.):])\s|(?i:option|choice) \(?[A-J]\b")
_TOKEN = re.compile(
    rf"{_WHOLE}|{LINK}|{CALL}|\\[a-zA-Z]+|(?P<word>[^\W\d_]+(?:['\u2019][a-z]+)?|\n|\.\s|[?;\u3002])|."
)
_OPERATOR = r"(?:[+=^_/{}]| - )"
_JOINS = r"(?:and|or|to)"
_PUNCTUATION = ' \t\r,.:;*"([/-\u2013\u2014'


def expected_answer(cell: str) -> str:
    """Return the answer that stands alone, or is marked in a worked solution."""
    cell = tidy(after_thinking(cell))
    marked = _HASHES.findall(cell)
    if marked:
        return marked[-1].strip()
    boxed = _boxed(cell)
    if boxed:
        return boxed
    tagged = _TAGGED.findall(cell)
    if tagged:
        return tagged[-1].strip()
    return final_answer(cell, cell, finished=True) if _ANNOUNCEMENT.search(cell) else cell.strip()


def final_answer(response: str, expected: str, finished: bool) -> str:
    """Return the last `<answer>`, box, `####` line, "answer is" or quantity, in that order.

    Only what follows the thinking is read. A response that was cut off has an answer only where one is
    marked and is surely whole. `expected` tells what kind of answer to look for; its value plays no part.
    """
    reply = after_thinking(response)
    text = tidy(reply)
    tags = [tag for tag in _TAGGED.finditer(text) if tag[1].strip()]
    if tags and not _boxed(text[tags[-1].end() :]):
        text = tags[-1][1].strip()
    boxed = _boxed(text)
    if boxed:
        return boxed
    text = _without_other_tags(text)
    if not (finished or tags):
        return _in_ended_lines(reply, expected)
    marked = _marked_line(text)
    if marked:
        line, text = marked
    elif _sentence(text) == text.removesuffix(".") and (tags or _CHOICE.match(text) or _is_formula(text)):
        line = text
    else:
        return _last_quantity(text) or (_HASHES.findall(text) or [text])[-1]
    line = _without_aside(line, expected)
    expects_number = bool(re.search(r"\d", expected))
    return _stated(line) or (expects_number and _last_quantity(text)) or line


def _without_other_tags(text: str) -> str:
    """Remove tags such as Granite's <response>, whose slash and brackets would be read as a formula."""
    names = "|".join({*re.findall(r"</([A-Za-z_]{3,})>", text)})
    return re.sub(rf"</?(?:{names})>", "\n", text).strip() if names else text


def _marked_line(text: str) -> tuple[str, str] | None:
    """Return the sentence after the last `####` or "answer is", and where to look if it has no number."""
    marked = [line for line in _HASHES.findall(text) if not _HEADING.match(line)]
    if marked:
        return _sentence(marked[-1]), text
    announcements = [*_ANNOUNCEMENT.finditer(text)]
    if not announcements:
        return None
    last = announcements[-1]
    rest = text[last.end() :]
    if ":" in last[0]:
        return _sentence(rest), rest
    line = _sentence(rest).removesuffix("!")
    return line, rest if len(line) == 1 else text


def _in_ended_lines(reply: str, expected: str) -> str:
    """Return the marked answer of a reply that was cut off, unless the cut is in it: 12 may begin 125."""
    ended, _, cut = reply.rpartition("\n")
    if _marked_line(tidy(cut)):
        return ""
    text = tidy(ended)
    marked = _marked_line(text)
    if not marked:
        return (_HASHES.findall(text) or [""])[-1]
    line = _without_aside(marked[0], expected)
    return _stated(line) or line


def _without_aside(line: str, expected: str) -> str:
    """Remove the reason that follows an answer. Where a plain number is expected, a result is no aside."""
    if math_number.read(expected):
        line = with_result(line)
    return _ASIDE.sub("", line).strip()


def _boxed(text: str) -> str | None:
    """Return the content of the last \\boxed{} that is closed and not empty."""
    for box in reversed(list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))):
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                content = text[box.end() : brace.start()].strip()
                if content:
                    return content
                break
    return None


def _sentence(text: str) -> str:
    found = _SENTENCE.match(text)
    return found[0].strip().removesuffix(".") if found else ""


def _is_formula(text: str) -> bool:
    return _formulas(text) == [text.removesuffix(".")] and "<<" not in text


def _stated(line: str) -> str | None:
    """Return the answer in a line that gives one: the result of its calculation, or its first formula."""
    formulas = _formulas(line)
    hedges = len(formulas) > 1 and re.search(r"\bor\b", line)
    if hedges or EVASION.search(line) or _CHOICE.match(line):
        return line
    return next(iter([formula for formula in formulas if "=" in formula][-1:] or formulas), None)


def _last_quantity(text: str) -> str | None:
    """Return the last number, or the whole formula or calculation that it is a part of."""
    if re.search(r"\d[^\d.!?\n]*\?\D*$", text):  # it is in a question
        return None
    for stretch in reversed(_formulas(text)):
        formula = stretch
        if "$" not in stretch and not re.search(CALL, stretch.rpartition("=")[2]):
            formula = re.split(r">>|[:,] (?![^()]*[)\]])| and | or ", stretch)[-1]
        if not re.search(r"[\d\\]", formula):
            continue
        result = re.split(r"=|>>|[:,] (?=\$)| (?:and|or|to) (?=\$)", formula)[-1]
        delimited = [found[0] for found in re.finditer(FORMULA, formula) if formula.endswith(found[0])]
        if delimited:
            return delimited[0]
        last = _LAST_QUANTITY.search(formula)
        if not last or _SYMBOLIC.search(formula) or is_calculation(result):
            return formula
        return last[0] + re.sub(r"^[mgL]\b|[)\]}!\"']", "", last["rest"])
    return None


def _formulas(text: str) -> list[str]:
    """Return the stretches of mathematics between a text's words, each with its unit."""
    stretches = [""]
    for token in _TOKEN.finditer(text):
        if token["word"] and not _belongs(token, stretches[-1]):
            stretches.append("")
        else:
            stretches[-1] += token[0]
    return [found for found in map(_trimmed, stretches) if re.search(r"[\d\\+^=]|\w ?[-/] ?\w|\bpi\b", found)]


def _belongs(token: re.Match[str], before: str) -> bool:
    """Whether a word is part of the mathematics `before` it, or begins some."""
    word = token[0]
    after = token.string[token.end() : token.end() + 4]
    if re.fullmatch(FUNCTIONS, word) or (word == ";" and before.strip()):
        return True
    if not re.fullmatch(r"[a-zA-Z\u0370-\u03ff]+", word):
        return False
    if len(word) == 1:
        return not (
            word in "aAI" and re.match(r" [a-z]{2}", after) and not re.search(r"(?:\d|[+=-] ?)$", before[-2:])
        )
    if re.search(r"[\d\\]", before) and (
        word.lower() in {*UNITS, *SCALES, "percent", "base", "squared", "cubed"} - {"in"}
        or re.fullmatch(FRACTIONS, word)
        or re.fullmatch(_JOINS, word)
        or is_product(word)
    ):
        return True
    touches = re.search(rf"(?:{_OPERATOR} ?|\d)$", before[-4:]) or re.match(rf" ?{_OPERATOR}", after)
    return len(word) <= 3 and word != "the" and bool(touches)


def _trimmed(stretch: str) -> str:
    """Remove the punctuation of the sentence around it."""
    stretch = re.sub(r"^(?:[\s,:*\"')\]>\u2013\u2014]|\.(?!\d)|- )+", "", stretch)
    stretch = re.sub(rf"\b{_JOINS}$|(?<![\d)])!$", "", stretch.rstrip(_PUNCTUATION)).rstrip(_PUNCTUATION)
    unclosed = sum(map(stretch.count, "([")) - sum(map(stretch.count, ")]"))
    return stretch.removeprefix("(") if unclosed > 0 else stretch.removesuffix(")") if unclosed else stretch
