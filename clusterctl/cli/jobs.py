"""The verbs that submit jobs and manage their runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from clusterctl.cli.disk import rm
from clusterctl.cli.verb import Call, job_settings_option, verb
from clusterctl.errors import Error

if TYPE_CHECKING:
    from clusterctl.cli.views.live import View
    from clusterctl.control.jobs.load import LoadedJob
    from clusterctl.control.runs.runs import Run

run_argument = click.argument("run_id", metavar="ID")


@verb
@click.argument("job", required=False, type=click.Path(path_type=Path))
@job_settings_option
@click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=A,B",
    help="Queue one run for each of the key's values. If repeated, queue one run for each combination.",
)
@click.option(
    "--no-wait", is_flag=True, help="Return as soon as the job is running or queued, without following it."
)
@click.option("--resume", metavar="ID", help="Continue the run ID from its checkpoint. JOB is then optional.")
@click.option(
    "--like",
    metavar="ID",
    help="Start a new run from the job and the files that the run ID has stored, in place of JOB.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Submit even if the plan says that the job does not fit, and skip the trial of its data and "
    "reward. Also resume another person's run, or resume or repeat despite changed inputs.",
)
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
    """Submit a job file to the cluster, and follow its run.

    This checks that the job fits, sends its files, starts it, and shows its progress until it ends. Ctrl-C
    only detaches: the run goes on.
    """
    from clusterctl.cli.views.live import View
    from clusterctl.control import console

    if job is None and resume is None and like is None:
        raise click.UsageError("Name a job file, or a run with --resume or --like.")
    if like is not None and (job is not None or resume is not None):
        raise click.UsageError("--like starts a new run from a stored job; give no job file and no --resume.")
    if sweep and resume is not None:
        raise click.UsageError("--sweep starts new runs and --resume continues one; give only one of them.")

    earlier = None if resume is None else call.cluster.find_resumable(resume, force)
    if like is None:
        jobs = call.cluster.loader.load(job, settings, sweep, earlier)
    else:
        jobs = call.cluster.loader.load_like(call.cluster.find(like), settings, sweep)
    views = [View(call.target, earlier, loaded.job) for loaded in jobs]

    started: list[Run] = []  # always the latest known state of each run, for the report at any exit
    problem = {}
    try:
        for run in call.cluster.start(jobs, earlier, force):
            started.append(run)
            swept = " ".join(run.settings) if sweep else ""
            console.say(f"Submitted {run.id} {swept}".strip(), "bold")
        _follow_runs(call, started, views, jobs, no_wait)
    except KeyboardInterrupt:
        for run in started:
            call.say_detached(run.id)
        if earlier and not started:
            call.say_detached(earlier.id)
        return 130
    except Error as error:
        problem = {"error": str(error)}
        raise
    finally:
        if started:
            all_runs = {"jobs": started} if sweep else {}
            call.report(vars(started[-1]) | all_runs | problem)

    failed = any(run.status in ("FAILED", "STOPPED") or run.undone for run in started)
    return 1 if failed else 0


def _follow_runs(
    call: Call, runs: list[Run], views: list[View], jobs: list[LoadedJob], no_wait: bool
) -> None:
    """Follows submitted runs one after another, and replaces each entry of `runs` with its latest state.

    With `no_wait`, this waits only until each run has started or is queued. A sweep that was followed to its
    end gets a table of results.
    """
    from clusterctl.cli.views import run_tables
    from clusterctl.control import console
    from clusterctl.control.runs.runs import with_progress

    sweep_id = runs[0].sweep
    if sweep_id:
        console.say(f"They are the sweep {sweep_id}. Stop them all: {call.hint('stop', sweep_id)}")

    for index, view in enumerate(views):
        if no_wait:
            runs[index] = call.cluster.accepted(runs[index])
        run = runs[index]
        if no_wait and run.live:
            state = f"{run.status} {run.message}".strip()
            console.say(f"{state}. Follow: {call.hint('logs', run.id, '-f')}")
        else:
            runs[index] = view.follow(run)
            view.conclude(runs[index], call)

    if sweep_id and not no_wait:
        runs[:] = with_progress(call.target, runs)
        console.say("")
        run_tables.sweep(runs, [loaded.settings for loaded in jobs])
        console.say(f"Compare them: {call.hint('report', sweep_id)}")


@verb
def jobs(call: Call) -> None:
    """List the cluster's past, running and queued runs."""
    from clusterctl.cli.views import run_tables

    found = call.cluster.jobs()
    call.report({"jobs": found})
    run_tables.runs(found)


