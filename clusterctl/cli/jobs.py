"""The verbs that submit jobs and manage their runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from clusterctl.cli.disk import rm
from clusterctl.cli.verb import Call, verb
from clusterctl.errors import Error

if TYPE_CHECKING:
    from clusterctl.control.runs.runs import Run

run_argument = click.argument("run_id", metavar="ID")


@verb
@click.argument("job", required=False, type=click.Path(path_type=Path))
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of the job.")
@click.option("--sweep", multiple=True, metavar="KEY=A,B", help="Queue one run for each value.")
@click.option("--no-wait", is_flag=True, help="Return once the job runs or is queued.")
@click.option("--resume", metavar="ID", help="Go on from that run's checkpoint. JOB is then optional.")
@click.option("--like", metavar="ID", help="Repeat that run from its stored job and files, in place of JOB.")
@click.option("--force", is_flag=True, help="Skip the plan's refusal and the trial; resume another's run.")
def submit(
    call: Call,
    job: Path | None,
    settings: tuple[str, ...],
    sweep: tuple[str, ...],
    no_wait: bool,
    resume: str | None,
    like: str | None,
    force: bool,
) -> int:
    """Plan, ship, start and follow a job. Ctrl-C only detaches."""
    from clusterctl.cli.views import run_tables
    from clusterctl.cli.views.live import View
    from clusterctl.control import console
    from clusterctl.control.runs.runs import with_progress

    if job is None and resume is None and like is None:
        raise click.UsageError("Name a job file, or a run with --resume or --like.")
    if like is not None and (job is not None or resume is not None):
        raise click.UsageError("--like starts a new run from a stored job; give no job file and no --resume.")
    if sweep and resume is not None:
        raise click.UsageError("--sweep starts new runs and --resume continues one; give only one of them.")
    earlier = None if resume is None else call.cluster.find_resumable(resume, force)
    if like is None:
        jobs = call.cluster.load(job, settings, sweep, earlier)
    else:
        jobs = call.cluster.load_like(like, settings, sweep)
    views = [View(call.target, earlier, one.job) for one in jobs]
    started = []
    problem = {}
    try:
        for run in call.cluster.start(jobs, earlier, force):
            started.append(run)
            console.say(f"Submitted {run.id} {' '.join(run.settings) if sweep else ''}".strip(), "bold")
        group = started[0].sweep
        if group:
            console.say(f"They are the sweep {group}. Stop them all: {call.hint('stop', group)}")
        for index, view in enumerate(views):
            run = started[index] = call.cluster.accepted(started[index]) if no_wait else started[index]
            if no_wait and run.live:
                state = f"{run.status} {run.message}".strip()
                console.say(f"{state}. Follow: {call.hint('logs', run.id, '-f')}")
            else:
                started[index] = view.follow(run)
                view.conclude(started[index], call)
        if group and not no_wait:
            started = with_progress(call.target, started)
            console.say("")
            run_tables.sweep(started, [one.settings for one in jobs])
            console.say(f"Compare them: {call.hint('report', group)}")
    except KeyboardInterrupt:
        for run in started or ([earlier] if earlier else []):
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
    return int(any(run.status in ("FAILED", "STOPPED") or run.undone for run in started))


@verb
def jobs(call: Call) -> None:
    """List runs, past ones too."""
    from clusterctl.cli.views import run_tables

    found = call.cluster.jobs()
    call.report({"jobs": found})
    run_tables.runs(found)


@verb
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Begin N lines from the end.")
@click.option("--node", metavar="NAME", help="That node's own Ray logs, in place of a run's.")
def logs(call: Call, run_id: str | None, follow: bool, tail: int | None, node: str | None) -> None:
    """Print a run's output."""
    from clusterctl.cli.views.log_printer import LogPrinter
    from clusterctl.control.cluster.status import node_logs
    from clusterctl.control.runs import logs, runs

    if (run_id is None) == (node is None) or (node and follow):
        raise click.UsageError("Name a run, or a node with --node. Only a run can be followed.")
    run = None if run_id is None else call.cluster.find(run_id)
    lines: list[str] = []
    with LogPrinter() as printer:
        show = logs.each_text(lines.append) if call.as_json else printer.show
        if run:
            logs.read_lines(call.target, run, show, follow, tail)
        for name, text in node_logs(call.inventory, call.fleet, node, tail or 30).items() if node else ():
            show(map(logs.Line, [f"==> {name} <==", *text.splitlines()]))
    call.report({"lines": lines})
    if run:
        runs.warn_of_lost_lines(runs.refresh(call.target, run) if follow and run.live else run)


@verb
@run_argument
@click.option(
    "--timeout",
    default=900.0,
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="For its step to end [900]. 0 kills it unsaved.",
)
@click.option("--force", is_flag=True, help="Even if it is another person's.")
def stop(call: Call, run_id: str, timeout: float, force: bool) -> None:
    """Ask a run, or all runs of a sweep, to save and end."""
    from clusterctl.control.runs import comparison

    stopped = []
    for run in call.cluster.stop_all(run_id, timeout, force):
        step = comparison.checkpoint_step(call.target.store, run.id) if run.has_folder else None
        stopped.append(vars(run) | {"checkpoint": step})
        _say_stopped(call, run, step)
    call.report(stopped[-1] | ({"jobs": stopped} if stopped[1:] else {}))


def _say_stopped(call: Call, run: Run, step: int | None) -> None:
    from clusterctl.control import console
    from clusterctl.control.runs import comparison

    console.say(f"{run.id} is {run.status}" + (f": {run.message}" if run.message else ""))
    if run.status != "STOPPED" or not run.has_folder or run.is_shell:
        return
    resume = call.hint("submit", "--resume", run.id)
    if step is not None:
        console.say(f"{'It last saved' if run.message else 'It has saved'} step {step}. Go on with: {resume}")
    elif (job := comparison.stored_job(call.target.store, run.id).get("job", {})).get("engine") == "command":
        console.say(f"Run it again, with its run folder as it is: {resume}")
    elif job.get("engine") != "serve" and job.get("task") != "eval":
        console.say("It has no checkpoint on the head")


@verb
@run_argument
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--only", multiple=True, metavar="NAME", help="Just this part of the run folder, such as model."
)
@click.option("--best", is_flag=True, help="Just the best checkpoint's model, straight into DIR.")
def fetch(call: Call, run_id: str, folder: Path, only: tuple[str, ...], best: bool) -> None:
    """Copy a run folder's contents into DIR. Works after `down`."""
    from clusterctl.common.config.sources import user_path
    from clusterctl.control import console

    if best and only:
        raise click.UsageError("Give --best or --only, not both.")
    run = call.cluster.find(run_id)
    folder = user_path(folder)
    size = call.cluster.fetch(run, folder, only, best)
    call.report({"id": run.id, "folder": str(folder), "bytes": size})
    console.say(f"Copied {run.id} to {folder} ({size / 1e6:.1f} MB)")
    if run.live:
        console.warn(f"it is still {run.status}, so this is what it has written so far")


VERBS = [submit, jobs, logs, stop, fetch, rm]
