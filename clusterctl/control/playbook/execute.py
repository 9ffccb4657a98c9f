"""`exec`: one command on many nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import digits

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.runtimes import environment, job_environment
from clusterctl.control.ssh import commands
from clusterctl.control.ssh.fleet import Fleet, each, grouped
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput
from clusterctl.node.records import RuntimeSpec


@dataclass(frozen=True)
class Reply:
    name: str
    status: int | None  # None if the command did not start or end
    output: str
    error: str = ""


@dataclass(frozen=True)
class ExecRequest:
    words: Sequence[str]  # one is a shell line; several are a program and its arguments
    seconds: float
    stream: bool = False
    sudo: bool = False
    in_runtime: bool = False


def execute(inventory: Inventory, fleet: Fleet, names: list[str], order: ExecRequest) -> list[Reply]:
    if order.sudo and order.in_runtime:
        raise BadInput("the runtime is the user's, not root's; leave out --sudo or --runtime")
    opened, failures = fleet.open_nodes(inventory, names)
    hosts = list(opened.values())
    runtimes: dict[str, RuntimeSpec] = {}
    if order.in_runtime:
        runtimes, more = job_environment.locate(inventory, hosts)
        hosts = [host for host in hosts if host.name in runtimes]
        failures = failures | more
    width = max(map(len, names))

    def run(host: Host) -> commands.Result:
        def show(line: str) -> None:
            console.say(f"{host.name:{width}} | {line}")

        command = order.words[0] if len(order.words) == 1 else list(order.words)
        env = {} if order.in_runtime else environment.variables(inventory, host.name)
        env = env | {"NODE": host.name}
        inside = runtimes.get(host.name)
        on_line = show if order.stream else None
        return commands.run(host, command, on_line, env=env, seconds=order.seconds, inside=inside)

    with commands.Sudo().on(hosts, order.sudo) as (hosts, denied):
        results, lost = each(hosts, run)
    failures |= denied | lost
    return [
        Reply(name, results[name].status, results[name].output)
        if name in results
        else Reply(name, None, "", str(failures[name]))
        for name in names
    ]


def show(replies: list[Reply], with_output: bool) -> None:
    """Prints the replies. Nodes that answered alike share their lines."""
    groups = grouped(((r.output if with_output else "", r.status, r.error), r.name) for r in replies)
    labels = {answer: fold(names) for answer, names in groups.items()}
    width = min(24, max(map(len, labels.values())))
    for (output, status, error), label in labels.items():
        lines = output.removesuffix("\n").split("\n") if output else []
        if lines:
            console.say("\n".join(f"{label:{width}} | {line}" for line in lines))
        if status != 0:
            console.say(f"{label:{width}} ! {error or f'exit status {status}'}", "red")


def fold(names: list[str]) -> str:
    """Abbreviates names: n1, n2, n3 and n7 become n[1-3],n7."""
    runs: list[list[str]] = []
    for name in names:
        if runs and name == _next(runs[-1][-1]):
            runs[-1].append(name)
        else:
            runs.append([name])
    return ",".join(_as_range(run) if len(run) > 2 else ",".join(run) for run in runs)


def _as_range(run: list[str]) -> str:
    stem = run[0].rstrip(digits)
    return f"{stem}[{run[0].removeprefix(stem)}-{run[-1].removeprefix(stem)}]"


def _next(name: str) -> str:
    stem = name.rstrip(digits)
    number = name.removeprefix(stem)
    return f"{stem}{int(number) + 1:0{len(number)}}" if number else ""
