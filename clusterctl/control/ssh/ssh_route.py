"""The route by which `ssh` reaches a host, as `ssh -G` tells it.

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
_DECIDING = (  # the settings that can lead to another machine, or to another account on it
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
    """A host on a route."""

    name: str  # as ssh was given it
    settings: dict[str, str]
    route: str  # equal for two hops only if they are reached the same way
    jumps: tuple["Hop", ...]  # the jump hosts before it, the nearest to this machine first
    needs_own_socket: bool  # a ControlPath of the user's could be that of a login along another route


def resolve(ssh: list[str], options: list[str], name: str, depth: int = 0) -> Hop:
    """Returns the host that the command `ssh` reaches with these options."""
    if depth > MAX_HOPS:
        raise BadInput(f"the jump hosts before {name} form a circle; mend ProxyJump in ~/.ssh/config")
    settings = _settings([*ssh, *options, "--", name])
    jumps: tuple[Hop, ...] = ()
    before = ""
    chain = settings.get("proxyjump")
    if chain:
        last = _last_jump(ssh, _expanded(chain, name, settings), depth + 1)
        jumps = (*last.jumps, last)
        before = last.route
    elif proxy := settings.get("proxycommand"):
        before = _proxy_route(_expanded(proxy, name, settings))
    own_socket = bool(before) or _socket_ignores(options, ssh, name, settings)
    return Hop(name, settings, repr([before, _deciding(settings)]), jumps, own_socket)


def _settings(command: list[str]) -> dict[str, str]:
    """The values of a repeated setting are lines of one text."""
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


def _deciding(settings: dict[str, str]) -> list[str]:
    return [settings.get(key, "") for key in _DECIDING]


def _expanded(text: str, name: str, settings: dict[str, str]) -> str:
    tokens = {"h": "hostname", "p": "port", "r": "user", "k": "hostkeyalias"}
    values = {token: settings.get(key, name) for token, key in tokens.items()} | {"n": name, "%": "%"}
    return re.sub("%(.)", lambda found: values.get(found[1], found[0]), text)


def _last_jump(ssh: list[str], chain: str, depth: int) -> Hop:
    earlier, _, last = chain.rpartition(",")
    parts = _JUMP.fullmatch(last)
    assert parts
    flags = (("-l", parts["user"]), ("-p", parts["port"]), ("-J", earlier))
    options = [word for flag, value in flags if value for word in (flag, value)]
    return resolve(ssh, options, parts["address"] or parts["name"], depth)


def _proxy_route(command: str) -> str:
    """Returns the command, the variables that steer it, and where it leads if it is itself an `ssh`."""
    named = re.findall(r"\$\{?(\w+)", command)
    steering = [
        item for item in os.environ.items() if item[0] in named or item[0].startswith(_CLOUD_VARIABLES)
    ]
    try:
        words = shlex.split(os.path.expandvars(command.removeprefix("exec ")))
        inner = _settings(words) if words and PurePath(words[0]).name == "ssh" else {}
    except (ValueError, OSError):  # the session will report it
        inner = {}
    return repr(
        [command, sorted(steering), _deciding(inner), inner.get("proxyjump"), inner.get("proxycommand")]
    )


def _socket_ignores(options: list[str], ssh: list[str], name: str, settings: dict[str, str]) -> bool:
    """Whether the options change the port or the user, but not the user's ControlPath."""
    if not options or "controlpath" not in settings:
        return False
    plain = _settings([*ssh, "--", name])
    changed = {key for key in ("port", "user", "controlpath") if plain.get(key) != settings.get(key)}
    return bool(changed) and "controlpath" not in changed
