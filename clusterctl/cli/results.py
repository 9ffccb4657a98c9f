"""The verbs that show runs, and `schema`."""

import click

from clusterctl.cli.verb import Call, verb
from clusterctl.errors import BadInput


@verb
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("--once", is_flag=True, help="Print one frame, as where there is no terminal.")
def watch(call: Call, run_id: str | None, once: bool) -> None:
    """Show nodes, the queue, and each run's curves and samples, live."""
    from clusterctl.cli.watch import watch

    watch(call, run_id, once)


@verb
@click.argument("run_ids", metavar="ID...", nargs=-1, required=True)
@click.option("-o", "--output", default="report.html", metavar="FILE", help="[report.html]")
def report(call: Call, run_ids: tuple[str, ...], output: str) -> None:
    """Write one HTML page that compares runs. Works after `down`."""
    from clusterctl.cli.views.report import page
    from clusterctl.common.config.sources import user_path
    from clusterctl.control import console

    found = {run.id: run for text in run_ids for run in call.cluster.find_all(text)}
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
    "--port", default=0, type=click.IntRange(0, 65535), metavar="N", help="On loopback [a free one]."
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def dashboard(call: Call, port: int, no_browser: bool) -> None:
    """Open Ray's dashboard through SSH, until Ctrl-C."""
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
        with opened(None if no_browser or not console.can_ask() else server.url):
            server.serve_forever()


@verb
@click.argument("kind", type=click.Choice(["inventory", "job", "playbook"]))
def schema(call: Call, kind: str) -> None:
    """Print a file's JSON Schema, for editors."""
    import json

    from clusterctl.cli.schema import schema

    print(json.dumps(schema(kind), indent=2))


VERBS = [watch, report, dashboard, schema]
