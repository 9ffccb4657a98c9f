"""Errors that reach the user as a message and an exit status, never as a traceback."""


class Error(Exception):
    """Something failed. The message gives the place, the cause and the fix."""

    exit_code = 1


class BadInput(Error):
    """A file or an argument is wrong, or the job does not fit."""

    exit_code = 2


class EnvironmentBroken(Error):
    """An agent's tool raises this to say that it cannot work, through no fault of the model.

    The episode is not scored, and begins again. The model reads any other exception of a tool.
    """


class BadRow(Exception):
    """A fault in a row, with its fix. The caller adds the row's place in the file."""
