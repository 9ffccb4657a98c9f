"""The verbs of stage 2."""

from pathlib import Path

import click

from clusterctl.cli.verb import Call, verb
from clusterctl.errors import Error

run_argument = click.argument("run_id", metavar="ID")


@verb
@click.argument("job", required=False, type=click.Path(path_type=Path))
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of the job.")
@click.option("--sweep", multiple=True, metavar="KEY=A,B", help="Queue one run for each value.")
@click.option("--no-wait", is_flag=True, help="Return once the job runs or is queued.")
@click.option("--resume", metavar="ID", help="Go on from that run's checkpoint. JOB is then optional.")
@click.option("--force", is_flag=True, help="Submit even if the plan says that it does not fit.")
def submit(
    call: Call,
    job: Path | None,
    settings: tuple[str, ...],
    sweep: tuple[str, ...],
    no_wait: bool,
    resume: str | None,
    force: bool,
) -> int:
    """Plan, ship, start and follow a job. Ctrl-C only detaches."""
    from clusterctl import console
    from clusterctl.cli.live import View
    from clusterctl.cluster.access import courier
    from clusterctl.config import load
    from clusterctl.config.sources import user_path
    from clusterctl.jobs import runs, submit

    if job is None and resume is None:
        raise click.UsageError("Name a job file, or a run with --resume.")
    if sweep and resume is not None:
        raise click.UsageError("--sweep starts new runs and --resume continues one; give only one of them.")
    carrier = courier(call.inventory, call.fleet)
    drafts = [
        submit.read(user_path(job), [*settings, *more], carrier.inputs_dir if carrier else None)
        for more in load.sweep(sweep)
        if job
    ]
    earlier = runs.find(call.target, resume) if resume is not None else None
    if earlier and not drafts:
        drafts = [submit.recall(call.target, earlier, settings)]
    views = [View(call.target, earlier, draft.shipment.job) for draft in drafts]
    started: list[runs.Run] = []
    problem: dict[str, str] = {}
    try:
        for draft in drafts:
            started.append(submit.submit(call.target, draft, earlier, force))
            console.say(
                f"Submitted {started[-1].id} {' '.join(started[-1].settings) if sweep else ''}".strip(),
                "bold",
            )
            if no_wait or sweep:  # so that the next one cannot overtake it
                started[-1] = runs.wait(call.target, started[-1], 120, during=("PENDING",))
        for index, (view, run) in enumerate(zip(views, started, strict=True)):
            if no_wait and run.live:
                console.say(
                    f"{run.status} {run.message}".strip() + f". Follow: {call.hint('logs', run.id, '-f')}"
                )
            else:
                started[index] = view.follow(run)
                view.conclude(started[index], call)
    except KeyboardInterrupt:
        for run in started:
            console.say(
                f"Detached. Follow: {call.hint('logs', run.id, '-f')}   Stop: {call.hint('stop', run.id)}"
            )
        return 130
    except Error as error:
        problem = {"error": str(error)}
        raise
    finally:
        if started:
            call.report(vars(started[-1]) | ({"jobs": started} if sweep else {}) | problem)
    return int(any(run.status in ("FAILED", "STOPPED") for run in started))


@verb
def jobs(call: Call) -> None:
    """List runs, past ones too."""
    from clusterctl.cli import show
    from clusterctl.jobs import runs

    found = runs.list_runs(call.target)
    call.report({"jobs": found})
    show.runs(found)


@verb
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Begin N lines from the end.")
@click.option("--node", metavar="NAME", help="That node's own Ray logs, in place of a run's.")
def logs(call: Call, run_id: str | None, follow: bool, tail: int | None, node: str | None) -> None:
    """Print a run's output."""
    from clusterctl import console
    from clusterctl.cluster.status import node_logs
    from clusterctl.jobs import logs, runs

    lines: list[str] = []
    show = lines.append if call.as_json else lambda line: print(console.plain(line), flush=follow)
    if (run_id is None) == (node is None) or (node and follow):
        raise click.UsageError("Name a run, or a node with --node. Only a run can be followed.")
    if run_id is not None:
        logs.read(call.target, runs.find(call.target, run_id), show, follow, tail)
    for name, text in node_logs(call.inventory, call.fleet, node, tail or 30).items() if node else ():
        for line in [f"==> {name} <==", *text.splitlines()]:
            show(line)
    call.report({"lines": lines})


@verb
@run_argument
@click.option(
    "--timeout", default=900.0, type=click.FloatRange(0), metavar="SECONDS", help="For it to save [900]."
)
def stop(call: Call, run_id: str, timeout: float) -> None:
    """Ask a run to save and end."""
    from clusterctl import console
    from clusterctl.jobs import runs

    run = runs.find(call.target, run_id)
    if run.live:
        console.say(f"Asking {run.id} to save and end; waiting up to {timeout:g} s")
    run = runs.stop(call.target, run, timeout)
    call.report(run)
    console.say(f"{run.id} is {run.status}" + (f": {run.message}" if run.message else ""))


@verb
@run_argument
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--only", multiple=True, metavar="NAME", help="Just this part of the run folder, such as model."
)
@click.option("--best", is_flag=True, help="Just the best checkpoint's model, straight into DIR.")
def fetch(call: Call, run_id: str, folder: Path, only: tuple[str, ...], best: bool) -> None:
    """Copy a run folder's contents into DIR. Works after `down`."""
    from clusterctl import console
    from clusterctl.config.sources import user_path
    from clusterctl.jobs import fetch, runs

    if best and only:
        raise click.UsageError("Give --best or --only, not both.")
    run, store, folder = runs.find(call.target, run_id), call.target.store, user_path(folder)
    size = fetch.best(store, run.id, folder) if best else fetch.fetch(store, run.id, folder, only)
    call.report({"id": run.id, "folder": str(folder), "bytes": size})
    console.say(f"Copied {run.id} to {folder} ({size / 1e6:.1f} MB)")
    if run.live:
        console.warn(f"it is still {run.status}, so this is what it has written so far")


@verb
@run_argument
def rm(call: Call, run_id: str) -> None:
    """Delete a run that has ended, with its model and checkpoints."""
    from clusterctl import console
    from clusterctl.jobs import runs

    run = runs.find(call.target, run_id)
    size = runs.remove(call.target, run)
    call.report({"id": run.id, "bytes": size})
    console.say(f"Deleted {run.id} ({size / 1e6:.1f} MB)")


VERBS = [submit, jobs, logs, stop, fetch, rm]
