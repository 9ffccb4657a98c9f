"""Implements `init`, which inspects hosts and writes an inventory and starter jobs, or adds nodes to an
inventory.

It overwrites nothing.
"""

import contextlib
import json
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from clusterctl.common.config import hosts
from clusterctl.common.config.host_entry import HostEntry
from clusterctl.common.config.inventory import Inventory, load_inventory
from clusterctl.common.config.load import read_text, read_toml, validate
from clusterctl.control import console
from clusterctl.control.cluster import network
from clusterctl.control.cluster.checks import software
from clusterctl.control.cluster.inventory_text import describe_node, runtime_table, table
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.cluster.starter_jobs import write_new_files, write_starter_jobs
from clusterctl.control.runtimes import environment, gpu_choice
from clusterctl.control.ssh.fleet import Fleet, failed
from clusterctl.errors import BadInput, Error
from clusterctl.node.checks import facts

LOGIN_KEYS = ("user", "port", "key", "jump")
USE_ANOTHER_FILE = "name another file with -i"


def init(path: Path, words: list[str], name: str | None, ssh: dict[str, Any], fleet: Fleet) -> list[Path]:
    """Creates the inventory at `path` or adds hosts to it, and returns the files that were written.

    `words` are the hosts as given on the command line, and `ssh` the login options given there.
    """
    entries = hosts.entries(words)
    for warning in dict.fromkeys(entry.warning for entry in entries if entry.warning):
        console.warn(warning)

    if path.exists():
        _add_nodes(path, entries, name, ssh, fleet)
        return [path]

    text = _new_inventory(entries, name, ssh, fleet)
    return write_new_files({path: text.encode()}) + write_starter_jobs(path.parent)


def _new_inventory(entries: list[HostEntry], name: str | None, ssh: dict[str, Any], fleet: Fleet) -> str:
    """Inspects the hosts, and returns the text of an inventory of them."""
    common = _common_login(entries)
    ssh = common | ssh
    document = {"cluster": {"name": name or "lab"}, "ssh": ssh, "nodes": _node_tables(entries, common)}
    nodes = Nodes.connect(validate(Inventory, document, "init"), fleet)
    nodes.gather_facts({})
    node_text = _inspect(nodes, document["nodes"], entries)

    pythons: dict[str, dict[str, Any]] = {node: {} for node in nodes.hosts}
    pythons |= nodes.each(lambda host: host.remote(facts.pythons)())

    parts = [
        "# Written by `clusterctl init`. The first node is the head.\nformat = 1\n",
        table("cluster", document["cluster"]) + '# storage = "/nfs/runs"  # a folder that all nodes share\n',
    ]
    if ssh:
        parts.append(table("ssh", ssh, "~/.ssh/config applies too"))
    parts.append(runtime_table(pythons))
    parts.append(node_text)
    return "\n".join(parts)


def _add_nodes(
    path: Path, entries: list[HostEntry], name: str | None, ssh: dict[str, Any], fleet: Fleet
) -> None:
    """Appends the hosts that the inventory lacks. What the file already holds stays as it is."""
    before = load_inventory(path)
    _check_can_add(path, before, name)
    entries = [entry for entry in entries if not _is_listed(before, entry)]
    if not entries:
        raise BadInput(f"{path} has these hosts already, and init overwrites nothing; {USE_ANOTHER_FILE}")

    common = _common_login(entries)
    defaults = _settings_of_added_nodes(before, common | ssh)
    tables = _node_tables(entries, common, before.nodes)
    added = {node: defaults | settings for node, settings in tables.items()}
    document = read_toml(path)
    inventory = validate(Inventory, document | {"nodes": document["nodes"] | added}, "init")
    inventory._path = path

    # The head's runtime is inspected too, so that the new nodes' can be compared with it.
    nodes = Nodes.connect(inventory, fleet)
    runtimes = {}
    for node in {inventory.head, *added}:
        runtime = environment.users_runtime(inventory, node)
        if runtime and not inventory.runtime.image:
            runtimes[node] = runtime
    nodes.gather_facts(runtimes)

    _append(path, _inspect(nodes, added, entries))
    for finding in software.ray(nodes):
        if finding.node in added and finding.level == "fail":
            console.warn(f"{finding.node}: {finding}")
    console.say(f"Added {', '.join(added)}")


def _check_can_add(path: Path, inventory: Inventory, name: str | None) -> None:
    """Raises an error if the inventory describes another cluster, or a cluster that clusterctl
    does not start.
    """
    if name and name != inventory.cluster.name:
        raise BadInput(
            f"{path} describes the cluster {inventory.cluster.name}, not {name}; {USE_ANOTHER_FILE}"
        )
    if inventory.cluster.address and not any(node.prestarted for node in inventory.nodes.values()):
        raise BadInput(
            f"{path} describes a cluster that was started elsewhere, so init cannot add to it; "
            f"{USE_ANOTHER_FILE}"
        )


