"""Holds folders on the nodes for the length of a block; see node/files/holds.py."""

import contextlib
from collections.abc import Iterator, Mapping

from clusterctl.control.ssh.fleet import Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.node.files import holds


@contextlib.contextmanager
def for_sending(folders: Mapping[Host, str]) -> Iterator[Failures]:
    """Yields the nodes on which the folder could not be held."""
    wait = holds.SECONDS + 60
    taken, failures = each(folders, lambda host: host.remote(holds.for_sending, wait)(folders[host]))
    with _released({host: folder for host, folder in folders.items() if host.name in taken}):
        yield failures


@contextlib.contextmanager
def for_deleting(folders: Mapping[Host, str]) -> Iterator[set[str]]:
    """Yields the nodes on which the folder is held, so that nothing is being sent to it."""
    taken, _ = each(folders, lambda host: host.remote(holds.for_deleting)(folders[host]))
    held = {host: folder for host, folder in folders.items() if taken.get(host.name)}
    with _released(held):
        yield {host.name for host in held}


@contextlib.contextmanager
def _released(folders: Mapping[Host, str]) -> Iterator[None]:
    interrupted = False
    try:
        yield
    except KeyboardInterrupt:  # a call may be under way, and the sessions are about to end
        interrupted = True
        raise
    finally:
        if not interrupted:
            each(folders, lambda host: host.remote(holds.release)(folders[host]))
