"""The verbs that show and free disk space."""

from typing import Any

import click

from clusterctl.cli.verb import Call, verb

RUNS_SHOWN = 10


@verb
def du(call: Call) -> int:
    """Show the disk space that clusterctl uses on each node.

    The space is split into runs, checkpoints, inputs, environments and caches. The largest runs are listed.
    """
    usage = call.cluster.du()
    call.report(usage)
    _show_node_sizes(usage["nodes"])
    _show_largest_runs(usage["runs"])
    return _report_failures(usage["errors"], "measured")


def _sizes(row: dict[str, int], keys: tuple[str, ...]) -> list[str]:
    """Formats the byte counts that a row has under `keys` as table cells, with "-" for zero."""
    from rich.filesize import decimal

    return [decimal(row[key]) if row[key] else "-" for key in keys]


def _show_node_sizes(nodes: list[dict[str, Any]]) -> None:
    """Prints the table of each node's used and free disk space."""
    from clusterctl.control import console
    from clusterctl.control.cluster.disk.usage import KINDS

    keys = (*KINDS, "free")
    header = ["NODE", *map(str.upper, keys)]
    console.table(header, [[node["name"], *_sizes(node, keys)] for node in nodes])

    counted_on = sorted({name for node in nodes for name in node["shares_with"]})
    if counted_on:
        console.say(f"A folder that nodes share is counted once, on {', '.join(counted_on)}", "dim")


def _show_largest_runs(runs: list[dict[str, Any]]) -> None:
    """Prints the sizes of the largest runs, and of every run of which only a backup is left."""
    from clusterctl.control import console
    from clusterctl.control.cluster.disk.usage import ONLY_COPY

    shown = runs[:RUNS_SHOWN]
    shown += [run for run in runs[RUNS_SHOWN:] if run["status"] == ONLY_COPY]
    if shown:
        console.say(f"\nThe largest of {len(runs)} runs:" if len(shown) < len(runs) else "")
        keys = ("bytes", "checkpoints", "copies")
        console.table(
            ["RUN", "OWNER", "STATUS", "IN ALL", "CHECKPOINTS", "COPIES"],
            [[run["id"], run["owner"] or "", run["status"] or "", *_sizes(run, keys)] for run in shown],
        )

    if any(run["status"] == ONLY_COPY for run in runs):
        console.say(f"Only a backup is left of a {ONLY_COPY} run: `submit --resume ID` restores it")


@verb
@click.argument("run_ids", metavar="ID...", nargs=-1, required=True)
@click.option(
    "--checkpoints",
    is_flag=True,
    help="Delete only the run's checkpoints, and keep its model, log and metrics.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Delete the run even if it is another person's, has a second history from a change of head, or "
    "has results that are only on a worker.",
)
def rm(call: Call, run_ids: tuple[str, ...], checkpoints: bool, force: bool) -> None:
    """Delete ended runs or sweeps, with their models and checkpoints."""
    from clusterctl.control import console

    sizes = {}
    for run, size in call.cluster.rm_all(run_ids, checkpoints, force):
        sizes[run.id] = size
        if checkpoints and not size:
            console.say(f"{run.id} has no checkpoints")
        else:
            what = f"the checkpoints of {run.id}" if checkpoints else run.id
            console.say(f"Deleted {what} ({size / 1e6:.1f} MB)")

    deleted_ids = list(sizes)
    document = {"id": deleted_ids[-1], "bytes": sum(sizes.values())}
    if len(deleted_ids) > 1:
        document["ids"] = deleted_ids
    call.report(document)


@verb
@click.option("--dry-run", is_flag=True, help="Show what would be deleted, and delete nothing.")
@click.option(
    "--days",
    default=1.0,
    metavar="N",
    help="Keep inputs and environments that arrived in the last N days. Default: 1.",
)
def prune(call: Call, dry_run: bool, days: float) -> int:
    """Delete job inputs and Python environments that nothing needs."""
    from rich.filesize import decimal

    from clusterctl.control import console

    found = call.cluster.prune(dry_run, days)
    call.report(found)

    deleted = "would be deleted" if dry_run else "deleted"
    rows = []
    for item in found["items"]:
        what = f"unused files in {item['path']}" if item["kind"] == "downloads" else item["path"]
        outcome = f"kept: {item['kept']}" if item["kept"] else deleted
        rows.append([item["node"], what, decimal(item["bytes"]), outcome])
    if rows:
        console.table(["NODE", "WHAT", "SIZE", ""], rows)

    if not found["bytes"]:
        console.say("There is nothing to delete")
    elif dry_run:
        console.say(f"A real run would free {decimal(found['bytes'])}")
    else:
        console.say(f"Freed {decimal(found['bytes'])}")
    return _report_failures(found["errors"], "pruned")


def _report_failures(errors: dict[str, str], action: str) -> int:
    """Prints an error for each node that could not be measured or pruned, and returns the exit status."""
    from clusterctl.control import console

    for name, error in errors.items():
        console.fail(f"{name} was not {action}: {error}")
    return 1 if errors else 0


VERBS = [du, prune]
