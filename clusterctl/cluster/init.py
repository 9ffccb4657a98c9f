"""`init`: inspects hosts, and writes an inventory and a starter job, or adds nodes. It overwrites nothing."""

import contextlib
import json
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tomlkit

import clusterctl
from clusterctl import console
from clusterctl.cluster import network
from clusterctl.cluster.checks import software
from clusterctl.cluster.nodes import Nodes
from clusterctl.config import hosts
from clusterctl.config.host_entry import HostEntry
from clusterctl.config.inventory import Inventory, load_inventory
from clusterctl.config.load import read_text, read_toml, validate
from clusterctl.errors import BadInput, Error
from clusterctl.node import facts
from clusterctl.node.records import Card
from clusterctl.remote.fleet import Fleet, failed
from clusterctl.runtimes import environment, gpu_choice

LOGIN = ("user", "port", "key", "jump")
NEEDED = ("python", "ray", "aiohttp", "torch", "deepspeed", "transformers")
STARTER = ("ppo.toml", "examples/demo/reward.py", "examples/demo/train.jsonl", "examples/demo/eval.jsonl")


def init(path: Path, words: list[str], name: str | None, ssh: dict[str, Any], fleet: Fleet) -> list[Path]:
    """Returns the files that were written."""
    entries = hosts.entries(words)
    for warning in dict.fromkeys(entry.warning for entry in entries if entry.warning):
        console.warn(warning)
    if path.exists():
        return _add(path, entries, name, ssh, fleet)
    common = _common_login(entries)
    ssh = common | ssh
    document = {"cluster": {"name": name or "lab"}, "ssh": ssh, "nodes": _node_tables(entries, common)}
    nodes = Nodes.connect(validate(Inventory, document, "init"), fleet)
    nodes.gather_facts({})
    described = _inspect(nodes, document["nodes"], entries)
    tables = [
        "# Written by `clusterctl init`. The first node is the head.\nformat = 1\n",
        _table("cluster", document["cluster"]) + '# storage = "/nfs/runs"  # a folder that all nodes share\n',
        _table("ssh", ssh, "~/.ssh/config applies too") if ssh else "",
        _runtime({name: {} for name in nodes.hosts} | nodes.each(lambda host: host.remote(facts.pythons)())),
        described,
    ]
    return _write({path: "\n".join(filter(None, tables)).encode()}) + _starter(path.parent)


def _add(
    path: Path, entries: list[HostEntry], name: str | None, ssh: dict[str, Any], fleet: Fleet
) -> list[Path]:
    """Appends the hosts that the inventory lacks. What the file holds already stays as it is."""
    before = load_inventory(path)
    elsewhere = "name another file with -i"
    if name and name != before.cluster.name:
        raise BadInput(f"{path} is of the cluster {before.cluster.name}, not {name}; {elsewhere}")
    if before.cluster.address and not any(node.prestarted for node in before.nodes.values()):
        raise BadInput(
            f"{path} is of a cluster that was started elsewhere, so init cannot add to it; {elsewhere}"
        )
    entries = [entry for entry in entries if not _is_listed(before, entry)]
    if not entries:
        raise BadInput(f"{path} has these hosts already, and init overwrites nothing; {elsewhere}")
    common = _common_login(entries)
    own = {key: value for key, value in (common | ssh).items() if value != getattr(before.ssh, key)}
    own = {"ssh_python" if key == "python" else key: value for key, value in own.items()}
    if len(folders := {node.data_dir for node in before.nodes.values()}) == 1 and (folder := folders.pop()):
        own["data_dir"] = folder  # inputs go there only while all nodes have it
    added = {node: own | table for node, table in _node_tables(entries, common, before.nodes).items()}
    document = read_toml(path)
    inventory = validate(Inventory, document | {"nodes": document["nodes"] | added}, "init")
    inventory._path = path
    nodes = Nodes.connect(inventory, fleet)
    named = {node: environment.existing(inventory, node) for node in {inventory.head, *added}}
    nodes.gather_facts(
        {node: found for node, found in named.items() if found and not inventory.runtime.image}
    )
    _append(path, _inspect(nodes, added, entries))
    for finding in software.ray(nodes):
        if finding.node in added and finding.level == "fail":
            console.warn(f"{finding.node}: {finding}")
    console.say(f"Added {', '.join(added)}")
    return [path]


