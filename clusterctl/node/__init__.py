"""The code that runs on a node's own Python (3.8 or later), with the standard library alone.

The laptop sends this package over SSH's stdin under another name, so imports inside it are relative. Ray
pickles the package by value, so it must not use `functools.cache`, whose functions are pickled by name.
"""


class Refusal(Exception):
    """An expected failure on a node. The user sees the node's name and the message, with no traceback."""


class RefusalWithFix(Refusal):
    """An expected failure that keeps its problem and its fix apart, so `doctor` can show them separately."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}; {self.fix}"


def describe(error: Exception) -> str:
    """Returns an error's text for the user. For an OSError, that is the file and cause, without the errno."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    if error.filename:
        return f"{error.filename}: {error.strerror}"
    return error.strerror
