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
# The last number of a text, and in the group `rest` what follows it.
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
# A text up to its first full stop, line end or closing tag.
_SENTENCE = re.compile(rf"(?:[A-J]\. (?=[-\d$\\]))?(?:{_WHOLE}|(?!\.\s|</\w+>).)*")
# A reason or remark after an answer.
_ASIDE = re.compile(r"(?<=\S)[ ,(]+(?:because|since|which|where|as|so)\b.*|(?<=\d) \([^a-zA-Z\\()]*\)\.?$")
# The letter with which an answer to multiple choice begins.
_CHOICE = re.compile(r"(?i:option |choice )?(?:\([A-J]\)|[A-J][.):])\s|(?i:option|choice) \(?[A-J]\b")
# One piece of a text. The group `word` is set for a piece that may end a stretch of mathematics.
_TOKEN = re.compile(
    rf"{_WHOLE}|{LINK}|{CALL}|\\[a-zA-Z]+|(?P<word>[^\W\d_]+(?:['\u2019][a-z]+)?|\n|\.\s|[?;\u3002])|."
)
_OPERATOR = r"(?:[+=^_/{}]| - )"
_JOINS = r"(?:and|or|to)"
_WORDS_AFTER_NUMBER = {*UNITS, *SCALES, "percent", "base", "squared", "cubed"} - {"in"}
_PUNCTUATION = ' \t\r,.:;*"([/-\u2013\u2014'


def expected_answer(cell: str) -> str:
    """Returns the answer in a cell of the data, where it stands alone or is marked in a worked solution."""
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
    if _ANNOUNCEMENT.search(cell):
        return final_answer(cell, cell, finished=True)
    return cell.strip()


def final_answer(response: str, expected: str, finished: bool) -> str:
    """Returns the last `<answer>`, box, `####` line, "answer is" or quantity, in that order.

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
    if not finished and not tags:
        return _in_ended_lines(reply, expected)

    marked = _marked_line(text)
    if marked:
        line, text = marked
    elif _is_bare_answer(text, was_tagged=bool(tags)):
        line = text
    else:
        return _last_quantity(text) or _after_last_hashes(text, default=text)

    line = _without_aside(line, expected)
    stated = _stated(line)
    if stated:
        return stated
    expects_number = re.search(r"\d", expected)
    if expects_number:
        return _last_quantity(text) or line
    return line


def _is_bare_answer(text: str, was_tagged: bool) -> bool:
    """Returns whether a text is one sentence that is itself the answer: tagged, a choice or a formula."""
    if _sentence(text) != text.removesuffix("."):
        return False
    return was_tagged or bool(_CHOICE.match(text)) or _is_formula(text)


def _after_last_hashes(text: str, default: str) -> str:
    """Returns what follows the last `####` on its line, even if that looks like a heading."""
    marked = _HASHES.findall(text)
    return marked[-1] if marked else default


def _without_other_tags(text: str) -> str:
    """Removes tags such as Granite's <response>, whose slash and brackets would be read as a formula."""
    names = "|".join({*re.findall(r"</([A-Za-z_]{3,})>", text)})
    if not names:
        return text
    return re.sub(rf"</?(?:{names})>", "\n", text).strip()


def _marked_line(text: str) -> tuple[str, str] | None:
    """Returns the sentence after the last `####` or "answer is", and where to look if it has no number."""
    marked = [line for line in _HASHES.findall(text) if not _HEADING.match(line)]
    if marked:
        return _sentence(marked[-1]), text

    announcements = list(_ANNOUNCEMENT.finditer(text))
    if not announcements:
        return None
    last = announcements[-1]
    rest = text[last.end() :]
    if ":" in last[0]:
        return _sentence(rest), rest

    line = _sentence(rest).removesuffix("!")
    if len(line) == 1:  # a letter of multiple choice, for which an earlier number must not stand in
        return line, rest
    return line, text


def _in_ended_lines(reply: str, expected: str) -> str:
    """Returns the marked answer of a reply that was cut off, unless the cut is in it: 12 may begin 125."""
    ended, _, cut = reply.rpartition("\n")
    if _marked_line(tidy(cut)):
        return ""
    text = tidy(ended)
    marked = _marked_line(text)
    if not marked:
        return _after_last_hashes(text, default="")
    line = _without_aside(marked[0], expected)
    return _stated(line) or line


def _without_aside(line: str, expected: str) -> str:
    """Removes the reason that follows an answer. If a plain number is expected, a stated result is kept."""
    if math_number.read(expected):
        line = with_result(line)
    return _ASIDE.sub("", line).strip()


def _boxed(text: str) -> str | None:
    """Returns the content of the last \\boxed{} that is closed and not empty."""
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
    """Returns a text's first sentence, without its full stop."""
    found = _SENTENCE.match(text)
    return found[0].strip().removesuffix(".") if found else ""


