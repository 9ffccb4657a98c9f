"""`shell`."""

import click

from clusterctl.cli.verb import Call, verb


@verb
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--gpus", type=click.IntRange(0), metavar="N", help="Of one node [1; 0 where there is none].")
@click.option("--node", metavar="NAME", help="On this node [any that has room].")
@click.option("-L", "ports", multiple=True, metavar="[LOCAL:]PORT", help="Bring the node's port to this one.")
def shell(call: Call, words: list[str], gpus: int | None, node: str | None, ports: list[str]) -> int:
    """Wait for GPUs, and open a terminal in the runtime that holds them."""
    import os
    import signal
    import sys

    from clusterctl.control import console

    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a closed stream's number would go to ssh
        pass
    os.close(spare)
    console.reserve_stdout()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    done = call.cluster.shell(words, gpus, node, ports, stdout=2 if call.as_json else 1)
    call.report(vars(done.run) | {"node": done.node, "exit_status": done.exit_status})
    return done.exit_status


VERBS = [shell]