@verb
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines until the run ends.")
@click.option(
    "--tail",
    type=click.IntRange(0),
    metavar="N",
    help="Start with the last N lines. Default: the run's whole log, or 30 lines with --node.",
)
@click.option(
    "--node",
    metavar="NAME",
    help="Print the logs of this node's supervisor and Ray processes, in place of a run's log.",
)
def logs(call: Call, run_id: str | None, follow: bool, tail: int | None, node: str | None) -> None:
    """Print a run's log, or the logs of a node.

    ID is a run's ID, the start of an ID, the name of a job of yours, or `last` for your latest run.
    """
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
        if node:
            texts = node_logs(call.inventory, call.fleet, node, tail or 30)
            for name, text in texts.items():
                show(map(logs.Line, [f"==> {name} <==", *text.splitlines()]))
    call.report({"lines": lines})

    if run:
        if follow and run.live:
            run = runs.refresh(call.target, run)
        runs.warn_of_lost_lines(run)


@verb
@run_argument
@click.option(
    "--timeout",
    default=900.0,
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="How long the run has to finish its step. Then a trainer still saves its finished steps, and "
    "any other run is killed. 0 kills the run at once, without saving. Default: 900.",
)
@click.option("--force", is_flag=True, help="Stop the run even if it is another person's.")
def stop(call: Call, run_id: str, timeout: float, force: bool) -> None:
    """Ask a run or a whole sweep to save a checkpoint and end.

    ID is a run's ID, the start of an ID, the name of a job of yours, or `last` for your latest run.
    It can also be the ID of a sweep.
    """
    from clusterctl.control.runs import comparison

    stopped: list[dict[str, Any]] = []
    for run in call.cluster.stop_all(run_id, timeout, force):
        step = comparison.checkpoint_step(call.target.store, run.id) if run.has_folder else None
        stopped.append(vars(run) | {"checkpoint": step})
        _say_stopped(call, run, step)

    all_runs = {"jobs": stopped} if len(stopped) > 1 else {}
    call.report(stopped[-1] | all_runs)


def _say_stopped(call: Call, run: Run, step: int | None) -> None:
    """Prints a run's status after `stop`, and how to resume it. `step` is the step of its last checkpoint."""
    from clusterctl.control import console
    from clusterctl.control.runs import comparison

    reason = f": {run.message}" if run.message else ""
    console.say(f"{run.id} is {run.status}{reason}")
    if run.status != "STOPPED" or not run.has_folder or run.is_shell:
        return

    resume = call.hint("submit", "--resume", run.id)
    if step is not None:
        saved = "It last saved" if run.message else "It has saved"
        console.say(f"{saved} step {step}. Go on with: {resume}")
        return

    job = comparison.stored_job(call.target.store, run.id).get("job", {})
    if job.get("engine") == "command":
        console.say(f"Run it again, with its run folder as it is: {resume}")
    elif job.get("engine") != "serve" and job.get("task") != "eval":
        console.say("It has no checkpoint on the head")


@verb
@run_argument
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help="Copy only this entry of the run folder, such as model. Can be repeated.",
)
@click.option("--best", is_flag=True, help="Copy only the model of the best checkpoint, directly into DIR.")
def fetch(call: Call, run_id: str, folder: Path, only: tuple[str, ...], best: bool) -> None:
    """Copy the contents of a run's folder to DIR on this machine.

    This works after `down` too.
    ID is a run's ID, the start of an ID, the name of a job of yours, or `last` for your latest run.
    """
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
