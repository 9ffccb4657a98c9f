"""Copies a run folder through Ray, to and from nodes that do not share the head's disk."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clusterctl.node import files
from clusterctl.runfolder import protocol

PIECE = 16 << 20
CALL_SECONDS = 600

P = ParamSpec("P")
R = TypeVar("R")
Names = tuple[str, ...]


class LocalFolder:
    """A run folder on this node."""

    def __init__(self, root: str) -> None:
        self.root = root

    def settle(self, elsewhere: bool) -> str | None:
        """Make this node's copy and return its path, or None if the node sees the runner's own folder.

        With `elsewhere`, a temporary folder stands in for one that cannot be made.
        """
        if os.access(Path(self.root, protocol.LOCK), os.F_OK):  # the lock is never copied
            return None
        try:
            Path(self.root).mkdir(0o700, parents=True, exist_ok=True)
        except OSError:
            if not elsewhere:
                raise
            self.root = tempfile.mkdtemp(prefix=f"{Path(self.root).name}-")
        return self.root

    def tree(self, name: str = "") -> dict[str, list[int]]:
        path = Path(self.root, name)
        if path.is_file():
            return {name: [path.stat().st_size, path.stat().st_mtime_ns]}
        return {str(Path(name, below)): facts for below, facts in files.tree(path).items()}

    def read(self, name: str, offset: int) -> bytes:
        with Path(self.root, name).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE)

    def write(self, name: str, offset: int, data: bytes, changed: int | None) -> None:
        """Write a piece of a file. The last has the modification time, and gives the file its name."""
        path = Path(self.root, name)
        part = path.with_name(f".{path.name}.part")
        path.parent.mkdir(parents=True, exist_ok=True)
        with part.open("ab" if offset else "wb") as file:
            file.write(data)
        if changed is not None:
            os.utime(part, ns=(changed, changed))
            part.replace(path)

    def delete(self, name: str) -> None:
        """Delete a file or folder, and the parent folders that this leaves empty."""
        files.delete(Path(self.root, name))
        for parent in Path(name).parents[:-1]:
            if not any(Path(self.root, parent).iterdir()):
                Path(self.root, parent).rmdir()


def remote(actor: Any, method: Callable[Concatenate[Any, P], object]) -> Callable[P, Any]:
    """`actor.METHOD.remote`, in a form that mypy checks: `remote(actor, LocalFolder.tree)(name)`."""
    return getattr(actor, method.__name__).remote


def _forwarded(method: Callable[Concatenate[LocalFolder, P], R]) -> Callable[Concatenate[Any, P], R]:
    return lambda self, *args, **named: ray.get(
        remote(self.actor, method)(*args, **named), timeout=CALL_SECONDS
    )


class RemoteFolder:
    """A `LocalFolder` in an actor on another node."""

    def __init__(self, root: str, node: str) -> None:
        self.root, self.node = root, node
        self.actor = ray.remote(LocalFolder).options(**pinned(node)).remote(root)

    settle = _forwarded(LocalFolder.settle)
    tree = _forwarded(LocalFolder.tree)
    read = _forwarded(LocalFolder.read)
    write = _forwarded(LocalFolder.write)
    delete = _forwarded(LocalFolder.delete)


AnyFolder = LocalFolder | RemoteFolder


def pinned(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def on_nodes(folder: Path, nodes: list[str], elsewhere: bool = False) -> dict[str, RemoteFolder | None]:
    """Returns each node's copy of `folder`, or None for a node that shares the folder itself."""
    here = ray.get_runtime_context().get_node_id()
    remotes = {node: RemoteFolder(str(folder), node) for node in dict.fromkeys(nodes) if node != here}
    found: dict[str, RemoteFolder | None] = dict.fromkeys(nodes)
    for node, there in remotes.items():
        if root := there.settle(elsewhere):
            there.root, found[node] = root, there
    return found


def copy(source: AnyFolder, target: AnyFolder, only: Names = ("",), skip: Names = (), into: str = "") -> None:
    """Copy the files that differ, to the subfolder `into`. `only` and `skip` name top-level entries."""
    for top in only:
        present = {} if into else target.tree(top)
        for name, (size, changed) in source.tree(top).items():
            if name.partition("/")[0] in (*skip, *protocol.PRIVATE) or present.get(name) == [size, changed]:
                continue
            for offset in range(0, size or 1, PIECE):
                data, last = source.read(name, offset), offset + PIECE >= size
                target.write(str(Path(into, name)), offset, data, changed if last else None)
