"""Implements `clusterctl play`, which runs the steps of a playbook on nodes.

Each step runs on all its nodes in parallel before the next one starts. A node that fails runs no more steps.
"""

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
from clusterctl.control.playbook.execute import abbreviate_names
from clusterctl.control.runtimes import job_environment
from clusterctl.control.ssh import commands
from clusterctl.control.ssh.fleet import Failures, Fleet, each, failed, grouped
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput, Error
from clusterctl.node.host import net

OK = "ok"
CHANGED = "changed"
SKIPPED = "skipped"
FAILED = "failed"
STATES = (OK, CHANGED, SKIPPED, FAILED)
_STYLES = {OK: "green", CHANGED: "yellow", SKIPPED: "dim", FAILED: "red"}


@dataclass(frozen=True)
class StepStatus:
    """The outcome of one playbook step on one node: ok, changed, skipped or failed."""

    step: str
    node: str
    state: str
    detail: str = ""


def shipped() -> dict[str, Path]:
    """Returns the files of the playbooks that come with clusterctl, by name."""
    packaged = Path(__file__).with_name("shipped")
    folder = packaged if packaged.exists() else Path(__file__).parents[3] / "playbooks"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def descriptions() -> dict[str, str]:
    """Returns the description of each playbook that comes with clusterctl, by name."""
    return {name: read_toml(file)["description"] for name, file in shipped().items()}


def find(name: str) -> Path:
    """Returns the file of a playbook, given its path or the name of one that comes with clusterctl."""
    if name in shipped():
        return shipped()[name]
    if not os.path.isfile(user_path(name)):  # noqa: PTH113  (a name that is too long is no file either)
        raise BadInput(f"{name}: no such file, and no shipped playbook; those are {', '.join(shipped())}")
    return user_path(name)


def play(
    inventory: Inventory, fleet: Fleet, playbook: Playbook, names: list[str], check: bool
) -> list[StepStatus]:
    """Runs a playbook on the named nodes, and returns the outcome of each step on each node.

    With `check`, the steps only report what they would change.
    """
    targets = _targets(inventory, playbook)
    hosts, failures = fleet.open_nodes(inventory, names)
    statuses = [StepStatus("log in", name, FAILED, str(error)) for name, error in failures.items()]
    _show(statuses, check)

    facts = {"CLUSTER": inventory.cluster.name}
    if hosts and "NODE_IPS" in playbook.model_dump_json():
        facts["NODE_IPS"] = " ".join(_node_ips(inventory, fleet))

    sudo = commands.Sudo()
    for number, (step, target) in enumerate(zip(playbook.steps, targets, strict=True), 1):
        step_hosts = [host for name, host in hosts.items() if name in target]
        if not step_hosts:
            continue

        console.say(f"{number}/{len(playbook.steps)} {step.title}", "bold")
        step_statuses = _perform(steps.Work(inventory, playbook, step, check, sudo, facts, {}), step_hosts)
        _show(step_statuses, check)
        statuses += step_statuses

        # The `require` steps at the end of a playbook all run, even on a node that fails one of them.
        only_checks_remain = all(later.require for later in playbook.steps[number - 1 :])
        for status in step_statuses:
            if status.state == FAILED and not only_checks_remain:
                del hosts[status.node]
    return statuses


def _targets(inventory: Inventory, playbook: Playbook) -> list[set[str]]:
    """Returns the names of the nodes on which each playbook step runs.

    Raises BadInput for a missing source file or an unknown node, so that such mistakes show before any step
    runs.
    """
    targets = []
    for number, step in enumerate(playbook.steps, 1):
        place = f"{playbook.path}: steps.{number}"
        source = playbook.local_file(step.copy_ or step.sync or ".")
        exists = source.is_dir() if step.sync else source.exists()
        if not exists:
            kind = "folder" if step.sync else "file"
            raise BadInput(f"{place}: there is no {kind} {source}; check the path")
        targets.append(set(choice.matching(inventory, step.nodes, step.labels, f"{place}.nodes")))
    return targets


def _node_ips(inventory: Inventory, fleet: Fleet) -> list[str]:
    """Returns the IP addresses of all nodes, for the playbook variable NODE_IPS.

    A node without an `ip` in the inventory contributes every address that `up` might pick for it, which is
    any non-loopback address that no other probed node has.
    """
    declared = {name: inventory.declared_ip(name) for name in inventory.nodes}
    undeclared = [name for name in inventory.managed if not declared[name]]
    hosts, login_failures = fleet.open_nodes(inventory, undeclared)
    interfaces, probe_failures = each(hosts.values(), lambda host: host.remote(net.interfaces)())
    failures = login_failures | probe_failures
    if failures:
        raise failed(failures, "the playbook needs every node's address; set `ip` for these:")

    counts: Counter[str] = Counter()
    for node_interfaces in interfaces.values():
        counts.update(interface["ip"] for interface in node_interfaces if interface["up"])
    probed = [ip for ip, count in counts.items() if count == 1 and not ip.startswith("127.")]
    return [*filter(None, declared.values()), *probed]


def _perform(work: steps.Work, hosts: list[Host]) -> list[StepStatus]:
    """Runs one playbook step on the hosts where its `when` condition holds, and returns each outcome."""
    step = work.step
    names = [host.name for host in hosts]
    failures: Failures = {}
    if step.in_runtime:
        work.runtimes, failures = job_environment.locate(work.inventory, hosts, next_up=True)
    hosts = [host for host in hosts if host.name not in failures]

    def condition_holds(host: Host) -> bool:
        return not step.when or work.shell(host, step.when).status == 0

    changes: steps.Changes = {}
    action_failures: Failures = {}
    as_root = step.sudo and step.system is None  # a `system` step becomes root only if it has to install
    with work.sudo.on(hosts, as_root) as (hosts, denied):
        applies, condition_failures = each(hosts, condition_holds)
        hosts = [host for host in hosts if applies.get(host.name)]
        try:
            if hosts:
                changes, action_failures = steps.ACTIONS[step.action](work, hosts)
        except Error as error:
            action_failures = {host.name: error for host in hosts}
    failures |= denied | condition_failures | action_failures

    def status(name: str) -> StepStatus:
        if name in failures:
            return StepStatus(step.title, name, FAILED, str(failures[name]))
        detail = changes.get(name, "")
        if not applies[name]:
            return StepStatus(step.title, name, SKIPPED, detail)
        return StepStatus(step.title, name, CHANGED if detail else OK, detail)

    return [status(name) for name in names]


def _show(statuses: list[StepStatus], check: bool) -> None:
    """Prints the outcomes of a playbook step, with one line for all nodes that had the same outcome."""
    groups = grouped(((status.state, status.detail), status.node) for status in statuses)
    for (state, detail), names in groups.items():
        word = "would change" if check and state == CHANGED else state
        said = f": {detail}".replace("\n", "\n      ") if detail else ""
        console.say(f"  {abbreviate_names(names)}  {word}{said}", _STYLES[state])


def summary(statuses: list[StepStatus], names: list[str]) -> dict[str, dict[str, int]]:
    """Counts, for each node, how many playbook steps were ok, changed, skipped and failed."""
    counts = Counter((status.node, status.state) for status in statuses)
    return {name: {state: counts[name, state] for state in STATES} for name in names}
