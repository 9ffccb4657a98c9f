"""A run folder on nodes that do not share the head's disk, reached through Ray."""

import os
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clusterctl.node import files
from clusterctl.runner import protocol

PIECE = 16 << 20
CALL_SECONDS = 600


class Folder:
    """On this node."""

    def __init__(self, root: str) -> None:
        self.root = root

    def settle(self, elsewhere: bool) -> str | None:
        """None if this is the runner's own folder. Else make it, `elsewhere` if need be, and say where."""
        if os.access(Path(self.root, protocol.LOCK), os.F_OK):  # which is never copied
            return None
        try:
            Path(self.root).mkdir(parents=True, exist_ok=True)
        except OSError:
            if not elsewhere:
                raise
            self.root = tempfile.mkdtemp(prefix=f"{Path(self.root).name}-")
        return self.root

    def tree(self, name: str = "") -> dict[str, list[int]]:
        path = Path(self.root, name)
        if path.is_file():
            return {name: [path.stat().st_size, path.stat().st_mtime_ns]}
        return {str(Path(name, below)): facts for below, facts in files.tree(str(path)).items()}

    def read(self, name: str, offset: int) -> bytes:
        with Path(self.root, name).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE)

    def write(self, name: str, offset: int, data: bytes, changed: int | None) -> None:
        """The last piece comes with the time of change, and puts the file in its place."""
        path = Path(self.root, name)
        part = path.with_name(f".{path.name}.part")
        path.parent.mkdir(parents=True, exist_ok=True)
        with part.open("ab" if offset else "wb") as file:
            file.write(data)
        if changed is not None:
            os.utime(part, ns=(changed, changed))
            part.replace(path)

    def delete(self, name: str) -> None:
        """With the folders that this empties."""
        files.delete(Path(self.root, name))
        for parent in Path(name).parents[:-1]:
            if not any(Path(self.root, parent).iterdir()):
                Path(self.root, parent).rmdir()


class Remote:
    """The same on another node."""

    def __init__(self, root: str, node: str) -> None:
        self.root, self.node = root, node
        self.actor = ray.remote(Folder).options(**pinned(node)).remote(root)

    def __getattr__(self, name: str) -> Any:
        return lambda *args: ray.get(getattr(self.actor, name).remote(*args), timeout=CALL_SECONDS)


def pinned(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def on_nodes(folder: Path, nodes: list[str], elsewhere: bool = False) -> dict[str, Remote | None]:
    """Each node's own copy of `folder`, or None where it sees this very one."""
    here = ray.get_runtime_context().get_node_id()
    remotes = {node: Remote(str(folder), node) for node in dict.fromkeys(nodes) if node != here}
    found: dict[str, Remote | None] = dict.fromkeys(nodes)
    for node, remote in remotes.items():
        if root := remote.settle(elsewhere):
            remote.root, found[node] = root, remote
    return found


def copy(
    source: Folder | Remote,
    target: Folder | Remote,
    only: tuple[str, ...] = ("",),
    skip: tuple[str, ...] = (),
) -> None:
    """The files that differ. `only` and `skip` name files or folders at the top."""
    for top in only:
        present = target.tree(top)
        for name, (size, changed) in source.tree(top).items():
            if name.partition("/")[0] in (*skip, protocol.LOCK) or present.get(name) == [size, changed]:
                continue
            for offset in range(0, size or 1, PIECE):
                last = offset + PIECE >= size
                target.write(name, offset, source.read(name, offset), changed if last else None)
