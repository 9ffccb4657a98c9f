"""Implements `clusterctl exec`, which runs one command on many nodes and prints their output."""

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
    """The exit status and output of a command on one node, or the error that kept it from running."""

    name: str
    status: int | None  # None if the command did not start or end
    output: str
    error: str = ""


@dataclass(frozen=True)
class ExecRequest:
    """The command that `exec` runs on each node, with its timeout and options."""

    words: Sequence[str]  # a single word is a shell command line; several are a program and its arguments
    seconds: float
    stream: bool = False
    sudo: bool = False
    in_runtime: bool = False


def execute(inventory: Inventory, fleet: Fleet, names: list[str], request: ExecRequest) -> list[Reply]:
    """Runs a command on the named nodes in parallel, and returns one reply for each node."""
    if request.sudo and request.in_runtime:
        raise BadInput(
            "the two options conflict, since the runtime is the user's, not root's; "
            "leave out --sudo or --runtime"
        )

    opened, failures = fleet.open_nodes(inventory, names)
    hosts = list(opened.values())
    runtimes: dict[str, RuntimeSpec] = {}
    if request.in_runtime:
        runtimes, runtime_failures = job_environment.locate(inventory, hosts)
        hosts = [host for host in hosts if host.name in runtimes]
        failures = failures | runtime_failures
    width = max(map(len, names))

    def run(host: Host) -> commands.Result:
        def show(line: str) -> None:
            console.say(f"{host.name:{width}} | {line}")

        command = request.words[0] if len(request.words) == 1 else list(request.words)
        env = {} if request.in_runtime else environment.variables(inventory, host.name)
        env = env | {"NODE": host.name}
        inside = runtimes.get(host.name)
        on_line = show if request.stream else None
        return commands.run(host, command, on_line, env=env, seconds=request.seconds, inside=inside)

    with commands.Sudo().on(hosts, request.sudo) as (hosts, denied):
        results, run_failures = each(hosts, run)
    failures |= denied | run_failures

    replies = []
    for name in names:
        if name in results:
            replies.append(Reply(name, results[name].status, results[name].output))
        else:
            replies.append(Reply(name, None, "", str(failures[name])))
    return replies


def show(replies: list[Reply], with_output: bool) -> None:
    """Prints each node's output and any failure. Nodes with identical replies are printed once, together."""
    answers = []
    for reply in replies:
        output = reply.output if with_output else ""
        answers.append(((output, reply.status, reply.error), reply.name))
    labels = {answer: abbreviate_names(names) for answer, names in grouped(answers).items()}
    width = min(24, max(map(len, labels.values())))

    for (output, status, error), label in labels.items():
        lines = output.removesuffix("\n").split("\n") if output else []
        if lines:
            console.say("\n".join(f"{label:{width}} | {line}" for line in lines))
        if status != 0:
            console.say(f"{label:{width}} ! {error or f'exit status {status}'}", "red")


def abbreviate_names(names: list[str]) -> str:
    """Abbreviates a list of node names with ranges: n1, n2, n3 and n7 become n[1-3],n7."""
    runs: list[list[str]] = []
    for name in names:
        if runs and name == _next(runs[-1][-1]):
            runs[-1].append(name)
        else:
            runs.append([name])
    return ",".join(_as_range(run) if len(run) > 2 else ",".join(run) for run in runs)


def _as_range(run: list[str]) -> str:
    """Writes consecutive node names as a range: n1, n2 and n3 become n[1-3]."""
    stem = run[0].rstrip(digits)
    return f"{stem}[{run[0].removeprefix(stem)}-{run[-1].removeprefix(stem)}]"


def _next(name: str) -> str:
    """Returns the node name with the next number (n09 gives n10), or "" if the name ends in no number."""
    stem = name.rstrip(digits)
    number = name.removeprefix(stem)
    return f"{stem}{int(number) + 1:0{len(number)}}" if number else ""
