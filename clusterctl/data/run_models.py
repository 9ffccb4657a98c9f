"""`python -m clusterctl.data.run_models PATH`: copies the snapshot of a run's model from the head to here."""

import contextlib
import os
import socket
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from clusterctl import node
from clusterctl.errors import BadInput, Error
from clusterctl.node import Refusal, files, paths, run_models
from clusterctl.runfolder import protocol

AHEAD = 4  # pieces under way
PIECE_SECONDS = 600
COPY_SECONDS = 4 * 3600  # for another process's copy, and for the head to read a whole file
ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def pull(path: str) -> None:
    """The folder appears only when it is whole. Of a node's processes, one copies and the others wait."""
    folder = Path(path).expanduser()
    subject = f"the model of the run {folder.parent.name}"
    partial = folder.with_name(f".{folder.name}-{socket.gethostname()}")
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with folder.with_name(f".{folder.name}.lock").open("w") as lock:
            paths.await_lock(lock.fileno(), COPY_SECONDS, "another process's copy has not ended")
            if not folder.is_dir():
                files.delete(partial)
                try:
                    _connect()
                    _copy(path, partial, subject)
                    with contextlib.suppress(OSError):  # a node with the same disk was quicker
                        partial.rename(folder)
                finally:
                    files.delete(partial)
    except ray.exceptions.RayError as error:
        raise Error(f"{subject} did not arrive from the head: {error}") from None
    except (OSError, Refusal) as error:
        raise Error(
            f"cannot copy {subject} to {socket.gethostname()}: {error}; make room there, or set "
            "cluster.storage to a folder that all nodes share"
        ) from None


def _connect() -> None:
    """The tasks on the head run without the job's package and variables."""
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    ray.cloudpickle.register_pickle_by_value(node)
    ray.init(os.environ.get(protocol.HEAD, "auto"), log_to_driver=False, logging_level="error")


def _on_head(function: Any, *arguments: Any) -> Any:
    return ray.remote(function).options(**ON_HEAD).remote(*arguments)


def _copy(path: str, into: Path, subject: str) -> None:
    tree = ray.get(_on_head(files.tree, path), timeout=PIECE_SECONDS)
    if not tree:
        raise BadInput(f"{subject} has been deleted from the head; name another model")
    sizes = {name: size for name, (size, _) in tree.items()}
    wanted = _on_head(files.checksums, path, sizes)
    for name, size in sizes.items():
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        with (into / name).open("wb") as file:
            file.writelines(_pieces(path, name, size))
            file.flush()
            os.fsync(file.fileno())
    if files.checksums(str(into), sizes) != ray.get(wanted, timeout=COPY_SECONDS):
        raise Error(
            f"the copy of {subject} on {socket.gethostname()} differs from the head's; check its disk"
        )


def _pieces(path: str, name: str, size: int) -> Iterator[bytes]:
    read = ray.remote(run_models.piece).options(**ON_HEAD)
    asked: deque[Any] = deque()
    for offset in range(0, size, run_models.PIECE):
        asked.append(read.remote(path, name, offset))
        if len(asked) == AHEAD:
            yield ray.get(asked.popleft(), timeout=PIECE_SECONDS)
    while asked:
        yield ray.get(asked.popleft(), timeout=PIECE_SECONDS)


if __name__ == "__main__":
    try:
        pull(sys.argv[1])
    except Error as error:
        print(error)
        sys.exit(error.exit_code)
