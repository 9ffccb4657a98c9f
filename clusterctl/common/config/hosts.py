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
_YAML = re.compile(r"---|%YAML|\{|- |[^\s:]+:(?:\s|$)")  # matches the first line of a YAML file
_UNREAD_RAY_KEY = re.compile(r"docker|file_mounts$|.*setup_")  # settings of `ray up` that we do not take over
_ANSIBLE_LINE = re.compile(r";|.*\sansible_\w+=|\S*\[\w*:\w+(?::\d+)?\]")


def entries(words: Iterable[str]) -> list[HostEntry]:
    """Returns the hosts that the command line names, each host once, in the order given.

    Each word is either a file that lists hosts, or host names and ranges such as gpu[01-04].
    """
    hosts: dict[tuple[str, str | None], HostEntry] = {}
    for word in words:
        is_file = "/" in word or os.path.isfile(word) or word.endswith((".ini", ".yml", ".yaml"))  # noqa: PTH113
        named = _file(Path(word)) if is_file else _lines([word], in_file=False)
        for entry in named:
            known = hosts.get((entry.address, entry.jump), entry)
            hosts[entry.address, entry.jump] = replace(known, slots=entry.slots or known.slots)
            if len(hosts) > MAX_HOSTS:
                raise too_many(word)
    if not hosts:
        raise BadInput("no host was named; give names, a range like 'gpu[01-04]', or a hostfile")
    return list(hosts.values())


def _file(path: Path) -> Iterable[HostEntry]:
    """Returns the hosts in a file, after detecting its format: `ray up`, Ansible or an MPI hostfile."""
    text = read_text(path)
    without_comments = [line.partition("#")[0].strip() for line in text.splitlines()]
    lines = [line for line in without_comments if line]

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
    """Yields the hosts on the lines of a hostfile, or in one word of the command line.

    `host slots=8` is Open MPI's and DeepSpeed's form. In a file, `host:8` is also read as a count of slots,
    as MPICH and Intel MPI write it.
    """
    counted: dict[str, int] = {}  # MPICH adds up the lines of one host
    for line in lines:
        fields = line.partition("#")[0].split()
        if not fields:
            continue

        options = dict(re.findall(r"([\w-]+) ?= ?([^\s,]+)", " ".join(fields[1:])))
        given = int(options["slots"]) if re.fullmatch(r"\d{1,9}", options.get("slots", "")) else None
        for pattern in re.findall(r"(?:\[[^]]*]|[^,])+", fields[0]):
            for address in islice(_expand(pattern), MAX_HOSTS + 1):
                user, host, port = split_address(address)
                slots = given
                if in_file and port and given is None and not _is_ssh_port(port):
                    slots = counted.get(host, 0) + port
                    counted[host] = slots
                    port = None
                yield HostEntry(host, user=user or options.get("user"), port=port, slots=slots)


def _is_ssh_port(number: int) -> bool:
    """Returns whether the N of `host:N` looks like an SSH port, and not like a count of processes."""
    return number >= 1024 or number % 100 == 22 or number == 443


def _table(document: dict[str, Any], key: str) -> dict[str, Any]:
    """Returns the mapping under `key`, or an empty dict if the key is missing or holds something else."""
    table = document.get(key)
    return table if isinstance(table, dict) else {}


def _ray_up(document: dict[str, Any], path: Path) -> list[HostEntry]:
    """Returns the head and the workers that a cluster file for `ray up` lists, with their SSH login."""
    provider = _table(document, "provider")
    auth = _table(document, "auth")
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
    proxy = str(auth.get("ssh_proxy_command") or "")
    jump = proxy_jump(proxy)
    key = key_file(auth.get("ssh_private_key"), path)

    unread = [name for name, value in document.items() if value and _UNREAD_RAY_KEY.match(str(name))]
    if proxy and not jump:
        unread.append("ssh_proxy_command")
    warning = None
    if unread:
        warning = f"{path}: only the machines and the login are carried over, and not {', '.join(unread)}"

    external_address = provider.get("external_head_ip")
    head_entry = HostEntry(str(external_address or head), head, user, None, key, jump, warning=warning)
    if external_address:  # the workers' addresses are private, and Ray too reaches them through the head
        jump = ",".join(filter(None, [jump, head_entry.address]))
    worker_entries = [
        HostEntry(worker, worker, user, None, key, jump) for worker in workers if worker != head
    ]
    return [head_entry, *worker_entries]


def _expand(pattern: str) -> Iterator[str]:
    """Yields every host name in a pattern with ranges, such as gpu[01-04] or gpu[1,3,5-7]."""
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
