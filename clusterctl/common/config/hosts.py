"""Parses lists of hosts: names, ranges, MPI hostfiles, Ansible inventories and `ray up` files."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from clusterctl.common.config.ansible import SECTION, AnsibleInventory
from clusterctl.common.config.host_entry import (
    MAX_HOSTS,
    HostEntry,
    key_file,
    proxy_jump,
    read_yaml,
    split_address,
    too_many,
)
from clusterctl.common.config.load import read_text
from clusterctl.errors import BadInput

_RANGE = re.compile(r"\[([^]]*)]")
_YAML = re.compile(r"---|%YAML|\{|- |[^\s:]+:(?:\s|$)")  # its first line
_ANSIBLE_LINE = re.compile(r";|.*\sansible_\w+=|\S*\[\w*:\w+(?::\d+)?\]")


def entries(words: Iterable[str]) -> list[HostEntry]:
    """Return each host once, in order. A word is a file, or else names hosts."""
    hosts: dict[tuple[str, str | None], HostEntry] = {}
    for word in words:
        is_file = "/" in word or os.path.isfile(word) or word.endswith((".ini", ".yml", ".yaml"))  # noqa: PTH113
        for entry in _file(Path(word)) if is_file else _lines([word], in_file=False):
            known = hosts.get((entry.address, entry.jump), entry)
            hosts[entry.address, entry.jump] = replace(known, slots=entry.slots or known.slots)
            if len(hosts) > MAX_HOSTS:
                raise too_many(word)
    if not hosts:
        raise BadInput("no host was named; give names, a range like 'gpu[01-04]', or a hostfile")
    return list(hosts.values())


def _file(path: Path) -> Iterable[HostEntry]:
    text = read_text(path)
    lines = [kept for line in text.splitlines() if (kept := line.partition("#")[0].strip())]
    if lines and lines[0].startswith("$ANSIBLE_VAULT"):
        raise BadInput(f"{path} is encrypted by ansible-vault; name a decrypted copy, or the hosts")
    if lines and _YAML.match(lines[0]):
        document = read_yaml(path, text)
        if isinstance(document, dict) and "provider" in document:
            return _ray_up(document, path)
        if isinstance(document, dict) and all(isinstance(body, dict | None) for body in document.values()):
            return AnsibleInventory(path).read_yaml(document)
        raise BadInput(
            f"{path} is YAML, but neither an Ansible inventory that lists its hosts nor a file for `ray up`; "
            "name the hosts, or a file with one on each line"
        )
    if any(SECTION.fullmatch(line) or _ANSIBLE_LINE.match(line) for line in lines):
        return AnsibleInventory(path).read_ini(text)
    return _lines(lines, in_file=True)


def _lines(lines: list[str], in_file: bool) -> Iterator[HostEntry]:
    """Read Open MPI's and DeepSpeed's `host slots=8`, and in a file MPICH's and Intel MPI's `host:8`."""
    counted: dict[str, int] = {}  # MPICH adds up the lines of one host
    for fields in filter(None, (line.partition("#")[0].split() for line in lines)):
        options = dict(re.findall(r"([\w-]+) ?= ?([^\s,]+)", " ".join(fields[1:])))
        given = int(options["slots"]) if re.fullmatch(r"\d{1,9}", options.get("slots", "")) else None
        for pattern in re.findall(r"(?:\[[^]]*]|[^,])+", fields[0]):
            for address in islice(_expand(pattern), MAX_HOSTS + 1):
                (user, host, port) = split_address(address)
                slots = given
                if in_file and port and given is None and not _is_ssh_port(port):
                    slots = counted[host] = counted.get(host, 0) + port
                    port = None
                yield HostEntry(host, user=user or options.get("user"), port=port, slots=slots)


def _is_ssh_port(number: int) -> bool:
    """Whether the number of `host:N` is too large or too odd to count a machine's processes."""
    return number >= 1024 or number % 100 == 22 or number == 443


def _ray_up(document: dict[str, Any], path: Path) -> list[HostEntry]:
    provider, auth = (
        table if isinstance(table := document.get(key), dict) else {} for key in ("provider", "auth")
    )
    if provider.get("type", "local") != "local" or not provider.get("head_ip"):
        raise BadInput(
            f"{path} is a file for `ray up` that lists no machines: that takes provider.type: local and "
            "provider.head_ip. Start the machines, and name their addresses"
        )
    head = provider["head_ip"]
    workers = provider.get("worker_ips") or []
    if not (isinstance(workers, list) and all(isinstance(one, str) for one in [head, *workers])):
        raise BadInput(f"{path}: for `ray up`, provider.head_ip is an address, and worker_ips a list of them")
    user = str(auth.get("ssh_user") or "") or None
    jump = proxy_jump(proxy := str(auth.get("ssh_proxy_command") or ""))
    unread = [
        key for key in document if document[key] and re.match(r"docker|file_mounts$|.*setup_", str(key))
    ]
    unread += ["ssh_proxy_command"] if proxy and not jump else []
    warning = f"{path}: only the machines and the login are carried over, and not {', '.join(unread)}"
    key = key_file(auth.get("ssh_private_key"), path)
    outside = provider.get("external_head_ip")
    first = HostEntry(str(outside or head), head, user, None, key, jump, warning=warning if unread else None)
    if outside:  # the other addresses are private, and Ray too reaches them from the head
        jump = ",".join(filter(None, [jump, first.address]))
    return [first, *(HostEntry(one, one, user, None, key, jump) for one in workers if one != head)]


def _expand(pattern: str) -> Iterator[str]:
    found = _RANGE.search(pattern)
    if not found:
        yield pattern
        return
    for part in found[1].split(","):
        span = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise BadInput(
                f"{pattern}: [{found[1]}] is not a range; write it like gpu[01-04] or gpu[1,3,5-7]"
            )
        for number in range(int(span[1]), int(span[2] or span[1]) + 1):
            for rest in _expand(pattern[found.end() :]):
                yield f"{pattern[: found.start()]}{number:0{len(span[1])}}{rest}"
