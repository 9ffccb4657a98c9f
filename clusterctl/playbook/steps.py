"""What each kind of step does. All look first, and with `check` they only look."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from clusterctl.config.inventory import Inventory
from clusterctl.config.playbook import Playbook, Step
from clusterctl.errors import Error
from clusterctl.playbook import commands, environment, hubs, packages
from clusterctl.remote.fleet import Failures, each
from clusterctl.remote.host import Host
from clusterctl.remote.transfer import Turns, send

Changes = dict[str, str]  # what changed on each node, in a few words; nothing for one that was as wanted
Outcome = tuple[Changes, Failures]


@dataclass
class Work:
    """One step of one run."""

    inventory: Inventory
    playbook: Playbook
    step: Step
    check: bool
    sudo: commands.Sudo
    facts: dict[str, str]  # variables that every command gets
    runtimes: dict[str, environment.Runtime]

    def env(self, host: Host) -> dict[str, str]:
        ours = environment.variables(self.inventory, host.name) if not self.step.in_runtime else {}
        return ours | self.facts | {"NODE": host.name} | self.playbook.vars | self.step.env

    def shell(self, host: Host, command: str | list[str], cwd: str = "~") -> commands.Result:
        inside = self.runtimes.get(host.name)
        return commands.run(
            host, command, env=self.env(host), seconds=self.step.timeout, cwd=cwd, inside=inside
        )


def run(work: Work, hosts: list[Host]) -> Outcome:
    step = work.step

    def due(host: Host) -> bool:
        if step.creates and host.call("shell.exists", path=step.creates):
            return False
        return not step.unless or work.shell(host, step.unless).status != 0

    def perform(host: Host) -> str:
        if step.creates and not due(host):
            return "by a node that shares the folder"
        done = work.shell(host, str(step.run), step.cwd)
        if done.status:
            raise Error(f"exit status {done.status}\n{done.tail()}".strip())
        if step.creates and not host.call("shell.exists", path=step.creates):
            raise Error(f"the command ended well but made no {step.creates}; mend `creates`")
        return "ran"

    dues, failures = each(hosts, due)
    hosts = [host for host in hosts if dues.get(host.name)]
    if work.check:
        return {host.name: "runs" for host in hosts}, failures
    changes, more = Turns(hosts, step.creates).run(perform) if step.creates else each(hosts, perform)
    return changes, failures | more


def require(work: Work, hosts: list[Host]) -> Outcome:
    def verify(host: Host) -> None:
        done = work.shell(host, str(work.step.require), work.step.cwd)
        if done.status:
            raise Error(
                "\n".join(filter(None, [work.step.fix or f"exit status {done.status}", done.tail(5)]))
            )

    return {}, each(hosts, verify)[1]


def copy(work: Work, hosts: list[Host]) -> Outcome:
    step = work.step
    mode = int(step.mode, 8) if step.mode else None
    with tempfile.TemporaryDirectory() as folder:
        if step.content is None:
            source = work.playbook.local_file(str(step.copy_ or step.sync))
        else:
            source, mode = Path(folder, Path(str(step.to)).name or "content"), mode or 0o644
            source.write_text(step.content, "utf-8")
        names, failures = send(
            hosts, source, str(step.to), mode=mode, delete=bool(step.sync), check=work.check
        )
    return {node: _few(name or str(step.to) for name in found) for node, found in names.items()}, failures


def pip(work: Work, hosts: list[Host]) -> Outcome:
    lacking, failures = packages.pip(work.inventory, hosts, work.step.pip or [], work.step.python, work.check)
    return {name: _few(found) for name, found in lacking.items()}, failures


def system(work: Work, hosts: list[Host]) -> Outcome:
    absent, failures = each(hosts, lambda host: packages.absent_from_system(host, work.step.system or []))

    def install(root: Host) -> None:
        packages.install_on_system(root, absent[root.name], work.env(root), work.step.timeout)

    if not work.check:
        with work.sudo.on([host for host in hosts if absent.get(host.name)]) as (roots, denied):
            failures |= denied | each(roots, install)[1]
    return {name: _few(found) for name, found in absent.items()}, failures


def model(work: Work, hosts: list[Host]) -> Outcome:
    names, failures = hubs.model(work.inventory, hosts, str(work.step.model), work.check)
    return dict.fromkeys(names, str(work.step.model)), failures


def dataset(work: Work, hosts: list[Host]) -> Outcome:
    names, failures = hubs.dataset(hosts, str(work.step.dataset), str(work.step.to), work.check)
    return dict.fromkeys(names, str(work.step.dataset)), failures


def runtime(work: Work, hosts: list[Host]) -> Outcome:
    found = environment.provide(work.inventory, hosts, work.check)
    return dict.fromkeys(found.changed, "the runtime"), found.failures


def _few(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


ACTIONS: dict[str, Callable[[Work, list[Host]], Outcome]] = {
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
