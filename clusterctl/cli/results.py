"""The verbs that show runs (`watch`, `report` and `dashboard`), and the verb `schema`."""

import click

from clusterctl.cli.verb import Call, verb
from clusterctl.errors import BadInput


@verb
@click.argument("run_id", metavar="[ID]", required=False)
@click.option(
    "--once",
    is_flag=True,
    help="Print the view once and exit, as happens anyway when the output is not a terminal.",
)
def watch(call: Call, run_id: str | None, once: bool) -> None:
    """Show the nodes, the queue, and runs' curves and samples, live.

    With ID, this shows that run until it ends. Without ID, it shows all running runs, or else the run that
    ended last, until Ctrl-C.
    """
    from clusterctl.cli.watch import watch

    watch(call, run_id, once)


@verb
@click.argument("run_ids", metavar="ID...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    default="report.html",
    metavar="FILE",
    help="The HTML file to write. Default: report.html.",
)
def report(call: Call, run_ids: tuple[str, ...], output: str) -> None:
    """Write an HTML page that compares runs.

    Each ID names a run or a sweep. This works after `down` too.
    """
    from clusterctl.cli.views.report import page
    from clusterctl.common.config.sources import user_path
    from clusterctl.control import console

    found = {}  # by ID, so that a run that is named twice appears once
    for run_id in run_ids:
        for run in call.cluster.find_all(run_id):
            found[run.id] = run

    text = page(call.target.store, list(found.values()))
    file = user_path(output)
    try:
        file.write_text(text, "utf-8", errors="replace")
    except OSError as error:
        raise BadInput(f"{file}: cannot be written: {error.strerror}; name another file with -o") from None

    call.report({"file": str(file), "ids": list(found)})
    console.say(f"Wrote {file}, on {console.count(len(found), 'run')}. Open it in a browser")


@verb
@click.option(
    "--port",
    default=0,
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port to listen on, on this machine's loopback address. Default: a free port.",
)
@click.option("--no-browser", is_flag=True, help="Print the dashboard's address, and do not open a browser.")
def dashboard(call: Call, port: int, no_browser: bool) -> None:
    """Open Ray's dashboard through an SSH tunnel, until Ctrl-C."""
    import sys

    from clusterctl.cli.browser import opened
    from clusterctl.control import console
    from clusterctl.control.ray.dashboard import Dashboard

    call.target.live_api.nodes()  # a wrong address or token shows here, not in the browser
    with Dashboard(call.target.live_api, port) as server:
        call.report({"url": server.url})
        sys.stdout.flush()
        console.say(f"Ray's dashboard is at {server.url}", "bold")
        console.say("That address is for you alone, and works until Ctrl-C")

        use_browser = not no_browser and console.can_ask()
        with opened(server.url if use_browser else None):
            server.serve_forever()


@verb
@click.argument("kind", type=click.Choice(["inventory", "job", "playbook"]))
def schema(call: Call, kind: str) -> None:
    """Print a kind of file's JSON Schema, for use in editors."""
    import json

    from clusterctl.cli.schema import schema

    print(json.dumps(schema(kind), indent=2))


VERBS = [watch, report, dashboard, schema]
