"""`play`: each step on all its nodes at once, then the next. A node that fails takes no further part."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from clusterctl import console
from clusterctl.config.inventory import Inventory
from clusterctl.config.load import read_toml
from clusterctl.config.playbook import Playbook
from clusterctl.config.sources import user_path
from clusterctl.errors import BadInput, Error
from clusterctl.playbook import choice, commands, environment, steps
from clusterctl.playbook.execute import fold
from clusterctl.remote.fleet import Failures, Fleet, each, failed
from clusterctl.remote.host import Host

OK, CHANGED, SKIPPED, FAILED = STATES = ("ok", "changed", "skipped", "failed")
_STYLES = {OK: "green", CHANGED: "yellow", SKIPPED: "dim", FAILED: "red"}


@dataclass(frozen=True)
class Mark:
    step: str
    node: str
    state: str
    detail: str = ""


def shipped() -> dict[str, Path]:
    packaged = Path(__file__).with_name("shipped")
    folder = packaged if packaged.exists() else Path(__file__).parents[2] / "playbooks"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def descriptions() -> dict[str, str]:
    return {name: read_toml(file)["description"] for name, file in shipped().items()}


def find(name: str) -> Path:
    if name in shipped():
        return shipped()[name]
    if not os.path.isfile(user_path(name)):  # noqa: PTH113  (a name that is too long is no file either)
        raise BadInput(f"{name}: no such file, and no shipped playbook; those are {', '.join(shipped())}")
    return user_path(name)


def play(inventory: Inventory, fleet: Fleet, playbook: Playbook, names: list[str], check: bool) -> list[Mark]:
    targets = _targets(inventory, playbook)
    hosts, failures = fleet.open({name: inventory.login(name) for name in names})
    marks = [Mark("log in", name, FAILED, str(error)) for name, error in failures.items()]
    _show(marks, check)
    facts = {"CLUSTER": inventory.cluster.name}
    if hosts and "NODE_IPS" in playbook.model_dump_json():
        facts["NODE_IPS"] = " ".join(_node_ips(inventory, fleet))
    sudo = commands.Sudo()
    for number, (step, target) in enumerate(zip(playbook.steps, targets, strict=True), 1):
        if chosen := [host for name, host in hosts.items() if name in target]:
            console.say(f"{number}/{len(playbook.steps)} {step.title}", "bold")
            found = _perform(steps.Work(inventory, playbook, step, check, sudo, facts, {}), chosen)
            _show(found, check)
            marks += found
            if not all(later.require for later in playbook.steps[number - 1 :]):  # checks are seen whole
                for mark in [mark for mark in found if mark.state == FAILED]:
                    del hosts[mark.node]
    return marks


def _targets(inventory: Inventory, playbook: Playbook) -> list[set[str]]:
    """The nodes of each step. Whatever can be found wrong from here is, before anything is done."""
    targets = []
    for number, step in enumerate(playbook.steps, 1):
        place = f"{playbook.path}: steps.{number}"
        source = playbook.local_file(step.copy_ or step.sync or ".")
        if not (source.is_dir() if step.sync else source.exists()):
            raise BadInput(
                f"{place}: there is no {'folder' if step.sync else 'file'} {source}; check the path"
            )
        targets.append(set(choice.matching(inventory, step.nodes, step.labels, f"{place}.nodes")))
    return targets


def _node_ips(inventory: Inventory, fleet: Fleet) -> list[str]:
    """Where a node declares none, all that `up` might pick: those that no other node has too."""
    declared = {name: inventory.declared_ip(name) for name in inventory.nodes}
    hosts, failures = fleet.open(
        {name: inventory.login(name) for name in inventory.managed if not declared[name]}
    )
    cards, more = each(hosts.values(), lambda host: host.call("net.interfaces"))
    if failures | more:
        raise failed(failures | more, "the playbook needs every node's address; set `ip` for these:")
    seen = Counter(card["ip"] for found in cards.values() for card in found if card["up"])
    probed = [ip for ip, count in seen.items() if count == 1 and not ip.startswith("127.")]
    return [*filter(None, declared.values()), *probed]


def _perform(work: steps.Work, hosts: list[Host]) -> list[Mark]:
    step, names = work.step, [host.name for host in hosts]
    failures: Failures = {}
    if step.in_runtime:
        work.runtimes, failures = environment.require(work.inventory, hosts)
    as_root = step.sudo and step.system is None  # which becomes root only if there is something to install
    with work.sudo.on([host for host in hosts if host.name not in failures], as_root) as (hosts, denied):
        applies, lost = each(hosts, lambda host: not step.when or work.shell(host, step.when).status == 0)
        hosts = [host for host in hosts if applies.get(host.name)]
        try:
            changes, more = steps.ACTIONS[step.action](work, hosts) if hosts else ({}, {})
        except Error as error:
            changes, more = {}, {host.name: error for host in hosts}
    failures |= denied | lost | more

    def mark(name: str) -> Mark:
        if name in failures:
            return Mark(step.title, name, FAILED, str(failures[name]))
        state = SKIPPED if not applies[name] else CHANGED if changes.get(name) else OK
        return Mark(step.title, name, state, changes.get(name, ""))

    return [mark(name) for name in names]


def _show(marks: list[Mark], check: bool) -> None:
    groups: dict[tuple[str, str], list[str]] = {}
    for mark in marks:
        groups.setdefault((mark.state, mark.detail), []).append(mark.node)
    for (state, detail), names in groups.items():
        word = "would change" if check and state == CHANGED else state
        said = f": {detail}".replace("\n", "\n      ") if detail else ""
        console.say(f"  {fold(names)}  {word}{said}", _STYLES[state])


def summary(marks: list[Mark], names: list[str]) -> dict[str, dict[str, int]]:
    counts = Counter((mark.node, mark.state) for mark in marks)
    return {name: {state: counts[name, state] for state in STATES} for name in names}
