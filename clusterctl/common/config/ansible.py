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
    """Collects the hosts, groups and variables of one Ansible inventory file, as it is parsed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.hosts: dict[str, Variables] = {}  # in the file's order
        self.host_groups: dict[str, set[str]] = defaultdict(set)
        self.parents: dict[str, set[str]] = defaultdict(set)
        self.group_variables: dict[str, Variables] = defaultdict(dict)

    def read_ini(self, text: str) -> list[HostEntry]:
        """Parses an Ansible inventory in INI form, and returns its hosts in the file's order."""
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
        """Reads a parsed Ansible inventory in YAML form, and returns its hosts in the file's order."""
        seen: set[tuple[str, int]] = set()  # an anchor may repeat a group, even within itself

        def visit(group: str, body: Any) -> None:
            if (group, id(body)) in seen:
                return
            seen.add((group, id(body)))
            for part, content in self._mapping(body, group).items():
                if isinstance(content, str) and part != "vars":  # a single host or child group
                    content = {content: None}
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
        """Returns a YAML value as a dict with string keys. Refuses anything but a mapping or null."""
        if value is not None and not isinstance(value, dict):
            raise BadInput(
                f"{self.path}: {key} must be a mapping in an Ansible inventory, with `NAME:` lines"
            )
        return {str(name): item for name, item in (value or {}).items()}

    def _add(self, pattern: str, group: str, variables: Variables) -> None:
        """Adds the hosts of a pattern such as gpu[01:04] to a group, with their variables."""
        for address in islice(self._expand(pattern), MAX_HOSTS + 1):
            user, name, port = split_address(address)
            inline: Variables = {}
            if user:
                inline["ansible_user"] = user
            if port:
                inline["ansible_port"] = port
            self.hosts.setdefault(name, inline).update(variables)
            self.host_groups[name].add(group)
        if len(self.hosts) > MAX_HOSTS:
            raise too_many(self.path)

    def _expand(self, pattern: str) -> Iterator[str]:
        """Yields every host name in a pattern with Ansible's ranges, such as gpu[01:04] or rack[a:c]."""
        found = re.search(r"\[([^]]*)]", pattern)
        if not found:
            yield pattern
            return

        values = list(islice(_range_values(found[1]), MAX_HOSTS + 1))
        if not values:
            raise BadInput(f"{self.path}: {found[0]} is not a range of Ansible's; write it like gpu[01:04]")

        prefix = pattern[: found.start()]
        for value in values:
            for rest in self._expand(pattern[found.end() :]):
                yield prefix + value + rest

    def _entries(self) -> list[HostEntry]:
        """Returns an entry for each host, after merging the variables of the host and of its groups.

        As in Ansible, a child group's variables override its parent's, and a host's override all groups'.
        """
        depths = self._depths()
        from_files = {group: self._variables_beside("group_vars", group) for group in depths}

        def rank(group: str) -> tuple[int, int, str]:
            written = str(self.group_variables[group].get("ansible_group_priority", 1))
            priority = int(written) if re.fullmatch(r"-?\d{1,9}", written) else 1
            return depths[group], priority, group

        entries = []
        for name, host_variables in self.hosts.items():
            groups = sorted(self._groups_of(name), key=rank)
            variables: Variables = {}
            for group in groups:
                variables |= self.group_variables[group]
            for group in groups:
                variables |= from_files[group]
            variables |= host_variables
            variables |= self._variables_beside("host_vars", name)
            entries.append(self._entry(name, variables))
        return entries

    def _groups_of(self, host: str) -> set[str]:
        """Returns all groups of a host, with their ancestors. "ungrouped" counts only if it is alone."""
        groups = {"all", *self.host_groups[host]}
        while True:
            parents = {parent for group in groups for parent in self.parents[group]}
            if parents <= groups:
                break
            groups |= parents

        if len(groups) > 2:
            groups.discard("ungrouped")
        return groups

    def _depths(self) -> dict[str, int]:
        """Returns how deep each group is nested below "all". Refuses groups that form a cycle."""
        depths = {"all": 0}
        groups = set(self.parents).union(*self.parents.values(), *self.host_groups.values()) - {"all"}
        while True:
            ready = [group for group in groups if self.parents[group] <= depths.keys()]
            if not ready:
                break
            for group in ready:
                parent_depths = [depths[parent] for parent in self.parents[group]]
                depths[group] = 1 + max(parent_depths, default=0)
            groups -= set(ready)

        if groups or self.parents["all"]:
            names = ", ".join(sorted(groups or ["all"]))
            raise BadInput(f"{self.path}: among the groups {names}, one is its own child; remove the cycle")
        return depths

    def _variables_beside(self, folder: str, name: str) -> Variables:
        """Reads the variables in group_vars/NAME or host_vars/NAME, beside the inventory file.

        NAME may be a file or a folder of files. An encrypted file is skipped.
        """
        paths = [self.path.parent / folder / f"{name[:200]}{suffix}" for suffix in SUFFIXES]
        found = next((path for path in paths if path.exists()), None)
        if not found:
            return {}

        files = [found]
        if found.is_dir():
            files = [file for file in sorted(found.rglob("[!.]*")) if file.suffix in SUFFIXES]

        variables: Variables = {}
        for file in files:
            document = read_yaml(file) if file.is_file() else None
            if isinstance(document, dict):
                variables |= document
        return variables

    def _entry(self, name: str, variables: Variables) -> HostEntry:
        """Builds a host's entry (address, user, port, key and jump host) from its Ansible variables."""
        known = variables | {"inventory_hostname": name, "inventory_dir": self.path.absolute().parent}

        def setting(*keys: str) -> str:
            """Returns the value of the first of `keys` that is set, with simple {{ name }} references filled
            in.
            """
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

        common_arguments = setting("ansible_ssh_common_args")
        extra_arguments = setting("ansible_ssh_extra_args")
        jump, has_other_arguments = _jump(f"{common_arguments} {extra_arguments}")
        warning = None
        if has_other_arguments:
            warning = f"{self.path}: ssh's arguments are not carried over; put them in ~/.ssh/config"

        return HostEntry(
            setting("ansible_ssh_host", "ansible_host") or name,
            name,
            user=setting("ansible_ssh_user", "ansible_user") or None,
            port=int(port) if port else None,
            key=key_file(setting("ansible_ssh_private_key_file", "ansible_private_key_file"), self.path),
            jump=jump,
            warning=warning,
        )


