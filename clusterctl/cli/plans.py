"""The verbs that examine or convert a job without running it: `try`, `plan` and `import`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from clusterctl.cli.verb import Call, job_settings_option, verb
from clusterctl.errors import BadInput, Error

if TYPE_CHECKING:
    from clusterctl.control.jobs.load import LoadedJob
    from clusterctl.control.plan.capacity import ClusterCapacity
    from clusterctl.control.plan.fit import Plan


@verb
@click.argument("job", type=click.Path(path_type=Path))
@click.option(
    "--response", metavar="TEXT", help="Score this text as the response, in place of each row's own answer."
)
@job_settings_option
def try_(call: Call, job: Path, response: str | None, settings: tuple[str, ...]) -> None:
    """Show a job's first prompts and rewards, without a cluster.

    The prompts are shown as the model sees them. The job's reward runs on this machine.
    """
    from clusterctl import api
    from clusterctl.cli.views import trial

    result = api.try_job(job, settings, response)
    call.report(result)
    trial.show(result)


@verb
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of the job or a flag of the script, or set a variable of the script. Can be "
    "repeated.",
)
@click.option(
    "--offline",
    is_flag=True,
    help="Plan from the resources that the inventory declares, without using the network.",
)
def plan(call: Call, file: Path, settings: tuple[str, ...], offline: bool) -> int:
    """Show whether a job fits the cluster, and where its roles go.

    FILE is a job file, a trainer's launch script, or a Ray Train YAML file. Nothing is started. The exit
    status is 2 if the job does not fit.
    """
    from clusterctl.control import console
    from clusterctl.control.plan import render

    try:
        found = _plan_file(call, file, settings, offline)
    except BadInput as error:
        call.report({"fits": False, "gpus_needed": None, "problems": [str(error)], "error": str(error)})
        raise

    call.report(render.document(found))
    render.show(found)
    for warning in found.warnings:
        console.warn(warning)

    if not found.fits:
        raise BadInput(f"{file}: {render.refusal(found)}")
    if found.change:
        console.say(f"By the estimate, this is safer: {found.advice}")
    console.say(render.verdict(found), "green" if found.demand.known else "yellow")
    return 0


@verb
@click.argument("script", type=click.Path(path_type=Path))
@click.option(
    "--engine",
    type=click.Choice(["builtin", "openrlhf", "verl"]),
    help="The engine that the job file will use. Default: the trainer that the script starts.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Set a variable of the script, or override a flag of its trainer. Can be repeated.",
)
def import_(call: Call, script: Path, engine: str | None, settings: tuple[str, ...] = ()) -> None:
    """Convert a launch script or a Ray Train YAML file to a job file.

    The job file is printed on stdout. The script is never run.
    """
    from clusterctl.control import console
    from clusterctl.control.convert import scripts

    imported = scripts.to_job(script, engine, settings)
    call.report(vars(imported))
    if not call.as_json:
        click.echo(imported.toml(), nl=False)

    for note in imported.notes:
        console.warn(note)
    for dropped in imported.dropped:
        console.warn(f"not carried over: {dropped}")


def _plan_file(call: Call, file: Path, settings: tuple[str, ...], offline: bool) -> Plan:
    """Reads a launch script, a Ray Train YAML file or a job file, and plans it on the cluster."""
    from clusterctl.common.config.load import read_toml
    from clusterctl.control.convert import scripts
    from clusterctl.control.convert.scripts import given_values, launch, planning
    from clusterctl.control.jobs import load
    from clusterctl.control.plan import planner

    if scripts.is_script(file):
        script = launch.read(file, settings)
        capacity = _capacity(call, offline)
        with given_values.explained(script):
            return planning.plan(script, capacity, online=not offline)

    if scripts.is_yaml(file):
        imported = scripts.to_job(file)
        loaded = load.make(imported.job, settings, Path(), str(file), ship=False)
        found = planner.for_job(loaded, _capacity(call, offline))
        found.warnings += imported.notes
        return found

    loaded = load.make(read_toml(file), settings, file.parent, str(file), ship=False)
    if not offline:
        loaded = _resolved(call, loaded)
    return planner.for_job(loaded, _capacity(call, offline), online=not offline)


def _resolved(call: Call, job: LoadedJob) -> LoadedJob:
    """Looks up the models of a job's `run:ID` sources. If the cluster cannot be asked, this only warns."""
    from clusterctl.control import console

    try:
        return call.cluster.loader.resolve(job)
    except BadInput:
        raise
    except Error as error:
        console.warn(f"the run that the job names cannot be looked up: {error}")
        return job


def _capacity(call: Call, offline: bool) -> ClusterCapacity:
    """Returns the running cluster's resources, or the inventory's if `offline` or the cluster is down."""
    from clusterctl.control.plan import capacity

    declared = capacity.declared(call.inventory)
    if not offline:
        from clusterctl.control.plan.live_capacity import live

        try:
            return live(call.target)
        except Error as error:
            if not declared.nodes:
                raise
            declared.warnings.insert(0, f"planned from the inventory: {str(error).strip()}")
    return declared


VERBS = [try_, plan, import_]
