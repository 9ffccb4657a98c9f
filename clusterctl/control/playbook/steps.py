"""Implements each kind of playbook step, such as `run`, `copy` and `pip`.

Each function returns what changed and what failed, by node. It inspects a node before changing it, and in
check mode it changes nothing.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.playbook import Playbook, Step
from clusterctl.control.playbook import packages
from clusterctl.control.runtimes import environment, hubs, provision
from clusterctl.control.ssh import commands
from clusterctl.control.ssh.fleet import Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.control.ssh.transfer import Turns, send
from clusterctl.errors import Error
from clusterctl.node.host import shell
from clusterctl.node.records import RuntimeSpec

Changes = dict[str, str]  # what changed on each node, in a few words; absent or empty if nothing did
StepResult = tuple[Changes, Failures]


@dataclass
class Work:
    """One playbook step that is being run, with the inventory, variables and options that it needs."""

    inventory: Inventory
    playbook: Playbook
    step: Step
    check: bool
    sudo: commands.Sudo
    facts: dict[str, str]  # variables that every command gets
    runtimes: dict[str, RuntimeSpec]

    def env(self, host: Host) -> dict[str, str]:
        """Returns the environment variables for this step's commands on a node."""
        node_env = {} if self.step.in_runtime else environment.variables(self.inventory, host.name)
        return node_env | self.facts | {"NODE": host.name} | self.playbook.vars | self.step.env

    def shell(self, host: Host, command: str | list[str], cwd: str = "~") -> commands.Result:
        """Runs a command on a node, with this step's variables, timeout and runtime."""
        env = self.env(host)
        inside = self.runtimes.get(host.name)
        return commands.run(host, command, env=env, seconds=self.step.timeout, cwd=cwd, inside=inside)


def run(work: Work, hosts: list[Host]) -> StepResult:
    """Runs a `run` step's command on each node, except where `creates` exists or `unless` succeeds."""
    step = work.step

    def is_needed(host: Host) -> bool:
        if step.creates and host.remote(shell.exists)(step.creates):
            return False
        return not step.unless or work.shell(host, step.unless).status != 0

    def perform(host: Host) -> str:
        if step.creates and not is_needed(host):
            return "by a node that shares the folder"
        done = work.shell(host, str(step.run), step.cwd)
        if done.status:
            raise Error(f"exit status {done.status}\n{done.tail()}".strip())
        if step.creates and not host.remote(shell.exists)(step.creates):
            raise Error(f"the command succeeded but did not create {step.creates}; fix `creates`")
        return "ran"

    needed, failures = each(hosts, is_needed)
    hosts = [host for host in hosts if needed.get(host.name)]
    if work.check:
        return {host.name: "runs" for host in hosts}, failures

    if step.creates:  # nodes that share that path take turns, so that only the first runs the command
        changes, run_failures = Turns(hosts, step.creates).run(perform)
    else:
        changes, run_failures = each(hosts, perform)
    return changes, failures | run_failures


def require(work: Work, hosts: list[Host]) -> StepResult:
    """Runs a `require` step's test command on each node, and fails the nodes on which it exits nonzero."""

    def verify(host: Host) -> None:
        done = work.shell(host, str(work.step.require), work.step.cwd)
        if done.status:
            cause = work.step.fix or f"exit status {done.status}"
            raise Error(f"{cause}\n{done.tail(5)}".strip())

    _, failures = each(hosts, verify)
    return {}, failures


def copy(work: Work, hosts: list[Host]) -> StepResult:
    """Sends the file, folder or text of a `copy`, `sync` or `content` step to each node."""
    step = work.step
    to = str(work.step.to)
    mode = int(step.mode, 8) if step.mode else None
    with tempfile.TemporaryDirectory() as folder:
        if step.content is None:
            source = work.playbook.local_file(str(step.copy_ or step.sync))
        else:
            source = Path(folder, Path(to).name or "content")
            mode = mode or 0o644
            source.write_text(step.content, "utf-8")
        names, failures = send(hosts, source, to, mode=mode, delete=bool(step.sync), check=work.check)

    changes = {}
    for node, changed_names in names.items():
        changes[node] = _few([name or to for name in changed_names])
    return changes, failures


def pip(work: Work, hosts: list[Host]) -> StepResult:
    """Installs the Python packages of a `pip` step on the nodes that lack them."""
    lacking, failures = packages.pip(work.inventory, hosts, work.step.pip or [], work.step.python, work.check)
    return {name: _few(found) for name, found in lacking.items()}, failures


def system(work: Work, hosts: list[Host]) -> StepResult:
    """Installs the OS packages of a `system` step, as root, on the nodes that lack them."""
    absent, failures = each(hosts, lambda host: packages.absent_from_system(host, work.step.system or []))

    def install(root: Host) -> None:
        packages.install_on_system(root, absent[root.name], work.env(root), work.step.timeout)

    if not work.check:
        with work.sudo.on([host for host in hosts if absent.get(host.name)]) as (roots, denied):
            _, install_failures = each(roots, install)
        failures |= denied | install_failures
    return {name: _few(found) for name, found in absent.items()}, failures


def model(work: Work, hosts: list[Host]) -> StepResult:
    """Puts the model of a `model` step in each node's Hugging Face or ModelScope cache."""
    names, failures = hubs.model(work.inventory, hosts, str(work.step.model), work.check)
    return dict.fromkeys(names, str(work.step.model)), failures


def dataset(work: Work, hosts: list[Host]) -> StepResult:
    """Puts the files of a `dataset` step's data set in a folder on each node."""
    names, failures = hubs.dataset(hosts, str(work.step.dataset), str(work.step.to), work.check)
    return dict.fromkeys(names, str(work.step.dataset)), failures


def runtime(work: Work, hosts: list[Host]) -> StepResult:
    """Builds the inventory's runtime, or pulls its container image, on the nodes that lack it."""
    found = provision.ensure_runtimes(work.inventory, hosts, work.check)
    return dict.fromkeys(found.changed, "the runtime"), found.failures


def _few(names: list[str]) -> str:
    """Joins the first eight names with commas, and says how many more there are."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


ACTIONS: dict[str, Callable[[Work, list[Host]], StepResult]] = {
    "run": run,
    "require": require,
    "copy": copy,
    "sync": copy,
    "content": copy,
    "pip": pip,
    "system": system,
    "model": model,
    "dataset": dataset,
    "runtime": runtime,
}
