"""The verbs: parse, call, show. Each imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import os
import sys

import click

from clusterctl import __version__
from clusterctl.cli import cluster, jobs, nodes, plans, results
from clusterctl.errors import Error


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="clusterctl %(version)s")
def cli() -> None:
    """Start Ray on a few machines over SSH, and train language models on it by PPO."""


for module in (cluster, nodes, plans, jobs, results):
    for verb in module.VERBS:
        cli.add_command(verb)


def main() -> None:
    gc.set_threshold(200_000)  # importing makes many objects and no garbage
    atexit.register(gc.freeze)  # nor is a last collection worth the wait
    try:
        sys.exit(cli.main(prog_name="clusterctl", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except Error as error:
        from clusterctl import console

        if os.environ.get("CLUSTERCTL_DEBUG"):
            raise
        console.fail(str(error))
        sys.exit(error.exit_code)
