"""Replaces Hugging Face model ids in an OpenRLHF or verl command with local folders.

Given only the id, each node could load a different revision of the model.
"""

import contextlib
import re
from pathlib import Path

import ray

from clusterctl.common.config import keys, sources
from clusterctl.common.config.external import ExternalJob
from clusterctl.common.data import hub
from clusterctl.runner.nodes import pinned

DOWNLOAD_SECONDS = 4 * 3600
_PATH_OPTION = r"[\w.+-]*path"  # such as --actor.model_name_or_path and critic.model.path


def with_folders(command: list[str], job: ExternalJob, nodes: list[str]) -> list[str]:
    """Downloads the job's Hugging Face models on all nodes, and returns the command with their folders."""
    for key, marker, source in keys.input_sources(job):
        if marker.kind != "model":
            continue
        if sources.is_on_a_hub(source) and not source.startswith(sources.MODELSCOPE):
            folder = _fetch_on_all_nodes(source, f"inputs/{key}/snapshot", nodes)
            command = replaced(command, sources.split_revision(source)[0], folder)
    return command


def replaced(command: list[str], name: str, folder: str) -> list[str]:
    """Replaces the model id `name` with `folder`, in OpenRLHF's path flags and verl's path overrides."""
    value = re.escape(name) + '(?:@[^"]*)?'  # with the revision that the job asked for
    override = re.compile(rf'({_PATH_OPTION})=("?){value}\2')

    words = []
    for previous, word in zip(["", *command], command, strict=False):
        found = override.fullmatch(word)
        if re.fullmatch(value, word) and re.fullmatch(f"--{_PATH_OPTION}", previous):
            words.append(folder)
        elif found:
            words.append(f'{found[1]}="{folder}"')
        else:
            words.append(word)
    return words


def _fetch_on_all_nodes(source: str, link: str, nodes: list[str]) -> str:
    """Downloads a model on every node, and returns a path to it that is valid on all of them.

    If the nodes' caches are at different paths, that is the path of a symlink which each node has.
    """
    fetch = ray.remote(_fetch)
    calls = [fetch.options(**pinned(node)).remote(source, link) for node in nodes]
    folders = set(ray.get(calls, timeout=DOWNLOAD_SECONDS))
    return folders.pop() if len(folders) == 1 else f"{sources.SHIPPED}{link}"


def _fetch(source: str, link: str) -> str:
    """Runs on a node: downloads a model, makes the symlink `link` to it, and returns its folder.

    `link` is relative to the job's working folder, of which each node has its own copy.
    """
    folder = hub.model_folder(source)
    hub.add_own_code(source, folder)
    Path(link).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):  # from an earlier attempt
        Path(link).symlink_to(folder)
    return str(folder)
