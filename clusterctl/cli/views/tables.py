"""Prints the tables of `status` and `doctor`: nodes, GPUs, checks and network links."""

from typing import NamedTuple

from rich.text import Text

from clusterctl.control import console
from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.doctor import Report, fold
from clusterctl.control.cluster.gpu_status import describe
from clusterctl.control.cluster.status import NodeStatus, Status
from clusterctl.control.playbook.execute import abbreviate_names
from clusterctl.control.ssh.fleet import grouped

_COLOURS = {
    "alive": "green",
    "SUCCEEDED": "green",
    "ok": "green",
    "RUNNING": "cyan",
    "dead": "red",
    "FAILED": "red",
    "fail": "red",
    "BLOCKED": "red",
}
# The states of a GPU, in the order in which they are listed.
_GPU_COLOURS = {
    "failed": "red",
    "outside": "yellow",
    "leased": "yellow",
    "ours": "cyan",
    "free": "green",
    "unknown": "dim",
}
MATRIX_NODES = 12  # the table of links between more nodes does not fit a terminal; --json has all links


def state(word: str) -> Text:
    """Returns the state of a node, a run or a check as coloured text."""
    return Text(word, _COLOURS.get(word, "yellow"))


def status(found: Status) -> None:
    """Prints a cluster's nodes, the states of their GPUs, its jobs, and any problem."""
    rows = [_node_row(node) for node in found.nodes]
    if rows:
        header = ["NODE", "IP", "STATE", "CPUS", "GPUS", "MEMORY"]
        if any(row[-1] for row in rows):
            header.append("OTHER")
        console.table(header, [row[: len(header)] for row in rows])

    lines = gpu_lines(found.nodes)
    if lines:
        console.say("")
    for line in lines:
        console.out.print(line)

    for job in found.jobs:
        console.say(f"job {job['id']}: {job['status']}")
    if found.problem:
        console.fail(found.problem)


def _node_row(node: NodeStatus) -> list[str | Text]:
    """Returns a node's row in the table of `status`. The last cell lists any other Ray resources."""
    resources = dict(node.resources)
    cpus = resources.pop("CPU", 0)
    gpus = resources.pop("GPU", 0)
    memory = resources.pop("memory", 0) + resources.pop("object_store_memory", 0)

    return [
        f"{node.name} (head)" if node.head else node.name,
        node.ip or "",
        state(node.state),
        f"{cpus:g}" if node.resources else "",
        f"{gpus:g}" if node.resources else "",
        f"{memory / 2**30:.0f} GiB" if memory else "",
        ", ".join(f"{key}={amount:g}" for key, amount in resources.items()),
    ]


class _GpuGroup(NamedTuple):
    """The GPUs of one node that have the same state and the same description."""

    state: str
    label: str  # such as "GPU 0,1"
    description: str


def gpu_lines(nodes: list[NodeStatus]) -> list[Text]:
    """Returns a line for each group of GPUs in the same state, with failed GPUs first.

    Nodes that have an identical group share one line.
    """
    names_by_group = grouped((group, node.name) for node in nodes for group in _gpu_groups(node))
    order = list(_GPU_COLOURS)
    groups = sorted(names_by_group, key=lambda group: order.index(group.state))

    places = [f"{abbreviate_names(names_by_group[group])} {group.label}" for group in groups]
    width = min(32, max(map(len, places), default=0))

    lines = []
    for place, group in zip(places, groups, strict=True):
        description = (console.plain(group.description), _GPU_COLOURS[group.state])
        lines.append(Text.assemble(console.plain(f"{place:{width}}  "), description))
    return lines


def _gpu_groups(node: NodeStatus) -> list[_GpuGroup]:
    """Groups a node's GPUs by state and description. A failure to query the GPUs is a group too."""
    indices_by_state = grouped(((gpu["state"], describe(gpu)), gpu["index"]) for gpu in node.gpus)
    groups = []
    for (gpu_state, description), indices in indices_by_state.items():
        label = f"GPU {','.join(map(str, indices))}"
        groups.append(_GpuGroup(gpu_state, label, description))

    if node.gpu_problem:
        groups.append(_GpuGroup("unknown", "GPUs", f"unknown: {node.gpu_problem}"))
    return groups


def findings(report: Report) -> None:
    """Prints `doctor`'s report: the checks that passed, the network links, and the warnings and failures."""
    _passed_checks(report)
    if 1 < len(report.links) <= MATRIX_NODES:
        console.say("")
        _links(report)

    warnings = [finding for finding in report.checks if finding.level == "warn"]
    failures = [finding for finding in report.checks if finding.level == "fail"]
    for nodes, finding in fold(warnings + failures):
        detail = console.plain(f" {nodes}: {finding.detail}")
        console.out.print(Text.assemble("\n", state(finding.level), detail))
        console.say(f"     fix: {finding.fix}" if finding.fix else "")

    failure_count = console.count(len(failures), "failure")
    warning_count = console.count(len(warnings), "warning")
    console.say(f"\n{failure_count}, {warning_count}", "bold")


def _passed_checks(report: Report) -> None:
    """Prints a row for each check that passed. If the nodes' results differ, it shows the first node's."""
    passed: dict[str, list[Finding]] = {}
    for finding in report.checks:
        if finding.level == "ok":
            passed.setdefault(finding.name, []).append(finding)

    rows: list[list[str | Text]] = []
    for name, found in passed.items():
        first = found[0]
        all_alike = len(fold(found)) == 1
        detail = first.detail if all_alike else f"{first.node}: {first.detail}"
        node_count = len({finding.node for finding in found})
        rows.append([state("ok"), name, str(node_count), detail])
    if rows:
        console.table(["", "CHECK", "NODES", "FOUND"], rows)


def _links(report: Report) -> None:
    """Prints the result of the network test from each node to each other node, as a matrix."""
    rows = []
    for name, links in report.links.items():
        row: list[str | Text] = [name]
        for target in report.links:
            cell = links.get(target, "-")
            row.append(state(cell) if cell in _COLOURS else cell)
        rows.append(row)
    console.table(["FROM \\ TO", *report.links], rows)
