"""The verbs that judge and translate jobs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from clusterctl.cli.verb import Call, verb
from clusterctl.errors import BadInput, Error

if TYPE_CHECKING:
    from clusterctl.jobs.survey import Survey


@verb
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key, or a flag.")
@click.option("--offline", is_flag=True, help="Trust the inventory, and use no network.")
def plan(call: Call, file: Path, settings: tuple[str, ...], offline: bool) -> int:
    """Show where each role of a job or a launch script goes, and whether it fits."""
    from clusterctl import console
    from clusterctl.config.load import read_toml
    from clusterctl.jobs import draft, drawing, plan, scripts
    from clusterctl.jobs.scripts import launch, planning

    try:
        if scripts.is_script(file):
            found = planning.plan(launch.read(file, settings), _survey(call, offline), online=not offline)
        elif scripts.is_yaml(file):
            imported = scripts.to_job(file)
            job = draft.make(imported.job, settings, Path(), str(file), ship=False)
            found = plan.for_job(job, _survey(call, offline))
            found.warnings += imported.notes
        else:
            job = draft.make(read_toml(file), settings, file.parent, str(file), ship=False)
            found = plan.for_job(job, _survey(call, offline), online=not offline)
    except BadInput as error:
        call.report({"fits": False, "gpus_needed": None, "problems": [str(error)], "error": str(error)})
        raise
    call.report(drawing.document(found))
    drawing.show(found)
    for warning in found.warnings:
        console.warn(warning)
    if not found.fits:
        raise BadInput(f"{file}: {drawing.refusal(found)}")
    if found.change:
        console.say(f"By the estimate, this is safer: {found.advice}")
    verdict = "It may fit" if found.outcome.blocked else "It fits"
    console.say(verdict + (", but the cluster is busy now: it would wait" if found.busy else ""), "green")
    return 0


@verb
@click.argument("script", type=click.Path(path_type=Path))
@click.option("--engine", type=click.Choice(["builtin", "openrlhf", "verl"]), help="Default: the script's.")
def import_(call: Call, script: Path, engine: str | None) -> None:
    """Print the job file for a launch script or a Ray Train YAML. The script is never run."""
    from clusterctl import console
    from clusterctl.jobs import scripts

    imported = scripts.to_job(script, engine)
    call.report(vars(imported))
    if not call.as_json:
        click.echo(imported.toml(), nl=False)
    for note in imported.notes + [f"not carried over: {thing}" for thing in imported.dropped]:
        console.warn(note)


def _survey(call: Call, offline: bool) -> Survey:
    from clusterctl.jobs import survey

    declared = survey.declared(call.inventory)
    if not offline:
        from clusterctl.jobs.live_survey import live

        try:
            return live(call.target)
        except Error as error:
            if not declared.nodes:
                raise
            declared.warnings.insert(0, f"planned from the inventory: {str(error).strip()}")
    return declared


VERBS = [plan, import_]
