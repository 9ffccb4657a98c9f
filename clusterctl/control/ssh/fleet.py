"""Many machines at once: logging in to them, and running a step on each."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import fabric

from clusterctl.common.config.inventory import Inventory, Login
from clusterctl.control import console
from clusterctl.control.ssh import openssh
from clusterctl.control.ssh.diagnose import Unreachable, Why
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput, Error, problem_and_fix

T = TypeVar("T")
K = TypeVar("K")
Connect = Callable[[Login], fabric.Connection]
Failures = dict[str, Error]

WIDTH = 64  # machines that are worked on at one time


def each(
    hosts: Iterable[Host], step: Callable[[Host], T], width: int = WIDTH
) -> tuple[dict[str, T], Failures]:
    """Runs `step` on all hosts, lets every one finish, and returns the results and failures by name."""
    pool = ThreadPoolExecutor(width)
    results: dict[str, T] = {}
    failures: Failures = {}
    try:
        for name, future in [(host.name, pool.submit(step, host)) for host in hosts]:
            try:
                results[name] = future.result()
            except Error as error:
                failures[name] = error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results, failures


def grouped(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    """Returns the values of each key, in the order of first appearance."""
    groups: dict[K, list[T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def failed(failures: Mapping[str, Error], title: str = "") -> Error:
    """Returns one error that names every failed node. Nodes with the same cause share a line."""
    causes = grouped((str(error), name) for name, error in failures.items())
    lines = [f"{', '.join(names)}: {cause}".replace("\n", "\n    ") for cause, names in causes.items()]
    kind = BadInput if all(isinstance(error, BadInput) for error in failures.values()) else Error
    return kind("\n  ".join([title, *lines]) if title else "\n".join(lines))


class Fleet:
    """The SSH sessions of one command. Their shared logins stay open after it, until `log_out`."""

    def __init__(self, connect: Connect = openssh.connect) -> None:
        self._connect = connect
        self._hosts: dict[str, Host] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._hosts:
            host = self._hosts.popitem()[1]
            host.retired = True
            host.close()

    def open(self, logins: Mapping[str, Login]) -> tuple[dict[str, Host], Failures]:
        """Logs in to all hosts at once; then, at a terminal, one at a time to those where ssh must prompt."""
        for name, login in logins.items():
            if name not in self._hosts:
                self._hosts[name] = Host(name, self._connect(login))
        hosts = {name: self._hosts[name] for name in logins}
        failures = _open_all(list(hosts.values()))
        for name in list(failures):
            _refuse_changed_keys(failures)
            if _why(failures.get(name)) in (Why.NEEDS_PERSON, Why.JUMP_NEEDS_PERSON) and console.can_ask():
                refusal = failures.pop(name)
                untried = [hosts[other] for other, error in failures.items() if error is refusal]
                failures = {other: error for other, error in failures.items() if error is not refusal}
                failures |= _open_at_terminal(hosts[name], untried)
        _refuse_changed_keys(failures)
        return {name: host for name, host in hosts.items() if name not in failures}, failures

    def open_nodes(self, inventory: Inventory, names: Iterable[str]) -> tuple[dict[str, Host], Failures]:
        hosts, failures = self.open({name: inventory.login(name) for name in names})
        for name, host in hosts.items():
            host.cluster, host.ip = inventory.cluster.name, inventory.declared_ip(name)
        return hosts, failures

    def one(self, name: str, login: Login) -> Host:
        hosts, failures = self.open({name: login})
        if failures:
            raise failed(failures)
        return hosts[name]

    def log_out(self) -> None:
        shared = [host for host in self._hosts.values() if isinstance(host.connection, openssh.OpenSSH)]
        each(shared, lambda host: host.connection.log_out())


_GAVE_UP = Unreachable(
    "the login failed; ssh gave the reason above", "Check `user` and `key` in the inventory"
)


def _open_all(hosts: list[Host]) -> Failures:
    """Tries each jump host once first. If it refuses, the hosts behind it get that one error, untried:
    a few failed logins get this machine banned, by fail2ban or by sshd's PerSourcePenalties.
    """
    by_ssh = [host for host in hosts if isinstance(host.connection, openssh.OpenSSH)]
    jumps, _ = each(by_ssh, lambda host: host.connection.jump_to_pass())
    groups = grouped((jumps[host.name], host) for host in by_ssh if jumps.get(host.name)).values()
    _, refusals = each([group[0] for group in groups], lambda host: host.connection.check_jump())
    failures = {
        host.name: error for group in groups if (error := refusals.get(group[0].name)) for host in group
    }
    return failures | each([host for host in hosts if host.name not in failures], _open)[1]


def _open_at_terminal(host: Host, untried: list[Host]) -> Failures:
    """Lets ssh prompt for `host`. The hosts behind the same jump host then share that login to it."""
    got_in = _log_in(host)
    failures: Failures = each([host], Host.open)[1] if got_in else {host.name: _GAVE_UP}
    for name, error in _open_all(untried).items():
        failures[name] = error
        if _why(error) is Why.JUMP_NEEDS_PERSON:  # the user's ControlPath is none, or the password was wrong
            problem, fix = problem_and_fix(error)
            failures[name] = Unreachable(problem, fix, why=Why.NEEDS_PERSON) if got_in else _GAVE_UP
    return failures


def _open(host: Host) -> None:
    """Retries, since a jump host refuses logins while many are under way. A retry shares one of those."""
    for pause in (0.5, 1.5):
        try:
            return host.open()
        except Unreachable as error:
            if error.why is not Why.TURNED_AWAY:
                raise
        time.sleep(pause)
    host.open()


def _log_in(host: Host) -> bool:
    if not isinstance(host.connection, openssh.OpenSSH):
        return False
    console.say(f"Logging in to {host.name}")
    return host.connection.log_in()


def _why(error: Error | None) -> Why | None:
    return error.why if isinstance(error, Unreachable) else None


def _refuse_changed_keys(failures: Failures) -> None:
    changed = {name: error for name, error in failures.items() if _why(error) is Why.CHANGED_KEY}
    if changed:
        raise failed(changed, "stopped before anything was done:")