def _is_formula(text: str) -> bool:
    """Returns whether the whole text is one formula, and has none of GSM8K's <<calculations>>."""
    return _formulas(text) == [text.removesuffix(".")] and "<<" not in text


def _stated(line: str) -> str | None:
    """Returns the answer in a line that gives one: the result of its calculation, or its first formula."""
    formulas = _formulas(line)
    offers_several = len(formulas) > 1 and re.search(r"\bor\b", line)
    if offers_several or EVASION.search(line) or _CHOICE.match(line):
        return line

    equations = [formula for formula in formulas if "=" in formula]
    if equations:
        return equations[-1]
    return formulas[0] if formulas else None


def _last_quantity(text: str) -> str | None:
    """Returns the last number, or the whole formula or calculation that it is a part of."""
    if re.search(r"\d[^\d.!?\n]*\?\D*$", text):  # it is in a question
        return None
    for stretch in reversed(_formulas(text)):
        formula = _last_clause(stretch)
        if re.search(r"[\d\\]", formula):
            return _quantity_of(formula)
    return None


def _last_clause(stretch: str) -> str:
    """Returns what follows a stretch's last comma, "and" or the like, unless that may be within a formula."""
    last_side = stretch.rpartition("=")[2]
    if "$" in stretch or re.search(CALL, last_side):
        return stretch
    return re.split(r">>|[:,] (?![^()]*[)\]])| and | or ", stretch)[-1]


def _quantity_of(formula: str) -> str:
    """Returns the number at a formula's end with its unit, or the formula if the number is part of more."""
    for delimited in re.finditer(FORMULA, formula):
        if formula.endswith(delimited[0]):
            return delimited[0]

    result = re.split(r"=|>>|[:,] (?=\$)| (?:and|or|to) (?=\$)", formula)[-1]
    last = _LAST_QUANTITY.search(formula)
    if not last or _SYMBOLIC.search(formula) or is_calculation(result):
        return formula
    unit = re.sub(r"^[mgL]\b|[)\]}!\"']", "", last["rest"])
    return last[0] + unit


def _formulas(text: str) -> list[str]:
    """Returns the stretches of mathematics between a text's words, each with its unit."""
    stretches = [""]
    for token in _TOKEN.finditer(text):
        if token["word"] and not _belongs(token, stretches[-1]):
            stretches.append("")
        else:
            stretches[-1] += token[0]

    trimmed = [_trimmed(stretch) for stretch in stretches]
    return [stretch for stretch in trimmed if re.search(r"[\d\\+^=]|\w ?[-/] ?\w|\bpi\b", stretch)]


def _belongs(token: re.Match[str], before: str) -> bool:
    """Returns whether a word is part of the mathematics `before` it, or begins some."""
    word = token[0]
    after = token.string[token.end() : token.end() + 4]
    if re.fullmatch(FUNCTIONS, word):
        return True
    if word == ";" and before.strip():
        return True
    if not re.fullmatch(r"[a-zA-Z\u0370-\u03ff]+", word):  # not of Latin or Greek letters
        return False

    if len(word) == 1:  # a variable, unless it is the English "a" or "I"
        precedes_word = re.match(r" [a-z]{2}", after)
        follows_mathematics = re.search(r"(?:\d|[+=-] ?)$", before[-2:])
        is_english = word in "aAI" and precedes_word and not follows_mathematics
        return not is_english

    if re.search(r"[\d\\]", before) and _may_follow_number(word):
        return True
    follows_operator = re.search(rf"(?:{_OPERATOR} ?|\d)$", before[-4:])
    precedes_operator = re.match(rf" ?{_OPERATOR}", after)
    return len(word) <= 3 and word != "the" and bool(follows_operator or precedes_operator)


def _may_follow_number(word: str) -> bool:
    """Returns whether a word is a unit, a scale, a fraction, a product of variables, or joins two numbers."""
    if word.lower() in _WORDS_AFTER_NUMBER:
        return True
    if re.fullmatch(FRACTIONS, word) or re.fullmatch(_JOINS, word):
        return True
    return is_product(word)


def _trimmed(stretch: str) -> str:
    """Returns a stretch of mathematics without the punctuation of the sentence around it."""
    stretch = re.sub(r"^(?:[\s,:*\"')\]>\u2013\u2014]|\.(?!\d)|- )+", "", stretch)
    stretch = stretch.rstrip(_PUNCTUATION)
    stretch = re.sub(rf"\b{_JOINS}$|(?<![\d)])!$", "", stretch)  # after a number, ! is a factorial
    stretch = stretch.rstrip(_PUNCTUATION)

    opened = stretch.count("(") + stretch.count("[")
    closed = stretch.count(")") + stretch.count("]")
    if opened > closed:
        return stretch.removeprefix("(")
    if opened < closed:
        return stretch.removesuffix(")")
    return stretch
