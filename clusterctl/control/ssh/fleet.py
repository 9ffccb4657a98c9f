"""Logs in to many machines at once, and runs a function for each machine in parallel."""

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
    """Runs `step` for all hosts in parallel, and returns the results and the failures by host name.

    One host's failure does not stop the others.
    """
    pool = ThreadPoolExecutor(width)
    results: dict[str, T] = {}
    failures: Failures = {}
    try:
        futures = [(host.name, pool.submit(step, host)) for host in hosts]
        for name, future in futures:
            try:
                results[name] = future.result()
            except Error as error:
                failures[name] = error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results, failures


def grouped(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    """Groups (key, value) pairs into a list of values for each key, in the order of first appearance."""
    groups: dict[K, list[T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def failed(failures: Mapping[str, Error], title: str = "") -> Error:
    """Returns one error that names every failed node. Nodes with the same cause share a line."""
    causes = grouped((str(error), name) for name, error in failures.items())
    lines = []
    for cause, names in causes.items():
        line = f"{', '.join(names)}: {cause}"
        lines.append(line.replace("\n", "\n    "))
    message = "\n  ".join([title, *lines]) if title else "\n".join(lines)

    if all(isinstance(error, BadInput) for error in failures.values()):
        return BadInput(message)
    return Error(message)


class Fleet:
    """Opens and closes the SSH sessions of one clusterctl command.

    The shared logins (OpenSSH's ControlMaster connections) stay open after the command, until `log_out` is
    called.
    """

    def __init__(self, connect: Connect = openssh.connect) -> None:
        self._connect = connect
        self._hosts: dict[str, Host] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._hosts:
            _name, host = self._hosts.popitem()
            host.retired = True
            host.close()

    def open(self, logins: Mapping[str, Login]) -> tuple[dict[str, Host], Failures]:
        """Logs in to the hosts, and returns the open hosts and the failures by name.

        All hosts are first tried in parallel. Then, if there is a terminal, the hosts for which ssh must
        prompt are tried one at a time.
        """
        for name, login in logins.items():
            if name not in self._hosts:
                self._hosts[name] = Host(name, self._connect(login))
        hosts = {name: self._hosts[name] for name in logins}
        failures = _open_all(list(hosts.values()))

        for name in list(failures):
            _refuse_changed_keys(failures)
            needs_prompt = _why(failures.get(name)) in (Why.NEEDS_PERSON, Why.JUMP_NEEDS_PERSON)
            if needs_prompt and console.can_ask():
                # Hosts behind a jump host that refused all have the same error object.
                refusal = failures.pop(name)
                untried = [hosts[other] for other, error in failures.items() if error is refusal]
                failures = {other: error for other, error in failures.items() if error is not refusal}
                failures |= _open_at_terminal(hosts[name], untried)

        _refuse_changed_keys(failures)
        return {name: host for name, host in hosts.items() if name not in failures}, failures

    def open_nodes(self, inventory: Inventory, names: Iterable[str]) -> tuple[dict[str, Host], Failures]:
        """Logs in to these nodes of the inventory, and returns the open hosts and the failures by name."""
        hosts, failures = self.open({name: inventory.login(name) for name in names})
        for name, host in hosts.items():
            host.cluster = inventory.cluster.name
            host.ip = inventory.declared_ip(name)
        return hosts, failures

    def one(self, name: str, login: Login) -> Host:
        """Logs in to a single host and returns it, or raises an error if the login fails."""
        hosts, failures = self.open({name: login})
        if failures:
            raise failed(failures)
        return hosts[name]

    def log_out(self) -> None:
        """Ends the shared SSH logins to all hosts that this fleet has opened."""
        shared = [host for host in self._hosts.values() if isinstance(host.connection, openssh.OpenSSH)]
        each(shared, lambda host: host.connection.log_out())


_LOGIN_FAILED = Unreachable(
    "the login failed; ssh gave the reason above", "Check `user` and `key` in the inventory"
)


def _open_all(hosts: list[Host]) -> Failures:
    """Opens a session to each host without prompting, and returns the failures.

    Each jump host is tried once first. If a jump host refuses, the hosts behind it all get that error and
    are not tried, since fail2ban or sshd's PerSourcePenalties would ban the laptop after a few failed
    logins.
    """
    by_ssh = [host for host in hosts if isinstance(host.connection, openssh.OpenSSH)]
    jumps, _ = each(by_ssh, lambda host: host.connection.jump_to_pass())
    behind_jump = grouped((jumps[host.name], host) for host in by_ssh if jumps.get(host.name))
    first_of_each = [group[0] for group in behind_jump.values()]
    _, refusals = each(first_of_each, lambda host: host.connection.check_jump())

    failures: Failures = {}
    for group in behind_jump.values():
        refusal = refusals.get(group[0].name)
        if refusal:
            failures |= {host.name: refusal for host in group}

    remaining = [host for host in hosts if host.name not in failures]
    _, login_failures = each(remaining, _open)
    return failures | login_failures


def _open_at_terminal(host: Host, untried: list[Host]) -> Failures:
    """Logs in to `host` with ssh's prompts, then opens the `untried` hosts, and returns the failures.

    The untried hosts are behind the same jump host, so they share the new login to the jump host.
    """
    logged_in = _log_in(host)
    if logged_in:
        _, failures = each([host], Host.open)
    else:
        failures = {host.name: _LOGIN_FAILED}

    for name, error in _open_all(untried).items():
        failures[name] = error
        if _why(error) is Why.JUMP_NEEDS_PERSON:  # the user's ControlPath is none, or the password was wrong
            problem, fix = problem_and_fix(error)
            failures[name] = Unreachable(problem, fix, why=Why.NEEDS_PERSON) if logged_in else _LOGIN_FAILED
    return failures


def _open(host: Host) -> None:
    """Opens a session to the host, and retries twice if sshd closes the connection before the login.

    A jump host does that while many logins are under way, and a retry can share one of those logins.
    """
    for pause in (0.5, 1.5):
        try:
            return host.open()
        except Unreachable as error:
            if error.why is not Why.TURNED_AWAY:
                raise
        time.sleep(pause)
    host.open()


def _log_in(host: Host) -> bool:
    """Lets ssh prompt the user for a login to the host. Returns True if the login succeeded."""
    if not isinstance(host.connection, openssh.OpenSSH):
        return False
    console.say(f"Logging in to {host.name}")
    return host.connection.log_in()


def _why(error: Error | None) -> Why | None:
    return error.why if isinstance(error, Unreachable) else None


def _refuse_changed_keys(failures: Failures) -> None:
    """Raises an error, which stops the whole command, if the host key of any host has changed."""
    changed = {name: error for name, error in failures.items() if _why(error) is Why.CHANGED_KEY}
    if changed:
        raise failed(changed, "stopped before anything was done:")
