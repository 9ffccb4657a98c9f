"""The code that runs on a node's own Python (3.8 or later), with the standard library alone.

The control side sends this package over SSH's stdin under another name, so imports inside it are relative.
Ray sends it by value, so it has no `functools.cache`, whose functions are pickled by name.
"""


class Refusal(Exception):
    """An expected failure. The user sees its message after the node's name."""


class RefusalWithFix(Refusal):
    """A refusal whose problem and fix stay apart, for `doctor` to show each in its own place."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}; {self.fix}"


def describe(error: Exception) -> str:
    """Returns an error's text for the user: an OSError's file and cause, without its number."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
