"""Reduces a line of a job's output to the part that shows work.

The caller counts the line as progress if no earlier line was reduced to the same text.
"""

import re

_BAR = re.compile(r"(.*(?:\d%\|.*\| *\S+/\S+|\dit)) \[")  # tqdm's, up to its times
_TIME = re.compile(r"\d+:\d\d(:\d\d)?([.,]\d+)?|\d{4}-\d\d-\d\d| \[repeated \d+x.*")
_COMPLAINT = re.compile(
    r"(?i:warning\b|\bwarn\b|error:|time[d ]*out(error)?\b|\bretry(ing)?\b|\bwaiting\b)"
    r"|\bERROR\b|\((raylet|autoscaler)|(^|\[)[WE]\d{3,4} "
)

# These patterns match where a word of complaint only labels a number, as in `error: 0.3` or `timeouts=0`.
# `Error: 503` and `waiting: 20 s` are still complaints.
_IS = r"""['"]? ?[:=] *"""
_MAY_BE = r"""['"]? ?[:=]? *"""
_NO_DURATION = r"(?![\d.]| ?(m?s|sec\w*)\b)"
_FAILURES = "(errors|warnings|timeouts|retries)"
_MEASURE = re.compile(
    rf"error({_MAY_BE}-?(\d*\.\d+|\d+ ?%|\d+e-\d+)|=\d+){_NO_DURATION}"
    r"|(timeout|retry|waiting) (rate|ratio|share)",
    re.I,
)
_TALLY = re.compile(
    rf"{_FAILURES}{_MAY_BE}\d+"
    rf"|\d+ {_FAILURES}\b(?!{_MAY_BE}\d)"
    rf"|\b(timeout|retry|waiting){_IS}[\d.]+{_NO_DURATION}",
    re.I,
)

_WORK = "(step|epoch|iter|iteration|batch|episode|update|sample|example|row|shard|loss)"
_WORK_COUNT = re.compile(rf"(?<![a-z]){_WORK}s?{_MAY_BE}[#\[]?\d[\d.]*", re.I)


def of_bar(line: str) -> str:
    """Returns the text of a tqdm progress bar without its times, or "" for any other line."""
    bar = _BAR.match(line)
    return bar[1] if bar else ""


def of_line(line: str) -> str:
    """Returns a line without its time and its counts of failures, which change even while a job hangs.

    If the line is a warning, an error, a retry or a wait, only its counts of work, such as `step 7`, are
    returned.
    """
    line = _TALLY.sub("", _TIME.sub("", line)).strip()
    if _COMPLAINT.search(_MEASURE.sub("", line)):
        return " ".join(count[0] for count in _WORK_COUNT.finditer(line))
    return line
