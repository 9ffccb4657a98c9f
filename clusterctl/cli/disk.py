"""The verbs that show and free disk space."""

import click

from clusterctl.cli.verb import Call, verb

RUNS_SHOWN = 10


@verb
def du(call: Call) -> int:
    """Show what runs, checkpoints, inputs, environments and caches take on each node."""
    from rich.filesize import decimal

    from clusterctl.control import console
    from clusterctl.control.cluster.disk.usage import KINDS, ONLY_COPY

    def sizes(row: dict[str, int], keys: tuple[str, ...]) -> list[str]:
        return [decimal(row[key]) if row[key] else "-" for key in keys]

    found = call.cluster.du()
    call.report(found)
    keys = (*KINDS, "free")
    console.table(
        ["NODE", *map(str.upper, keys)], [[row["name"], *sizes(row, keys)] for row in found["nodes"]]
    )
    counted = sorted({name for row in found["nodes"] for name in row["shares_with"]})
    if counted:
        console.say(f"A folder that nodes share is counted once, on {', '.join(counted)}", "dim")
    runs = found["runs"]
    shown = runs[:RUNS_SHOWN] + [run for run in runs[RUNS_SHOWN:] if run["status"] == ONLY_COPY]
    if shown:
        console.say(f"\nThe largest of {len(runs)} runs:" if len(shown) < len(runs) else "")
        parts = "bytes", "checkpoints", "copies"
        rows = [[run["id"], run["owner"] or "", run["status"] or "", *sizes(run, parts)] for run in shown]
        console.table(["RUN", "OWNER", "STATUS", "IN ALL", "CHECKPOINTS", "COPIES"], rows)
    if any(run["status"] == ONLY_COPY for run in runs):
        console.say(f"Only a copy is left of a {ONLY_COPY} run: `submit --resume ID` restores it")
    return _conclude(found["errors"], "measured")


@verb
@click.argument("run_ids", metavar="ID...", nargs=-1, required=True)
@click.option("--checkpoints", is_flag=True, help="Only its checkpoints; keep its model, log and metrics.")
@click.option(
    "--force",
    is_flag=True,
    help="Even if it is another person's, has a second history, or has results only on a worker.",
)
def rm(call: Call, run_ids: tuple[str, ...], checkpoints: bool, force: bool) -> None:
    """Delete runs that have ended, or whole sweeps, with their models and checkpoints."""
    from clusterctl.control import console

    sizes = {}
    for run, size in call.cluster.rm_all(run_ids, checkpoints, force):
        sizes[run.id] = size
        if checkpoints and not size:
            console.say(f"{run.id} has no checkpoints")
        else:
            console.say(f"Deleted {'the checkpoints of ' * checkpoints}{run.id} ({size / 1e6:.1f} MB)")
    deleted = {"id": [*sizes][-1], "bytes": sum(sizes.values())}
    call.report(deleted | ({"ids": [*sizes]} if len(sizes) > 1 else {}))


@verb
@click.option("--dry-run", is_flag=True, help="Show what would be deleted, and delete nothing.")
@click.option("--days", default=1.0, metavar="N", help="Keep what has arrived in the last N days [1].")
def prune(call: Call, dry_run: bool, days: float) -> int:
    """Delete the inputs and environments that no run or cluster needs."""
    from rich.filesize import decimal

    from clusterctl.control import console

    found = call.cluster.prune(dry_run, days)
    call.report(found)
    goes = "would be deleted" if dry_run else "deleted"
    rows = []
    for item in found["items"]:
        what = "unused files in " * (item["kind"] == "downloads") + item["path"]
        fate = f"kept: {item['kept']}" if item["kept"] else goes
        rows.append([item["node"], what, decimal(item["bytes"]), fate])
    if rows:
        console.table(["NODE", "WHAT", "SIZE", ""], rows)
    freed = f"{'A real run would free' if dry_run else 'Freed'} {decimal(found['bytes'])}"
    console.say(freed if found["bytes"] else "There is nothing to delete")
    return _conclude(found["errors"], "pruned")


def _conclude(errors: dict[str, str], action: str) -> int:
    from clusterctl.control import console

    for name, error in errors.items():
        console.fail(f"{name} was not {action}: {error}")
    return int(bool(errors))


VERBS = [du, prune]
