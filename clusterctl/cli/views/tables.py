"""Tables of nodes and runs."""

from rich.text import Text

from clusterctl.control import console
from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.doctor import Report, fold
from clusterctl.control.cluster.gpu_status import describe
from clusterctl.control.cluster.status import NodeStatus, Status
from clusterctl.control.playbook.execute import abbreviate_names
from clusterctl.control.ssh.fleet import grouped

_COLOURS = {"alive": "green", "SUCCEEDED": "green", "RUNNING": "cyan", "FAILED": "red", "dead": "red"}
_COLOURS |= {"ok": "green", "fail": "red", "BLOCKED": "red"}
_GPU_COLOURS = {"failed": "red", "outside": "yellow", "leased": "yellow", "ours": "cyan", "free": "green"}
_GPU_COLOURS |= {"unknown": "dim"}
MATRIX_NODES = 12  # more do not fit a terminal; --json has them all


def state(word: str) -> Text:
    return Text(word, _COLOURS.get(word, "yellow"))


def status(found: Status) -> None:
    rows: list[list[str | Text]] = []
    for node in found.nodes:
        left = dict(node.resources)
        amounts = [f"{left.pop(key, 0):g}" if node.resources else "" for key in ("CPU", "GPU")]
        memory = left.pop("memory", 0) + left.pop("object_store_memory", 0)
        other = ", ".join(f"{key}={amount:g}" for key, amount in left.items())
        name = f"{node.name} (head)" if node.head else node.name
        size = f"{memory / 2**30:.0f} GiB" if memory else ""
        rows.append([name, node.ip or "", state(node.state), *amounts, size, other])
    if rows:
        header = ["NODE", "IP", "STATE", "CPUS", "GPUS", "MEMORY"] + ["OTHER"] * any(row[-1] for row in rows)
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


def gpu_lines(nodes: list[NodeStatus]) -> list[Text]:
    """A line for each set of cards in one state, failed ones first. Nodes that are alike share theirs."""
    rows = []
    for node in nodes:
        for (kind, words), cards in grouped(
            ((c["state"], describe(c)), c["index"]) for c in node.gpus
        ).items():
            rows.append(((kind, f"GPU {','.join(map(str, cards))}", words), node.name))
        if node.gpu_problem:
            rows.append((("unknown", "GPUs", f"unknown: {node.gpu_problem}"), node.name))
    order = list(_GPU_COLOURS)
    alike = sorted(grouped(rows).items(), key=lambda row: order.index(row[0][0]))
    places = [f"{abbreviate_names(names)} {cards}" for (_, cards, _), names in alike]
    width = min(32, max(map(len, places), default=0))
    return [
        Text.assemble(console.plain(f"{place:{width}}  "), (console.plain(words), _GPU_COLOURS[kind]))
        for place, ((kind, _, words), _) in zip(places, alike, strict=True)
    ]


def findings(report: Report) -> None:
    """A line for each check that passed, the links, and then what needs attention."""
    passed: dict[str, list[Finding]] = {}
    for finding in report.checks:
        if finding.level == "ok":
            passed.setdefault(finding.name, []).append(finding)
    rows: list[list[str | Text]] = []
    for name, found in passed.items():
        detail = found[0].detail if len(fold(found)) == 1 else f"{found[0].node}: {found[0].detail}"
        rows.append([state("ok"), name, str(len({finding.node for finding in found})), detail])
    if rows:
        console.table(["", "CHECK", "NODES", "FOUND"], rows)
    if 1 < len(report.links) <= MATRIX_NODES:
        console.say("")
        rows = []
        for name, links in report.links.items():
            cells = (links.get(target, "-") for target in report.links)
            rows.append([name, *(state(cell) if cell in _COLOURS else cell for cell in cells)])
        console.table(["FROM \\ TO", *report.links], rows)
    warnings, failures = ([one for one in report.checks if one.level == level] for level in ("warn", "fail"))
    for nodes, finding in fold(warnings + failures):
        detail = console.plain(f" {nodes}: {finding.detail}")
        console.out.print(Text.assemble("\n", state(finding.level), detail))
        console.say(f"     fix: {finding.fix}" if finding.fix else "")
    counts = console.count(len(failures), "failure"), console.count(len(warnings), "warning")
    console.say("\n" + ", ".join(counts), "bold")
