"""The verbs that use a model and do not train it: `eval` and `serve`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from clusterctl.cli.verb import Call, job_settings_option, verb
from clusterctl.errors import Error

if TYPE_CHECKING:
    from clusterctl.control.runs.serving import Server


@verb
@click.argument("job", type=click.Path(path_type=Path))
@click.option(
    "--model",
    metavar="MODEL",
    help="The model to score in place of the job's own: run:ID, a folder, or a model's ID on the hub.",
)
@job_settings_option
@click.option(
    "--force",
    is_flag=True,
    help="Submit even if the plan says that the job does not fit, and skip the trial of its data and reward.",
)
def eval_(call: Call, job: Path, model: str | None, settings: tuple[str, ...], force: bool) -> int:
    """Score a model on the held-out data of a job file.

    Ctrl-C only detaches: the run goes on.
    """
    from clusterctl.cli.views.live import View
    from clusterctl.control import console

    loaded = call.cluster.loader.load_evaluation(job, model, settings)
    view = View(call.target, None, loaded.job)
    [run] = call.cluster.start([loaded], force=force)
    console.say(f"Submitted {run.id}", "bold")

    try:
        run = view.follow(run)
    except KeyboardInterrupt:
        call.report(vars(run) | {"scores": {}})
        call.say_detached(run.id)
        return 130

    view.conclude(run, call)
    succeeded = run.status == "SUCCEEDED"
    scores = call.cluster.scores(run) if succeeded else {}
    call.report(vars(run) | {"scores": scores})
    return 0 if succeeded else 1


@verb
@click.argument("model")
@click.argument("options", metavar="[-- VLLM_OPTIONS...]", nargs=-1)
@click.option(
    "--gpus",
    type=click.IntRange(0),
    metavar="N",
    help="The number of GPUs to use, all on one node. Default: 1, or only CPUs if the cluster has no GPU.",
)
@click.option(
    "--port",
    default=0,
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port to listen on, on this machine's loopback address. Default: a free port.",
)
@click.option(
    "--gone-after",
    default=300.0,
    metavar="SECONDS",
    help="End the server when it has not heard from this machine for this long. At least 10. Default: 300.",
)
def serve(
    call: Call, model: str, options: tuple[str, ...], gpus: int | None, port: int, gone_after: float
) -> None:
    """Serve a model with an OpenAI-compatible API, until Ctrl-C.

    The model runs on the cluster, and answers on a port of this machine. MODEL is run:ID, a folder, or a
    model's ID on the hub. Options after `--` go to vLLM.
    """
    import signal

    from clusterctl.control import console

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so
            signal.signal(number, signal.default_int_handler)

    with call.cluster.serve(model, gpus, port, gone_after, options) as server:
        _say_how_to_call(call, server)
        console.say(f"Ctrl-C ends it. It also ends after {gone_after:g} s without contact with this machine")

        ended = server.wait()
        if ended.status != "STOPPED" or server.run.message:
            raise Error(server.ending())
        console.say(server.ending())


def _say_how_to_call(call: Call, server: Server) -> None:
    """Prints the server's URL and an example call. An API key that the user supplied is never printed."""
    import os
    import sys

    from clusterctl.control import console
    from clusterctl.control.submit.serve import KEY

    key = None if KEY in os.environ else server.key
    call.report({"id": server.run.id, "url": server.url, "model": server.model, "key": key})
    sys.stdout.flush()

    console.say(f"Serving {server.model} at {server.url}. Call it from another terminal:", "bold")
    if not key:
        shown_key = f'"${KEY}"'
    elif call.as_json:
        shown_key = "KEY  # as in the JSON"
    else:
        shown_key = key
    console.say(f"  export OPENAI_BASE_URL={server.url} OPENAI_API_KEY={shown_key}")

    arguments = f'model={server.model!r}, messages=[{{"role": "user", "content": "Hello"}}]'
    console.say(f"  >>> import openai; openai.chat.completions.create({arguments})")


VERBS = [eval_, serve]
