"""`play`: runs each step on all its nodes at once, then the next. A node that fails runs no more steps."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.load import read_toml
from clusterctl.common.config.playbook import Playbook
from clusterctl.common.config.sources import user_path
from clusterctl.control import console
from clusterctl.control.playbook import choice, steps
from clusterctl.control.playbook.execute import fold
from clusterctl.control.runtimes import job_environment
from clusterctl.control.ssh import commands
from clusterctl.control.ssh.fleet import Failures, Fleet, each, failed, grouped
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput, Error
from clusterctl.node.host import net

OK, CHANGED, SKIPPED, FAILED = STATES = ("ok", "changed", "skipped", "failed")
_STYLES = {OK: "green", CHANGED: "yellow", SKIPPED: "dim", FAILED: "red"}


@dataclass(frozen=True)
class StepStatus:
    step: str
    node: str
    state: str
    detail: str = ""


def shipped() -> dict[str, Path]:
    packaged = Path(__file__).with_name("shipped")
    folder = packaged if packaged.exists() else Path(__file__).parents[3] / "playbooks"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def descriptions() -> dict[str, str]:
    return {name: read_toml(file)["description"] for name, file in shipped().items()}


def find(name: str) -> Path:
    if name in shipped():
        return shipped()[name]
    if not os.path.isfile(user_path(name)):  # noqa: PTH113  (a name that is too long is no file either)
        raise BadInput(f"{name}: no such file, and no shipped playbook; those are {', '.join(shipped())}")
    return user_path(name)


def play(
    inventory: Inventory, fleet: Fleet, playbook: Playbook, names: list[str], check: bool
) -> list[StepStatus]:
    targets = _targets(inventory, playbook)
    hosts, failures = fleet.open_nodes(inventory, names)
    statuses = [StepStatus("log in", name, FAILED, str(error)) for name, error in failures.items()]
    _show(statuses, check)
    facts = {"CLUSTER": inventory.cluster.name}
    if hosts and "NODE_IPS" in playbook.model_dump_json():
        facts["NODE_IPS"] = " ".join(_node_ips(inventory, fleet))
    sudo = commands.Sudo()
    for number, (step, target) in enumerate(zip(playbook.steps, targets, strict=True), 1):
        chosen = [host for name, host in hosts.items() if name in target]
        if chosen:
            console.say(f"{number}/{len(playbook.steps)} {step.title}", "bold")
            found = _perform(steps.Work(inventory, playbook, step, check, sudo, facts, {}), chosen)
            _show(found, check)
            statuses += found
            if not all(later.require for later in playbook.steps[number - 1 :]):  # closing checks all run
                for name in [status.node for status in found if status.state == FAILED]:
                    del hosts[name]
    return statuses


def _targets(inventory: Inventory, playbook: Playbook) -> list[set[str]]:
    """Returns the nodes of each step, and reports mistakes in the playbook before anything is done."""
    targets = []
    for number, step in enumerate(playbook.steps, 1):
        place = f"{playbook.path}: steps.{number}"
        source = playbook.local_file(step.copy_ or step.sync or ".")
        kind, found = ("folder", source.is_dir()) if step.sync else ("file", source.exists())
        if not found:
            raise BadInput(f"{place}: there is no {kind} {source}; check the path")
        targets.append(set(choice.matching(inventory, step.nodes, step.labels, f"{place}.nodes")))
    return targets


def _node_ips(inventory: Inventory, fleet: Fleet) -> list[str]:
    """Returns the declared IPs, and for other nodes all that `up` might pick: those unique to a node."""
    declared = {name: inventory.declared_ip(name) for name in inventory.nodes}
    hosts, failures = fleet.open_nodes(inventory, [name for name in inventory.managed if not declared[name]])
    cards, more = each(hosts.values(), lambda host: host.remote(net.interfaces)())
    if failures | more:
        raise failed(failures | more, "the playbook needs every node's address; set `ip` for these:")
    seen = Counter(card["ip"] for found in cards.values() for card in found if card["up"])
    probed = [ip for ip, count in seen.items() if count == 1 and not ip.startswith("127.")]
    return [*filter(None, declared.values()), *probed]


def _perform(work: steps.Work, hosts: list[Host]) -> list[StepStatus]:
    step = work.step
    names = [host.name for host in hosts]
    failures: Failures = {}
    if step.in_runtime:
        work.runtimes, failures = job_environment.locate(work.inventory, hosts, next_up=True)
    as_root = step.sudo and step.system is None  # `system` becomes root only if it has to install
    with work.sudo.on([host for host in hosts if host.name not in failures], as_root) as (hosts, denied):
        applies, lost = each(hosts, lambda host: not step.when or work.shell(host, step.when).status == 0)
        hosts = [host for host in hosts if applies.get(host.name)]
        try:
            changes, more = steps.ACTIONS[step.action](work, hosts) if hosts else ({}, {})
        except Error as error:
            changes = {}
            more = {host.name: error for host in hosts}
    failures |= denied | lost | more

    def status(name: str) -> StepStatus:
        if name in failures:
            return StepStatus(step.title, name, FAILED, str(failures[name]))
        state = SKIPPED if not applies[name] else CHANGED if changes.get(name) else OK
        return StepStatus(step.title, name, state, changes.get(name, ""))

    return [status(name) for name in names]


def _show(statuses: list[StepStatus], check: bool) -> None:
    groups = grouped(((status.state, status.detail), status.node) for status in statuses)
    for (state, detail), names in groups.items():
        word = "would change" if check and state == CHANGED else state
        said = f": {detail}".replace("\n", "\n      ") if detail else ""
        console.say(f"  {fold(names)}  {word}{said}", _STYLES[state])


def summary(marks: list[StepStatus], names: list[str]) -> dict[str, dict[str, int]]:
    counts = Counter((status.node, status.state) for status in marks)
    return {name: {state: counts[name, state] for state in STATES} for name in names}
