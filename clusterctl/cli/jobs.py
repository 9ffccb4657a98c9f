"""The verbs of stage 2."""

from pathlib import Path

import click

from clusterctl.cli.verb import Call, verb

run_argument = click.argument("run_id", metavar="ID")


@verb
@click.argument("job", required=False, type=click.Path(path_type=Path))
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of the job.")
@click.option("--no-wait", is_flag=True, help="Return once the job is submitted.")
@click.option("--resume", metavar="ID", help="Go on from that run's checkpoint. JOB is then optional.")
def submit(call: Call, job: Path | None, settings: tuple[str, ...], no_wait: bool, resume: str | None) -> int:
    """Plan, ship, start and follow a job. Ctrl-C only detaches."""
    from clusterctl import console
    from clusterctl.cli import live
    from clusterctl.jobs import runs, submit

    if job is None and resume is None:
        raise click.UsageError("Name a job file, or a run with --resume.")
    draft = submit.read(job, settings) if job else None
    earlier = runs.find(call.target, resume) if resume is not None else None
    if draft is None:
        assert earlier
        draft = submit.recall(call.target, earlier, settings)
    view = live.View(call.target, earlier, whole_log=not draft.engine.resumes)
    run = submit.submit(call.target, draft, earlier)
    console.say(f"Submitted {run.id}", "bold")
    try:
        if no_wait:
            console.say(f"Follow it with: {call.hint('logs', run.id, '-f')}")
            return 0
        run = view.follow(run)
    except KeyboardInterrupt:
        console.say(f"Detached; the job goes on. Follow: {call.hint('logs', run.id, '-f')}")
        console.say(f"Stop: {call.hint('stop', run.id)}")
        return 130
    finally:
        call.report(run)
    return view.conclude(run, call)


@verb
def jobs(call: Call) -> None:
    """List runs, past ones too."""
    from clusterctl.cli import show
    from clusterctl.jobs import runs

    found = runs.list_runs(call.target)
    call.report({"jobs": found})
    show.runs(found)


@verb
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
def logs(call: Call, run_id: str, follow: bool) -> None:
    """Print a run's output."""
    from clusterctl import console
    from clusterctl.jobs import logs, runs

    run = runs.find(call.target, run_id)
    lines: list[str] = []
    logs.read(
        call.target,
        run,
        follow,
        lines.append if call.as_json else lambda line: print(console.plain(line), flush=follow),
    )
    call.report({"id": run.id, "lines": lines})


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
def fetch(call: Call, run_id: str, folder: Path, only: tuple[str, ...]) -> None:
    """Copy a run folder's contents into DIR. Works after `down`."""
    from clusterctl import console
    from clusterctl.jobs import fetch, runs

    run = runs.find(call.target, run_id)
    size = fetch.fetch(call.target.store, run.id, folder.expanduser(), only)
    call.report({"id": run.id, "folder": str(folder), "bytes": size})
    console.say(f"Copied {run.id} to {folder} ({size / 1e6:.1f} MB)")
    if run.live:
        console.warn(f"it is still {run.status}, so this is what it has written so far")


VERBS = [submit, jobs, logs, stop, fetch]
