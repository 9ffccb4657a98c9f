"""Copies a snapshot of another run's model from the head to this node.

Usage: `python -m clusterctl.runner.copies.run_models PATH`.
"""

import contextlib
import os
import socket
import sys
from pathlib import Path

import ray

from clusterctl.common.runfolder import protocol
from clusterctl.errors import BadInput, Error
from clusterctl.node import Refusal, paths
from clusterctl.node.files import copier, endpoints, file_io
from clusterctl.runner import nodes

COPY_SECONDS = 4 * 3600  # how long to wait while another process makes the copy


def pull(path: str) -> None:
    """Copies the model at `path` on the head to the same path on this node, unless it is there already.

    The folder appears only when it is complete. One process on the node copies, and the others wait.
    """
    folder = Path(path).expanduser()
    subject = f"the model of the run {folder.parent.name}"
    partial = folder.with_name(f".{folder.name}-{socket.gethostname()}")
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with folder.with_name(f".{folder.name}.lock").open("w") as lock:
            paths.await_lock(lock.fileno(), COPY_SECONDS, "another process's copy has not ended")
            if not folder.is_dir():
                _copy(path, partial, subject)
                with contextlib.suppress(OSError):  # a node with the same disk was quicker
                    partial.rename(folder)
                file_io.delete(partial)
    except ray.exceptions.RayError as error:  # the next try goes on with what has arrived
        raise Error(f"{subject} did not arrive from the head: {nodes.cause(error)}") from None
    except (OSError, Refusal) as error:
        raise Error(
            f"cannot copy {subject} to {socket.gethostname()}: {error}; make room there, or set "
            "cluster.storage to a folder that all nodes share"
        ) from None


def _copy(path: str, into: Path, subject: str) -> None:
    """Copies the head's folder `path` to the local folder `into`. `subject` names the model in errors."""
    nodes.connect(os.environ.get(protocol.HEAD, "auto"))
    head = nodes.head()
    try:
        entries = endpoints.CopySource(path, nodes.on(head)).entries()
        if not entries:
            raise BadInput(f"{subject} has been deleted from the head; name another model")

        source = endpoints.CopySource(path, nodes.on(head, nodes.size_of(entries)), nodes.READS_AHEAD)
        for name, reason in copier.copy(source, endpoints.CopyTarget(into), entries).failed.items():
            raise Error(
                f"{name} of {subject} {reason}; check the disks of the head and {socket.gethostname()}"
            )
        for name, entry in copier.of_kind(entries, "omitted").items():
            raise Error(f"{name} of {subject} cannot be copied from the head: {entry['reason']}")
    except (Error, OSError, Refusal):
        file_io.delete(into)
        raise


if __name__ == "__main__":
    try:
        pull(sys.argv[1])
    except Error as error:
        print(error)
        sys.exit(error.exit_code)
