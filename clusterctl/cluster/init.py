"""`init`: look at the hosts, and write an inventory and a starter job. Nothing is overwritten."""

import re
from pathlib import Path
from typing import Any

import tomlkit

import clusterctl
from clusterctl import console
from clusterctl.cluster import network
from clusterctl.cluster.site import Site
from clusterctl.config import hosts
from clusterctl.config.inventory import Inventory
from clusterctl.config.load import validate
from clusterctl.errors import BadInput
from clusterctl.remote.fleet import Fleet, failed

NEEDED = ("python", "ray", "aiohttp", "torch", "deepspeed", "transformers")
STARTER = ("ppo.toml", "examples/demo/reward.py", "examples/demo/train.jsonl", "examples/demo/eval.jsonl")


def init(path: Path, words: list[str], name: str, ssh: dict[str, Any], fleet: Fleet) -> list[Path]:
    """Returns the files that were written."""
    if path.exists():
        raise BadInput(f"{path} exists, and init overwrites nothing; name another file with -i")
    slots = hosts.parse(words)
    document = {"cluster": {"name": name}, "ssh": ssh, "nodes": _nodes(list(slots))}
    site = Site.connect(validate(Inventory, document, "init"), fleet)
    site.survey({})
    pythons = site.each(lambda host: host.call("facts.pythons"))
    network.choose_ips(site)
    if site.failures:
        raise failed(site.failures, "nothing was written:")
    for node, wanted in zip(document["nodes"].values(), slots.values(), strict=True):
        node["slots"] = wanted
    return _write({path: _render(site, document, pythons).encode()}) + _starter(path.parent)


def _nodes(words: list[str]) -> dict[str, Any]:
    """A node is named after its host, less the domain where that leaves it distinct."""
    addresses = [re.fullmatch(r"(?:(.*)@)?(.*?)(?::(\d+))?", word).groups() for word in words]  # type: ignore[union-attr]
    short = [host if re.fullmatch(r"[\d.]+", host) else host.partition(".")[0] for _, host, _ in addresses]
    nodes = {}
    for index, (user, host, port) in enumerate(addresses):
        name = short[index] if short.count(short[index]) == 1 else f"{short[index]}-{index + 1}"
        settings = {"host": host if host != name else None, "user": user, "port": port and int(port)}
        nodes[name] = {key: value for key, value in settings.items() if value}
    return nodes


def _render(site: Site, given: dict[str, Any], pythons: dict[str, dict[str, Any]]) -> str:
    parts = ["# Written by `clusterctl init`. The first node is the head.\nformat = 1\n"]
    parts.append(
        _table("cluster", given["cluster"]) + '# storage = "/nfs/runs"  # a folder that all nodes share\n'
    )
    parts.append(_table("ssh", given["ssh"], "~/.ssh/config applies too") if given["ssh"] else "")
    parts.append(_runtime(pythons))
    for name, node in given["nodes"].items():
        facts, interface = site.facts[name], site.interface(name) or {}
        found = f"{facts['cpus']} CPUs, {facts['memory'] / 2**30:.0f} GiB"
        speed = f", {interface['speed'] / 1000:g} Gbit/s" if interface["speed"] else ""
        slots, ip = node.pop("slots"), tomlkit.item(site.ips[name]).comment(f"{interface['name']}{speed}")
        settings = node | {"ip": ip}
        if gpus := facts["gpus"]:
            settings["gpus"] = tomlkit.item(min(len(gpus), slots or len(gpus))).comment(gpus[0]["name"])
            if least := min(gpu["memory"] for gpu in gpus):
                settings["gpu_memory"] = f"{round(least / 2**30)}GiB"
        elif facts["npus"]:
            settings["npus"] = min(facts["npus"], slots or facts["npus"])
        parts.append(_table(f"nodes.{tomlkit.key(name).as_string()}", settings, found))
        console.say(
            f"{name}: {site.ips[name]} on {interface['name']}{speed}; {found}, "
            f"{console.count(len(gpus), 'GPU')}"
        )
    return "\n".join(filter(None, parts))


def _table(title: str, settings: dict[str, Any], comment: str = "") -> str:
    return f"[{title}]{f'  # {comment}' if comment else ''}\n{tomlkit.dumps(settings)}"


def _runtime(pythons: dict[str, dict[str, Any]]) -> str:
    """An environment that is complete and the same on every node, or else one that `up` builds."""
    first = next(iter(pythons.values()))
    for python, versions in first.items():
        if all(key in versions for key in NEEDED) and all(
            found.get(python) == versions for found in pythons.values()
        ):
            held = ", ".join(f"{key} {versions[key]}" for key in NEEDED if key != "aiohttp")
            return _table("runtime", {"python": python}, f"found on every node, with {held}")
    seen = sorted(
        {f"{path!r} ({known['python']})" for found in pythons.values() for path, known in found.items()}
    )
    text = _table("runtime", {"preset": "builtin"}, "`up` builds it on every node, with no root")
    return (
        text
        + '# Or name an environment that has Ray: python = "/path/bin/python". Pythons found:\n'
        + "".join(f"#   {python}\n" for python in seen)
    )


def _starter(folder: Path) -> list[Path]:
    package = Path(clusterctl.__file__).parent
    source = (
        package / "starter" if (package / "starter").is_dir() else package.parent
    )  # a wheel, or a checkout
    if taken := [folder / name for name in STARTER if (folder / name).exists()]:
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
        raise BadInput(
            f"cannot write {error.filename}: {error.strerror}; name another place with -i"
        ) from None
    return list(contents)
