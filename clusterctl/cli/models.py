"""The verbs that use a model and do not train it: `eval` and `serve`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from clusterctl.cli.verb import Call, verb
from clusterctl.errors import Error

if TYPE_CHECKING:
    from clusterctl.control.runs.serving import Server


@verb
@click.argument("job", type=click.Path(path_type=Path))
@click.option("--model", metavar="MODEL", help="In place of the job's: run:ID, a folder or a hub id.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of the job.")
@click.option("--force", is_flag=True, help="Even if it does not fit by the plan; skip the trial too.")
def eval_(call: Call, job: Path, model: str | None, settings: tuple[str, ...], force: bool) -> int:
    """Score a model on a job's held-out sets. Ctrl-C only detaches."""
    from clusterctl.cli.views.live import View
    from clusterctl.control import console

    loaded = call.cluster.load_evaluation(job, model, settings)
    view = View(call.target, None, loaded.job)
    [run] = call.cluster.start([loaded], force=force)
    console.say(f"Submitted {run.id}", "bold")
    try:
        run = view.follow(run)
    except KeyboardInterrupt:
        call.report(vars(run) | {"scores": {}})
        console.say(
            f"Detached. Follow: {call.hint('logs', run.id, '-f')}   Stop: {call.hint('stop', run.id)}"
        )
        return 130
    view.conclude(run, call)
    call.report(vars(run) | {"scores": call.cluster.scores(run) if run.status == "SUCCEEDED" else {}})
    return int(run.status != "SUCCEEDED")


@verb
@click.argument("model")
@click.argument("options", metavar="[-- VLLM_OPTIONS...]", nargs=-1)
@click.option("--gpus", type=click.IntRange(0), metavar="N", help="Of one node [1; with none, CPUs].")
@click.option(
    "--port", default=0, type=click.IntRange(0, 65535), metavar="N", help="On loopback [a free one]."
)
@click.option("--gone-after", default=300.0, metavar="SECONDS", help="Without this machine, it ends [300].")
def serve(
    call: Call, model: str, options: tuple[str, ...], gpus: int | None, port: int, gone_after: float
) -> None:
    """Serve a model by OpenAI's API on a port of this machine, until Ctrl-C."""
    import signal

    from clusterctl.control import console

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    with call.cluster.serve(model, gpus, port, gone_after, options) as server:
        _say_how_to_call(call, server)
        console.say(f"Ctrl-C ends it. So do {gone_after:g} s without a sign of this machine")
        if server.wait().status != "STOPPED" or server.run.message:
            raise Error(server.ending())
        console.say(server.ending())


def _say_how_to_call(call: Call, server: Server) -> None:
    """A key of the user's own is never printed."""
    import os
    import sys

    from clusterctl.control import console
    from clusterctl.control.submit.serve import KEY

    key = None if KEY in os.environ else server.key
    call.report({"id": server.run.id, "url": server.url, "model": server.model, "key": key})
    sys.stdout.flush()
    console.say(f"Serving {server.model} at {server.url}. Call it from another terminal:", "bold")
    shown = f'"${KEY}"' if not key else "KEY  # as in the JSON" if call.as_json else key
    console.say(f"  export OPENAI_BASE_URL={server.url} OPENAI_API_KEY={shown}")
    asked = f'model={server.model!r}, messages=[{{"role": "user", "content": "Hello"}}]'
    console.say(f"  >>> import openai; openai.chat.completions.create({asked})")


VERBS = [eval_, serve]