def _is_listed(inventory: Inventory, entry: HostEntry) -> bool:
    logins = {name: inventory.login(name) for name in inventory.nodes}
    return any(
        entry.host in (name, login.host) and entry.port in (None, login.port or 22)
        for name, login in logins.items()
    )


def _inspect(nodes: Nodes, new: dict[str, Any], entries: list[HostEntry]) -> str:
    """Returns the tables of the `new` nodes, whose facts are gathered. Other nodes may have failed."""
    for name in new.keys() & nodes.hosts.keys():
        problem = nodes.gpus(name).refusal
        if problem:
            fault_kind = nodes.facts[name]["gpu_survey"]["fault_kind"]
            fix = f"{gpu_choice.repair(fault_kind)}, or leave the host out"
            nodes.drop(name, Error(f"{problem.cause}; {fix}"))
    machines: dict[str, str] = {}
    for name in list(nodes.hosts):
        twin = machines.setdefault(nodes.facts[name]["machine"], name)
        if twin != name:
            nodes.drop(name, Error(f"it is the same machine as {twin}; list each machine once"))
    network.choose_ips(nodes)
    failures = {name: error for name, error in nodes.failures.items() if name in new}
    if failures:
        raise failed(failures, "nothing was written:")
    pairs = zip(new.items(), entries, strict=True)
    return "\n".join(_describe(nodes, name, settings, entry.slots) for (name, settings), entry in pairs)


def _append(path: Path, tables: str) -> None:
    """Adds to the end of the file, in its own encoding and line endings."""
    try:
        tomllib.loads(f"{read_text(path)}\n{tables}")
    except tomllib.TOMLDecodeError:
        raise BadInput(
            f"{path}: no table can follow its `nodes = {{...}}`; add these by hand:\n{tables}"
        ) from None
    before = path.read_bytes()
    encoding = json.detect_encoding(before)
    text = before.decode(encoding)
    added = ("\n" if text.endswith("\n") else "\n\n") + tables
    after = (text + added.replace("\n", "\r\n" if "\r\n" in text else "\n")).encode(encoding)
    try:
        with path.open("r+b") as file:  # in place, so that its owner, mode and links stay
            file.write(after)
    except OSError as error:
        with contextlib.suppress(OSError), path.open("r+b") as file:  # a full disk took only a part
            file.write(before)
            file.truncate()
        raise BadInput(f"cannot write {path}: {error.strerror}; add these by hand:\n{tables}") from None


def _common_login(entries: list[HostEntry]) -> dict[str, Any]:
    """Returns what an Ansible inventory or a `ray up` file says of all of its hosts alike."""
    values = {key: {getattr(entry, key) if entry.name else None for entry in entries} for key in LOGIN}
    return {key: found.pop() for key, found in values.items() if len(found) == 1 and None not in found}


def _node_tables(
    entries: list[HostEntry], common: dict[str, Any], taken: Collection[str] = ()
) -> dict[str, Any]:
    """Names each node as its list does, without the domain if the name stays distinct."""
    names = [entry.name or entry.host for entry in entries]
    short = [name if re.fullmatch(r"[\d.]+", name) else name.partition(".")[0] for name in names]
    nodes = {}
    for index, entry in enumerate(entries):
        name = short[index]
        number = len(taken) + index + 1
        while name in taken or name in nodes or short.count(name) > (name == short[index]):
            name = f"{short[index]}-{number}"
            number = number + 1
        settings = {"host": entry.host if entry.host != name else None}
        settings |= {key: getattr(entry, key) for key in LOGIN if key not in common}
        nodes[name] = {key: value for key, value in settings.items() if value}
    return nodes