def _range_values(text: str) -> Iterator[str]:
    """Yields the values of an Ansible range, FIRST:LAST or FIRST:LAST:STEP; nothing if it is malformed."""
    numbers = re.fullmatch(r"(\d{0,9}):(\d{1,9})(?::([1-9]\d{0,8}))?", text)
    if numbers:
        first, last, step = numbers.groups()
        for number in range(int(first or 0), int(last) + 1, int(step or 1)):
            yield str(number).zfill(len(first))

    letters = re.fullmatch(r"([a-zA-Z]):([a-zA-Z])(?::([1-9]\d{0,8}))?", text)
    if letters:
        first, last, step = letters.groups()
        start = string.ascii_letters.index(first)
        end = string.ascii_letters.index(last) + 1
        yield from string.ascii_letters[start : end : int(step or 1)]


def _assignments(words: list[str], place: str) -> Variables:
    """Parses NAME=VALUE words of an INI inventory. Values lose their quotes and any trailing comment."""
    variables: Variables = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or not name.strip():
            raise BadInput(f"{place}: an Ansible inventory has NAME=VALUE here; correct the line")
        variables[name.strip()] = re.sub(
            r"""^(['"])(.*)\1\s*(?:#.*)?$|^(\d+)\s+#.*""", r"\2\3", value.strip()
        )
    return variables


def _jump(arguments: str) -> tuple[str | None, bool]:
    """Returns the jump host that ssh's arguments name, if any, and whether there are other arguments."""
    found = re.search(
        r"""(?i:-o ?['"]?ProxyJump[= ]|(?-i:-J) ?)['"]?([^\s'"]+)['"]?"""
        r"""|(?i:-o ?['"]?ProxyCommand[= ])['"]?([^'"]+)['"]""",
        arguments,
    )
    if found:
        jump = found[1] or proxy_jump(found[2])
        if jump:
            other_arguments = arguments.replace(found[0], "")
            return jump, bool(other_arguments.strip())
    return None, bool(arguments.strip())
