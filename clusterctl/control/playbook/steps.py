"""The action of each kind of step. Each inspects the node first, and with `check` changes nothing."""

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
    """One step of a playbook, with all that its action needs."""

    inventory: Inventory
    playbook: Playbook
    step: Step
    check: bool
    sudo: commands.Sudo
    facts: dict[str, str]  # variables that every command gets
    runtimes: dict[str, RuntimeSpec]

    def env(self, host: Host) -> dict[str, str]:
        ours = environment.variables(self.inventory, host.name) if not self.step.in_runtime else {}
        return ours | self.facts | {"NODE": host.name} | self.playbook.vars | self.step.env

    def shell(self, host: Host, command: str | list[str], cwd: str = "~") -> commands.Result:
        env = self.env(host)
        inside = self.runtimes.get(host.name)
        return commands.run(host, command, env=env, seconds=self.step.timeout, cwd=cwd, inside=inside)


def run(work: Work, hosts: list[Host]) -> StepResult:
    step = work.step

    def due(host: Host) -> bool:
        if step.creates and host.remote(shell.exists)(step.creates):
            return False
        return not step.unless or work.shell(host, step.unless).status != 0

    def perform(host: Host) -> str:
        if step.creates and not due(host):
            return "by a node that shares the folder"
        done = work.shell(host, str(step.run), step.cwd)
        if done.status:
            raise Error(f"exit status {done.status}\n{done.tail()}".strip())
        if step.creates and not host.remote(shell.exists)(step.creates):
            raise Error(f"the command ended well but made no {step.creates}; mend `creates`")
        return "ran"

    dues, failures = each(hosts, due)
    hosts = [host for host in hosts if dues.get(host.name)]
    if work.check:
        return {host.name: "runs" for host in hosts}, failures
    changes, more = Turns(hosts, step.creates).run(perform) if step.creates else each(hosts, perform)
    return changes, failures | more


def require(work: Work, hosts: list[Host]) -> StepResult:
    def verify(host: Host) -> None:
        done = work.shell(host, str(work.step.require), work.step.cwd)
        if done.status:
            cause = work.step.fix or f"exit status {done.status}"
            raise Error(f"{cause}\n{done.tail(5)}".strip())

    return {}, each(hosts, verify)[1]


def copy(work: Work, hosts: list[Host]) -> StepResult:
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
    return {node: _few([name or to for name in found]) for node, found in names.items()}, failures


def pip(work: Work, hosts: list[Host]) -> StepResult:
    lacking, failures = packages.pip(work.inventory, hosts, work.step.pip or [], work.step.python, work.check)
    return {name: _few(found) for name, found in lacking.items()}, failures


def system(work: Work, hosts: list[Host]) -> StepResult:
    absent, failures = each(hosts, lambda host: packages.absent_from_system(host, work.step.system or []))

    def install(root: Host) -> None:
        packages.install_on_system(root, absent[root.name], work.env(root), work.step.timeout)

    if not work.check:
        with work.sudo.on([host for host in hosts if absent.get(host.name)]) as (roots, denied):
            failures |= denied | each(roots, install)[1]
    return {name: _few(found) for name, found in absent.items()}, failures


def model(work: Work, hosts: list[Host]) -> StepResult:
    names, failures = hubs.model(work.inventory, hosts, str(work.step.model), work.check)
    return dict.fromkeys(names, str(work.step.model)), failures


def dataset(work: Work, hosts: list[Host]) -> StepResult:
    names, failures = hubs.dataset(hosts, str(work.step.dataset), str(work.step.to), work.check)
    return dict.fromkeys(names, str(work.step.dataset)), failures


def runtime(work: Work, hosts: list[Host]) -> StepResult:
    found = provision.provide(work.inventory, hosts, work.check)
    return dict.fromkeys(found.changed, "the runtime"), found.failures


def _few(names: list[str]) -> str:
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