def _describe(nodes: Nodes, name: str, login: dict[str, Any], slots: int | None) -> str:
    """Reports what a node has, and returns its table. `slots` limits the number of its accelerators."""
    known = nodes.facts[name]
    interface = nodes.interface(name)
    gpus = nodes.gpus(name)
    assert interface
    found = f"{known['cpus']} CPUs, {known['memory'] / 2**30:.0f} GiB"
    link = interface["name"] + (f", {interface['speed'] / 1000:g} Gbit/s" if interface["speed"] else "")
    settings = login | {"ip": tomlkit.item(nodes.ips[name]).comment(link)}
    for problem in gpus.warnings:
        console.warn(f"{name}: {problem}")
    if slots and slots < len(gpus.cards):
        gpus = gpu_choice.narrowed(gpus, slots)
    if gpus.cards:
        models = ", ".join(dict.fromkeys(card["name"] for card in gpus.cards))
        settings["gpus"] = tomlkit.item(gpus.gpus or len(gpus.cards)).comment(models)
        if gpus.memory:
            settings["gpu_memory"] = f"{round(gpus.memory / 2**30)}GiB"
        if len({card["name"] for other in nodes.hosts for card in nodes.gpus(other).cards}) > 1:
            settings["gpu_models"] = _models(gpus.cards)
    elif gpus.gpus == 0:
        settings["gpus"] = tomlkit.item(0).comment(gpus.warnings[0].cause)
    elif known["npus"]:
        settings["npus"] = min(known["npus"], slots or known["npus"])
    console.say(f"{name}: {nodes.ips[name]} on {link}; {found}, {console.count(len(gpus.cards), 'GPU')}")
    return _table(f"nodes.{tomlkit.key(name).as_string()}", settings, found)


def _models(cards: list[Card]) -> tomlkit.items.Array:
    """Like cards get no count, so that a change of `gpus` needs no other."""
    names = [card["name"] for card in cards]
    listed = tomlkit.array()
    for name, card in {card["name"]: card for card in cards}.items():
        facts = {"name": name, "capability": card["capability"]}
        if names.count(name) < len(names):
            facts |= {
                "count": names.count(name),
                "memory": card["memory"] and f"{round(card['memory'] / 2**30)}GiB",
            }
        listed.append({key: value for key, value in facts.items() if value})
    return listed.multiline(len(listed) > 1)


def _table(title: str, settings: dict[str, Any], comment: str = "") -> str:
    return f"[{title}]{f'  # {comment}' if comment else ''}\n{tomlkit.dumps(settings)}"


def _runtime(pythons: dict[str, dict[str, Any]]) -> str:
    """Returns [runtime]: a complete environment that is the same on every node, or else a preset."""
    first = next(iter(pythons.values()))
    for python, versions in first.items():
        everywhere = all(found.get(python) == versions for found in pythons.values())
        if everywhere and all(key in versions for key in NEEDED):
            held = ", ".join(f"{key} {versions[key]}" for key in NEEDED if key != "aiohttp")
            return _table("runtime", {"python": python}, f"found on every node, with {held}")
    seen = {f"{path!r} ({known['python']})" for found in pythons.values() for path, known in found.items()}
    text = _table("runtime", {"preset": "builtin"}, "`up` builds it on every node, with no root")
    text += '# Or name an environment that has Ray: python = "/path/bin/python". Pythons found:\n'
    return text + "".join(f"#   {python}\n" for python in sorted(seen))


def _starter(folder: Path) -> list[Path]:
    package = Path(clusterctl.__file__).parent
    source = package / "starter" if (package / "starter").is_dir() else package.parent  # wheel or checkout
    taken = [folder / name for name in STARTER if (folder / name).exists()]
    if taken:
        console.say(f"{taken[0]} exists, so no starter job was written")
        return []
    return _write({folder / name: (source / name).read_bytes() for name in STARTER})


def _write(contents: dict[Path, bytes]) -> list[Path]:
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
    except OSError as error:
        cause = f"cannot write {error.filename}: {error.strerror}"
        raise BadInput(f"{cause}; name another place with -i") from None
    return list(contents)
