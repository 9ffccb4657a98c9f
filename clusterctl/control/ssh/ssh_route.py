"""Works out the route by which `ssh` reaches a host, from the output of `ssh -G`.

One address can be two machines, behind two jump hosts. OpenSSH's own name for a shared login, `%C`, omits the
jump hosts before 9.6, and always their settings and the proxy command.
"""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import PurePath

from clusterctl.errors import BadInput, Error

MAX_HOPS = 16
_ROUTE_SETTINGS = (  # the settings that can lead to another machine, or to another account on it
    "hostname",
    "port",
    "user",
    "hostkeyalias",
    "addressfamily",
    "bindaddress",
    "bindinterface",
    "identityfile",
    "certificatefile",
)
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "CLOUDSDK_", "KUBECONFIG", "TELEPORT_")  # a proxy's choice of account
_JUMP = re.compile(r"(?:ssh://)?(?:(?P<user>.*)@)?(?:\[(?P<address>.*)\]|(?P<name>.*?))(?::(?P<port>\d+))?")


@dataclass(frozen=True)
class Hop:
    """One host on an SSH route, either a jump host or the destination, with its ssh settings."""

    name: str  # as ssh was given it
    settings: dict[str, str]
    route: str  # equal for two hops only if they are reached the same way
    jumps: tuple["Hop", ...]  # the jump hosts before it, the nearest to this machine first
    needs_own_socket: bool  # a ControlPath of the user's could be that of a login along another route


def resolve(ssh: list[str], options: list[str], name: str, depth: int = 0) -> Hop:
    """Returns the settings of, and the route to, the host that `ssh` reaches with these options and name."""
    if depth > MAX_HOPS:
        raise BadInput(f"the jump hosts before {name} form a circle; correct ProxyJump in ~/.ssh/config")
    settings = _settings([*ssh, *options, "--", name])
    jumps: tuple[Hop, ...] = ()
    before = ""
    chain = settings.get("proxyjump")
    if chain:
        last = _last_jump(ssh, _expanded(chain, name, settings), depth + 1)
        jumps = (*last.jumps, last)
        before = last.route
    elif settings.get("proxycommand"):
        before = _proxy_route(_expanded(settings["proxycommand"], name, settings))

    own_socket = bool(before) or _socket_ignores(options, ssh, name, settings)
    return Hop(name, settings, repr([before, _route_settings(settings)]), jumps, own_socket)


def _settings(command: list[str]) -> dict[str, str]:
    """Runs an ssh command with -G, and returns the settings that it prints.

    The values of a repeated setting are joined with newlines.
    """
    program, *arguments = command
    try:
        done = subprocess.run(
            [program, "-G", *arguments], capture_output=True, text=True, errors="replace", timeout=30
        )
    except subprocess.TimeoutExpired:
        raise Error("`ssh -G` did not end in 30 s; check the Match exec lines of ~/.ssh/config") from None
    found: dict[str, str] = {}
    for line in done.stdout.splitlines():
        key, _, value = line.partition(" ")
        found[key] = f"{found[key]}\n{value}" if key in found else value
    return found


def _route_settings(settings: dict[str, str]) -> list[str]:
    """Returns the values of the ssh settings that decide which machine and account are reached."""
    return [settings.get(key, "") for key in _ROUTE_SETTINGS]


def _expanded(text: str, name: str, settings: dict[str, str]) -> str:
    """Replaces ssh's tokens, such as %h and %p, in the value of ProxyJump or ProxyCommand."""
    tokens = {"h": "hostname", "p": "port", "r": "user", "k": "hostkeyalias"}
    values = {token: settings.get(key, name) for token, key in tokens.items()} | {"n": name, "%": "%"}
    return re.sub("%(.)", lambda found: values.get(found[1], found[0]), text)


def _last_jump(ssh: list[str], chain: str, depth: int) -> Hop:
    """Resolves the last jump host of a ProxyJump chain, which is reached through the earlier ones."""
    earlier, _, last = chain.rpartition(",")
    parts = _JUMP.fullmatch(last)
    assert parts
    flags = (("-l", parts["user"]), ("-p", parts["port"]), ("-J", earlier))
    options = []
    for flag, value in flags:
        if value:
            options += [flag, value]
    return resolve(ssh, options, parts["address"] or parts["name"], depth)


def _proxy_route(command: str) -> str:
    """Returns a text that identifies where a ProxyCommand leads.

    The text holds the command, the environment variables that affect it and, if the command is itself an
    `ssh`, its settings.
    """
    named = re.findall(r"\$\{?(\w+)", command)
    variables = []
    for name, value in os.environ.items():
        if name in named or name.startswith(_CLOUD_VARIABLES):
            variables.append((name, value))

    try:
        words = shlex.split(os.path.expandvars(command.removeprefix("exec ")))
        is_ssh = bool(words) and PurePath(words[0]).name == "ssh"
        inner = _settings(words) if is_ssh else {}
    except (ValueError, OSError):  # the session will report the problem
        inner = {}

    proxies = [inner.get("proxyjump"), inner.get("proxycommand")]
    return repr([command, sorted(variables), _route_settings(inner), *proxies])


def _socket_ignores(options: list[str], ssh: list[str], name: str, settings: dict[str, str]) -> bool:
    """True if the ssh options change the port or the user, while the user's ControlPath stays the same.

    A session could then join a shared login to the wrong port or account.
    """
    if not options or "controlpath" not in settings:
        return False
    plain = _settings([*ssh, "--", name])
    changed = {key for key in ("port", "user", "controlpath") if plain.get(key) != settings.get(key)}
    return bool(changed) and "controlpath" not in changed
