"""Errors that reach the user as a message and an exit status, never as a traceback."""


class Error(Exception):
    """Something failed. The message gives the place, the cause and the fix."""

    exit_code = 1


class BadInput(Error):
    """A file or an argument is wrong, or the job does not fit."""

    exit_code = 2


class BadSetting(BadInput):
    """A job's setting is refused. `key` is its dotted name, by which `import` knows what to leave out.

    If the message has several lines, `key` belongs to the first. It is empty if no one key is at fault.
    """

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class ErrorWithFix(Error):
    """An error whose problem and fix stay apart, for `doctor` to show each in its own place."""

    SEPARATOR = "; "  # between the two in the message

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}{self.SEPARATOR}{fix}" if fix else problem)
        self.problem = problem
        self.fix = fix


class EnvironmentBroken(Error):
    """An agent's tool raises this to say that it cannot work, through no fault of the model.

    The episode is not scored, and begins again. The model reads any other exception of a tool.
    """


class BadRow(Exception):
    """A fault in a row, with its fix. The caller adds the row's place in the file."""


def problem_and_fix(error: Error, default_fix: str = "") -> tuple[str, str]:
    """Returns the two parts of an `ErrorWithFix`. Any other error is a problem as a whole."""
    if isinstance(error, ErrorWithFix):
        return error.problem, error.fix or default_fix
    return str(error), default_fix
