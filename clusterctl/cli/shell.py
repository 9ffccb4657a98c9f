"""The verb `shell`, which opens a terminal or runs a command on reserved GPUs."""

import os

import click

from clusterctl.cli.verb import Call, verb


@verb
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1)
@click.option(
    "--gpus",
    type=click.IntRange(0),
    metavar="N",
    help="The number of GPUs to reserve, all on one node. Default: 1, or 0 where there is no GPU.",
)
@click.option("--node", metavar="NAME", help="The node to use. Default: any node with enough free GPUs.")
@click.option(
    "-L",
    "ports",
    multiple=True,
    metavar="[LOCAL:]PORT",
    help="Forward the port LOCAL of this machine to PORT on the node. "
    "LOCAL is PORT by default. Can be repeated.",
)
def shell(call: Call, words: list[str], gpus: int | None, node: str | None, ports: list[str]) -> int:
    """Open a shell, or run a command, on reserved GPUs of a node.

    This waits in the queue until the GPUs are free, and holds them until the shell ends. The shell runs in
    the cluster's runtime. The exit status is that of the shell or the command.
    """
    import signal
    import sys

    from clusterctl.control import console

    _fill_closed_streams()
    console.reserve_stdout()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so
            signal.signal(number, lambda number, _: sys.exit(128 + number))

    done = call.cluster.shell(words, gpus, node, ports, stdout=2 if call.as_json else 1)
    call.report(vars(done.run) | {"node": done.node, "exit_status": done.exit_status})
    return done.exit_status


def _fill_closed_streams() -> None:
    """Opens /dev/null in place of stdin, stdout or stderr, if any of them is closed.

    Otherwise a file or socket that is opened later would get that descriptor, and ssh would inherit it.
    """
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


VERBS = [shell]
