"""Runs a playbook from its file or name, and sums up what its steps did on each node."""

from collections.abc import Sequence
from typing import Any

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.playbook import load_playbook
from clusterctl.control import console
from clusterctl.control.playbook import choice, play
from clusterctl.control.ssh.fleet import Fleet


def play_and_summarize(
    inventory: Inventory,
    fleet: Fleet,
    source: str,
    settings: Sequence[str],
    nodes: Sequence[str],
    labels: Sequence[str],
    check: bool,
) -> dict[str, Any]:
    """Runs a playbook, prints a table of each node's outcomes, and returns what `play --json` prints.

    `source` is the playbook's file, or the name of a playbook that ships with clusterctl.
    """
    playbook = load_playbook(play.find(source), settings)
    names = choice.chosen(inventory, nodes, labels)
    steps = play.play(inventory, fleet, playbook, names, check)

    counts = play.summary(steps, names)
    rows = counts.items()
    console.table(["node", *play.STATES], [[name, *map(str, row.values())] for name, row in rows])

    changed = sum(row[play.CHANGED] for row in counts.values())
    failed = sum(row[play.FAILED] for row in counts.values())
    if check:
        console.say(f"Nothing was changed. A real run would make {console.count(changed, 'change')}")
    elif changed and playbook.note:
        console.say(playbook.note)

    return {play.CHANGED: changed, play.FAILED: failed, "check": check, "nodes": counts, "steps": steps}
