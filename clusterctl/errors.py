"""Errors that reach the user as a message and an exit status, never as a traceback."""


class Error(Exception):
    """A failure that is shown to the user. The message gives the place, the cause and the fix."""

    exit_code = 1


class BadInput(Error):
    """The user's file or argument is wrong, or a job does not fit the cluster. The exit status is 2."""

    exit_code = 2


class BadSetting(BadInput):
    """A setting of a job is refused. `key` is the setting's dotted name, such as train.lr.

    `clusterctl import` uses the key to leave that setting out. If the message has several lines, `key`
    belongs to the first line. `key` is empty if no single setting is at fault.
    """

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class ErrorWithFix(Error):
    """An error that keeps its problem and its fix as separate texts, so that `doctor` can show them apart."""

    SEPARATOR = "; "  # goes between the problem and the fix in the message

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}{self.SEPARATOR}{fix}" if fix else problem)
        self.problem = problem
        self.fix = fix


class EnvironmentBroken(Error):
    """Raised by an agent's tool that cannot work, through no fault of the model.

    The episode is not scored, and starts again. Any other exception of a tool is shown to the model.
    """


class BadRow(Exception):
    """A row of a data file is invalid. The message gives the fix; the caller adds the row's position."""


def problem_and_fix(error: Error, default_fix: str = "") -> tuple[str, str]:
    """Splits an error into its problem and its fix.

    For an error that is not an `ErrorWithFix`, the whole message is the problem and the fix is `default_fix`.
    """
    if isinstance(error, ErrorWithFix):
        return error.problem, error.fix or default_fix
    return str(error), default_fix
