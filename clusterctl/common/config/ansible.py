"""Reads the hosts of an Ansible inventory, in INI or YAML, with the variables that say how to log in.

Ansible's own `ansible-inventory` cannot do this for us. It does not keep the file's order of hosts, which
decides the head, and it fails on an encrypted file in `group_vars` unless it has the vault's password.
"""

import re
import shlex
import string
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from clusterctl.common.config.host_entry import (
    MAX_HOSTS,
    HostEntry,
    key_file,
    proxy_jump,
    read_yaml,
    split_address,
    too_many,
)
from clusterctl.common.config.inventory import LOCAL
from clusterctl.errors import BadInput

Variables = dict[str, Any]
SECTION = re.compile(r"\[([^:\]\s]+)(?::(\w+))?\]\s*(?:[#;].*)?")
OVER_SSH = ("ssh", "smart", "paramiko", "paramiko_ssh")
SUFFIXES = ("", ".yml", ".yaml", ".json")  # of the files in group_vars and host_vars


class AnsibleInventory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.hosts: dict[str, Variables] = {}  # in the file's order
        self.host_groups: dict[str, set[str]] = defaultdict(set)
        self.parents: dict[str, set[str]] = defaultdict(set)
        self.group_variables: dict[str, Variables] = defaultdict(dict)

    def read_ini(self, text: str) -> list[HostEntry]:
        group = "ungrouped"
        kind = "hosts"
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            place = f"{self.path}, line {number}"
            if not line or line[0] in "#;":
                continue
            section = SECTION.fullmatch(line)
            if section:
                group = section[1]
                kind = section[2] or "hosts"
                if kind not in ("hosts", "vars", "children"):
                    raise BadInput(f"{place}: an Ansible section is [NAME], [NAME:vars] or [NAME:children]")
            elif kind == "children":
                self.parents[line.split()[0]].add(group)
            elif kind == "vars":
                self.group_variables[group] |= _assignments([line], place)
            else:
                try:
                    pattern, *words = shlex.split(line, comments=True)
                except ValueError:
                    raise BadInput(f"{place}: a quote is not closed; close it") from None
                self._add(pattern, group, _assignments(words, place))
        return self._entries()

    def read_yaml(self, document: dict[Any, Any]) -> list[HostEntry]:
        seen: set[tuple[str, int]] = set()  # an anchor may repeat a group, even within itself

        def visit(group: str, body: Any) -> None:
            if (group, id(body)) in seen:
                return
            seen.add((group, id(body)))
            for part, content in self._mapping(body, group).items():
                content = {content: None} if isinstance(content, str) and part != "vars" else content
                if part not in ("hosts", "vars", "children"):
                    raise BadInput(
                        f"{self.path}: {group}.{part}: a group of an Ansible inventory holds only hosts, "
                        "vars and children; put machines under hosts"
                    )
                for name, value in self._mapping(content, f"{group}.{part}").items():
                    if part == "vars":
                        self.group_variables[group][name] = value
                    elif part == "hosts":
                        self._add(name, group, self._mapping(value, f"{group}.hosts.{name}"))
                    else:
                        self.parents[name].add(group)
                        visit(name, value)

        for group, body in document.items():
            visit(str(group), body)
        return self._entries()

    def _mapping(self, value: Any, key: str) -> Variables:
        if value is not None and not isinstance(value, dict):
            raise BadInput(
                f"{self.path}: {key} must be a mapping in an Ansible inventory, with `NAME:` lines"
            )
        return {str(name): item for name, item in (value or {}).items()}

    def _add(self, pattern: str, group: str, variables: Variables) -> None:
        for address in islice(self._expand(pattern), MAX_HOSTS + 1):
            user, name, port = split_address(address)
            inline = {key: value for key, value in (("ansible_user", user), ("ansible_port", port)) if value}
            self.hosts.setdefault(name, inline).update(variables)
            self.host_groups[name].add(group)
        if len(self.hosts) > MAX_HOSTS:
            raise too_many(self.path)

    def _expand(self, pattern: str) -> Iterator[str]:
        found = re.search(r"\[([^]]*)]", pattern)
        if not found:
            yield pattern
            return
        parts: Iterator[str] = iter(())
        span = re.fullmatch(r"(\d{0,9}):(\d{1,9})(?::([1-9]\d{0,8}))?", found[1])
        if span:
            numbers = range(int(span[1] or 0), int(span[2]) + 1, int(span[3] or 1))
            parts = (str(number).zfill(len(span[1])) for number in numbers)
        elif span := re.fullmatch(r"([a-zA-Z]):([a-zA-Z])(?::([1-9]\d{0,8}))?", found[1]):
            first, last = map(string.ascii_letters.index, span.group(1, 2))
            parts = iter(string.ascii_letters[first : last + 1 : int(span[3] or 1)])
        listed = [*islice(parts, MAX_HOSTS + 1)]
        if not listed:
            raise BadInput(f"{self.path}: {found[0]} is not a range of Ansible's; write it like gpu[01:04]")
        for part in listed:
            yield from (
                pattern[: found.start()] + part + rest for rest in self._expand(pattern[found.end() :])
            )

    def _entries(self) -> list[HostEntry]:
        """Variables override each other as in Ansible: a child's over a parent's, and a host's over all."""
        depths = self._depths()
        beside = {group: self._variables_beside("group_vars", group) for group in depths}

        def rank(group: str) -> tuple[int, int, str]:
            priority = str(self.group_variables[group].get("ansible_group_priority", 1))
            return depths[group], int(priority) if re.fullmatch(r"-?\d{1,9}", priority) else 1, group

        entries = []
        for name, own in self.hosts.items():
            groups = {"all", *self.host_groups[name]}
            while more := {parent for group in groups for parent in self.parents[group]} - groups:
                groups |= more
            ordered = sorted(groups - {"ungrouped"} if len(groups) > 2 else groups, key=rank)
            layers = [*map(self.group_variables.__getitem__, ordered), *map(beside.__getitem__, ordered)]
            layers += [own, self._variables_beside("host_vars", name)]
            entries.append(
                self._entry(name, {key: value for layer in layers for key, value in layer.items()})
            )
        return entries

    def _depths(self) -> dict[str, int]:
        depths = {"all": 0}
        groups = set(self.parents).union(*self.parents.values(), *self.host_groups.values()) - {"all"}
        while ready := [group for group in groups if self.parents[group] <= depths.keys()]:
            depths |= {
                group: 1 + max(map(depths.__getitem__, self.parents[group]), default=0) for group in ready
            }
            groups -= set(ready)
        if groups or self.parents["all"]:
            names = ", ".join(sorted(groups or ["all"]))
            raise BadInput(f"{self.path}: among the groups {names}, one is its own child; break the circle")
        return depths

    def _variables_beside(self, folder: str, name: str) -> Variables:
        """Read group_vars/NAME or host_vars/NAME, a file or a folder. An encrypted file is skipped."""
        paths = [self.path.parent / folder / f"{name[:200]}{suffix}" for suffix in SUFFIXES]
        found = next((path for path in paths if path.exists()), None)
        files = [] if not found else sorted(found.rglob("[!.]*")) if found.is_dir() else [found]
        documents = [
            read_yaml(file) for file in files if file.is_file() and (file == found or file.suffix in SUFFIXES)
        ]
        return {key: value for one in documents if isinstance(one, dict) for key, value in one.items()}

    def _entry(self, name: str, variables: Variables) -> HostEntry:
        known = variables | {"inventory_hostname": name, "inventory_dir": self.path.absolute().parent}

        def setting(*keys: str) -> str:
            key = next((key for key in keys if variables.get(key) is not None), "")
            text = str(variables.get(key, ""))
            for _ in range(4):
                text = re.sub(
                    r"\{\{ *(\w+) *\}\}", lambda found: str(known.get(found[1], found[0])), text[:4096]
                )
            if re.search(r"\{[{%]|\$ANSIBLE_VAULT", text):
                raise BadInput(
                    f"{self.path}: {key} of {name} is a template or a secret that only Ansible can read; "
                    "write its value, or name the hosts on the command line"
                )
            return text

        connection = setting("ansible_connection").rpartition(".")[2] or "ssh"
        if connection == "local":
            return HostEntry(LOCAL, name)
        if connection not in OVER_SSH:
            raise BadInput(
                f"{self.path}: {name} is reached by {connection}, and a node needs SSH; leave it out"
            )
        port = setting("ansible_ssh_port", "ansible_port")
        if not re.fullmatch(r"\d{0,5}", port):
            raise BadInput(f'{self.path}: ansible_port of {name} is "{port}"; make it a number')
        jump, unread = _jump(f"{setting('ansible_ssh_common_args')} {setting('ansible_ssh_extra_args')}")
        return HostEntry(
            setting("ansible_ssh_host", "ansible_host") or name,
            name,
            user=setting("ansible_ssh_user", "ansible_user") or None,
            port=int(port) if port else None,
            key=key_file(setting("ansible_ssh_private_key_file", "ansible_private_key_file"), self.path),
            jump=jump,
            warning=f"{self.path}: ssh's arguments are not carried over; put them in ~/.ssh/config"
            if unread
            else None,
        )


def _assignments(words: list[str], place: str) -> Variables:
    pairs = [[part.strip() for part in word.split("=", 1)] for word in words]
    if not all(len(pair) == 2 and pair[0] for pair in pairs):
        raise BadInput(f"{place}: an Ansible inventory has NAME=VALUE here; correct the line")
    return {
        key: re.sub(r"""^(['"])(.*)\1\s*(?:#.*)?$|^(\d+)\s+#.*""", r"\2\3", value) for key, value in pairs
    }


def _jump(arguments: str) -> tuple[str | None, bool]:
    """Return the jump host in ssh's arguments, and whether they hold more."""
    found = re.search(
        r"""(?i:-o ?['"]?ProxyJump[= ]|(?-i:-J) ?)['"]?([^\s'"]+)['"]?"""
        r"""|(?i:-o ?['"]?ProxyCommand[= ])['"]?([^'"]+)['"]""",
        arguments,
    )
    jump = found and (found[1] or proxy_jump(found[2]))
    return jump or None, bool((arguments.replace(found[0], "") if found and jump else arguments).strip())
