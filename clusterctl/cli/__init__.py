"""The command line, which runs on the user's machine.

Each verb (subcommand) parses its arguments, calls `clusterctl.api`, and shows the result. A verb imports what
it needs only when it runs, so that `--help` is quick.
"""

import atexit
import contextlib
import errno
import gc
import os
import sys

import click

from clusterctl import __version__
from clusterctl.cli import cluster, disk, jobs, models, nodes, plans, results, shell, streams
from clusterctl.errors import Error


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="clusterctl %(version)s")
def cli() -> None:
    """Start Ray on a few machines over SSH, and train language models on it by PPO."""


for module in (cluster, nodes, plans, jobs, models, shell, results, disk):
    for verb in module.VERBS:
        cli.add_command(verb)


def main() -> None:
    """Runs the command line, and exits with the verb's status, or with 1 if the output cannot be written."""
    # Importing makes many objects and no garbage, so collect rarely, and skip the collection at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    streams.guard()

    try:
        try:
            status = _run()
        finally:
            print(end="", flush=True)
    except streams.OutputFailed as error:
        status = 1
        with contextlib.suppress(streams.OutputFailed):
            if not error.reader_left:
                print(f"error: {error}", file=sys.stderr, flush=True)
    sys.exit(status)


def _run() -> int | None:
    """Runs the verb that the arguments name, and turns expected errors into a message and an exit status."""
    try:
        return cli.main(prog_name="clusterctl", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return 130
    except Error as error:
        return _fail(error)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        file = error.filename or "a file"
        return _fail(Error(f"cannot write {file} on this machine: {error.strerror}; free some space"))


def _fail(error: Error) -> int:
    """Prints an error and returns its exit status. With CLUSTERCTL_DEBUG set, raises it for a traceback."""
    from clusterctl.control import console

    if os.environ.get("CLUSTERCTL_DEBUG"):
        raise error
    console.fail(str(error))
    return error.exit_code
