"""Locks folders on the nodes during a `with` block, so that sending and deleting files do not overlap.

Such a lock is called a hold; see node/files/holds.py.
"""

import contextlib
from collections.abc import Iterator, Mapping

from clusterctl.control.ssh.fleet import Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.node.files import holds


@contextlib.contextmanager
def for_sending(folders: Mapping[Host, str]) -> Iterator[Failures]:
    """Locks each host's folder against deletion while files are sent to it.

    Yields the failures of the hosts on which the folder could not be locked.
    """
    wait = holds.SECONDS + 60
    taken, failures = each(folders, lambda host: host.remote(holds.for_sending, wait)(folders[host]))
    with _released({host: folder for host, folder in folders.items() if host.name in taken}):
        yield failures


@contextlib.contextmanager
def for_deleting(folders: Mapping[Host, str]) -> Iterator[set[str]]:
    """Tries to lock each host's folder so that files in it can be deleted.

    Yields the names of the hosts on which the lock was taken, which means that nothing is being sent to
    their folder.
    """
    taken, _ = each(folders, lambda host: host.remote(holds.for_deleting)(folders[host]))
    held = {host: folder for host, folder in folders.items() if taken.get(host.name)}
    with _released(held):
        yield {host.name for host in held}


@contextlib.contextmanager
def _released(folders: Mapping[Host, str]) -> Iterator[None]:
    """Releases the locks on the folders when the block ends, unless it ends with Ctrl-C."""
    interrupted = False
    try:
        yield
    except KeyboardInterrupt:  # a call may be under way, and the sessions are about to end
        interrupted = True
        raise
    finally:
        if not interrupted:
            each(folders, lambda host: host.remote(holds.release)(folders[host]))
