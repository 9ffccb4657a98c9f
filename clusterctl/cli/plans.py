"""The verbs `try`, `plan` and `import`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from clusterctl.cli.verb import Call, verb
from clusterctl.errors import BadInput, Error

if TYPE_CHECKING:
    from clusterctl.control.jobs.load import LoadedJob
    from clusterctl.control.plan.capacity import ClusterCapacity


@verb
@click.argument("job", type=click.Path(path_type=Path))
@click.option("--response", metavar="TEXT", help="Score this, in place of each row's own answer.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of the job.")
def try_(call: Call, job: Path, response: str | None, settings: tuple[str, ...]) -> None:
    """Show a job's first prompts as the model sees them, and their rewards. Needs no cluster."""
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
    help="Override a key or a flag, or give a script's variable.",
)
@click.option("--offline", is_flag=True, help="Trust the inventory, and use no network.")
def plan(call: Call, file: Path, settings: tuple[str, ...], offline: bool) -> int:
    """Show where each role of a job or a launch script goes, and whether it fits."""
    from clusterctl.common.config.load import read_toml
    from clusterctl.control import console
    from clusterctl.control.convert import scripts
    from clusterctl.control.convert.scripts import given_values, launch, planning
    from clusterctl.control.jobs import load
    from clusterctl.control.plan import planner as plan
    from clusterctl.control.plan import render

    try:
        if scripts.is_script(file):
            script, capacity = launch.read(file, settings), _capacity(call, offline)
            with given_values.explained(script):
                found = planning.plan(script, capacity, online=not offline)
        elif scripts.is_yaml(file):
            imported = scripts.to_job(file)
            job = load.make(imported.job, settings, Path(), str(file), ship=False)
            found = plan.for_job(job, _capacity(call, offline))
            found.warnings += imported.notes
        else:
            job = load.make(read_toml(file), settings, file.parent, str(file), ship=False)
            job = job if offline else _resolved(call, job)
            found = plan.for_job(job, _capacity(call, offline), online=not offline)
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
@click.option("--engine", type=click.Choice(["builtin", "openrlhf", "verl"]), help="Default: the script's.")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="Give a variable, or a flag.")
def import_(call: Call, script: Path, engine: str | None, settings: tuple[str, ...] = ()) -> None:
    """Print the job file for a launch script or a Ray Train YAML. The script is never run."""
    from clusterctl.control import console
    from clusterctl.control.convert import scripts

    imported = scripts.to_job(script, engine, settings)
    call.report(vars(imported))
    if not call.as_json:
        click.echo(imported.toml(), nl=False)
    for note in imported.notes + [f"not carried over: {thing}" for thing in imported.dropped]:
        console.warn(note)


def _resolved(call: Call, job: LoadedJob) -> LoadedJob:
    from clusterctl.control import console

    try:
        return call.cluster.resolve(job)
    except BadInput:
        raise
    except Error as error:
        console.warn(f"the run that the job names cannot be looked up: {error}")
        return job


def _capacity(call: Call, offline: bool) -> ClusterCapacity:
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