def _settings_of_added_nodes(inventory: Inventory, login: dict[str, Any]) -> dict[str, Any]:
    """Returns what every added node gets: the login where it differs from [ssh], and `data_dir`."""
    settings = {}
    for key, value in login.items():
        if value != getattr(inventory.ssh, key):
            node_key = "ssh_python" if key == "python" else key
            settings[node_key] = value

    # Large inputs go to `data_dir` only while all nodes have the same one.
    data_dirs = {node.data_dir for node in inventory.nodes.values()}
    if len(data_dirs) == 1:
        data_dir = data_dirs.pop()
        if data_dir:
            settings["data_dir"] = data_dir
    return settings


def _is_listed(inventory: Inventory, entry: HostEntry) -> bool:
    """True if the inventory has a node with this entry's host and port."""
    for name in inventory.nodes:
        login = inventory.login(name)
        if entry.host in (name, login.host) and entry.port in (None, login.port or 22):
            return True
    return False


def _inspect(nodes: Nodes, new: dict[str, Any], entries: list[HostEntry]) -> str:
    """Checks the `new` nodes, chooses their addresses and returns their tables.

    Their facts must have been gathered. A failure of any other node is ignored.
    """
    for name in new.keys() & nodes.hosts.keys():
        problem = nodes.gpus(name).refusal
        if problem:
            fault_kind = nodes.facts[name]["gpu_facts"]["fault_kind"]
            fix = f"{gpu_choice.driver_fix(fault_kind)}, or leave the host out"
            nodes.drop(name, Error(f"{problem.cause}; {fix}"))

    name_of_machine: dict[str, str] = {}
    for name in list(nodes.hosts):
        first_name = name_of_machine.setdefault(nodes.facts[name]["machine"], name)
        if first_name != name:
            nodes.drop(name, Error(f"it is the same machine as {first_name}; list each machine once"))

    network.choose_ips(nodes)
    failures = {name: error for name, error in nodes.failures.items() if name in new}
    if failures:
        raise failed(failures, "nothing was written:")

    tables = []
    for name, entry in zip(new, entries, strict=True):
        tables.append(describe_node(nodes, name, new[name], entry.slots))
    return "\n".join(tables)


def _append(path: Path, tables: str) -> None:
    """Adds the tables to the end of the file, in its own encoding and line endings."""
    try:
        tomllib.loads(f"{read_text(path)}\n{tables}")
    except tomllib.TOMLDecodeError:
        raise BadInput(
            f"{path}: no table can follow its `nodes = {{...}}`; add these by hand:\n{tables}"
        ) from None

    before = path.read_bytes()
    encoding = json.detect_encoding(before)
    text = before.decode(encoding)
    separator = "\n" if text.endswith("\n") else "\n\n"
    line_ending = "\r\n" if "\r\n" in text else "\n"
    added = (separator + tables).replace("\n", line_ending)
    after = (text + added).encode(encoding)

    try:
        with path.open("r+b") as file:  # in place, so that its owner, mode and links stay
            file.write(after)
    except OSError as error:
        # A full disk may have taken a part of the new text, so the old content is put back.
        with contextlib.suppress(OSError), path.open("r+b") as file:
            file.write(before)
            file.truncate()
        raise BadInput(f"cannot write {path}: {error.strerror}; add these by hand:\n{tables}") from None


def _common_login(entries: list[HostEntry]) -> dict[str, Any]:
    """Returns the login settings that all hosts of an Ansible inventory or a `ray up` file share."""
    common = {}
    for key in LOGIN_KEYS:
        values = {getattr(entry, key) if entry.name else None for entry in entries}
        if len(values) == 1 and None not in values:
            common[key] = values.pop()
    return common


def _node_tables(
    entries: list[HostEntry], common: dict[str, Any], taken: Collection[str] = ()
) -> dict[str, Any]:
    """Returns each entry's login settings, other than the `common` ones, under its name as a node.

    The name is the entry's, without the domain. A number is added if it is `taken` or is not unique.
    """
    short_names = [_without_domain(entry.name or entry.host) for entry in entries]
    nodes: dict[str, Any] = {}
    for index, entry in enumerate(entries):
        others = short_names[:index] + short_names[index + 1 :]
        name = short_names[index]
        number = len(taken) + index + 1
        while name in taken or name in nodes or name in others:
            name = f"{short_names[index]}-{number}"
            number += 1

        settings = {"host": entry.host if entry.host != name else None}
        settings |= {key: getattr(entry, key) for key in LOGIN_KEYS if key not in common}
        nodes[name] = {key: value for key, value in settings.items() if value}
    return nodes


def _without_domain(host: str) -> str:
    """Returns the first part of a host's name, or the whole of an IPv4 address."""
    if re.fullmatch(r"[\d.]+", host):
        return host
    return host.partition(".")[0]
