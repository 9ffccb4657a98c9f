"""Receives weight patches (only the values that changed) on the sampling engines.

The first engine of each node applies the patches to the node's copy of the weights in host memory. All
engines of the node then load from that copy. So an engine's loader gets whole tensors, as on any other route,
and never a half-applied patch.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from clusterctl.trainer.sampling import patches
from clusterctl.trainer.sampling.host_copy import CopyAddress, HostCopy, in_threads
from clusterctl.trainer.tensor_stream import Metadata


class CopyReport(NamedTuple):
    """An engine's report to the learner on the state of its node's host-memory copy of the weights."""

    problem: str | None  # why the patches since the last report cannot be trusted
    digests: list[int]  # of each piece of the host copy, as it is now


class PatchReceiver:
    """The base class that lets a sampling engine receive weight patches from a `PatchSender`.

    Each back end implements `starting_weights` and `load_host_copy`.
    """

    def starting_weights(self) -> Iterable[tuple[str, Tensor]]:
        """Returns the named weights that this node can read locally, to fill its first host copy.

        The learner then sends only what is missing from them or differs.
        """
        raise NotImplementedError

    def load_host_copy(self) -> None:
        """Loads every tensor of the node's host-memory copy of the weights into the engine's model."""
        raise NotImplementedError

    def create_host_copy(self, metadata: Metadata) -> CopyAddress | str:
        """Creates this node's shared-memory copy of the weights, and fills it from `starting_weights`.

        Returns the copy's address, or a message that says why it could not be created.
        """
        try:
            self.host_copy = HostCopy.create(metadata)
        except OSError as error:
            return str(error)
        self.host_copy.fill(self.starting_weights())
        self._version = 0  # how many patches have come
        self._problem: str | None = None
        return self.host_copy.address

    def open_host_copy(self, address: CopyAddress) -> str | None:
        """Maps another process's shared-memory copy of the weights. Returns an error message, or None."""
        try:
            self.host_copy = HostCopy.open(address)
        except OSError as error:
            return f"its processes cannot share memory ({error})"
        return None

    def drop_host_copy(self) -> None:
        """Releases this engine's mapping of the shared-memory copy of the weights, if it has one."""
        vars(self).pop("host_copy", None)

    def receive_patch(self, patch: bytes) -> None:
        """Applies the next patch to the host copy of the weights, unless an earlier patch has failed."""
        if not self._problem:
            self._problem = self._apply(patch, self._version)
        self._version += 1

    def receive_whole(self, patch: bytes) -> None:
        """Overwrites pieces of the host copy of the weights with their full new bytes.

        Unlike differences, these do not depend on the version that the copy has.
        """
        problem = self._apply(patch, None)
        if problem:
            self._problem = problem

    def _apply(self, patch: bytes, version: int | None) -> str | None:
        """Applies a patch to the host copy of the weights, and returns what went wrong, or None.

        If `version` is given, the patch must have been made for that version of the copy.
        """
        try:
            base, changes = patches.unpack(patch)
            if version is not None and base != version:
                return "a patch was lost" if base > version else "a patch came twice"
            in_threads(lambda change: patches.apply(change, self.host_copy.pieces[change.piece]), changes)
        except patches.DamagedPatch:
            return "a patch was damaged"
        except Exception as error:  # the sender repairs the copy by sending whole pieces
            return f"a patch was only half applied ({type(error).__name__}: {error})"
        return None

    def report_host_copy(self, version: int) -> CopyReport:
        """Ends a sync's patches, and returns any problem with them and the hashes of the host copy.

        `version` is the number of patches that the learner has sent since the host copy was created.
        """
        problem = self._problem
        if not problem and self._version != version:
            problem = "a patch was lost"

        self._version = version
        self._problem = None
        return CopyReport(problem, self.host_copy.digests())
