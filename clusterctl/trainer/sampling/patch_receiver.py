"""The engines' side of patches. A node's first engine patches its host copy, and all load from that.

So an engine's loader gets whole tensors, as on any other route, and never half a patch.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from clusterctl.trainer.sampling import patches
from clusterctl.trainer.sampling.host_copy import CopyAddress, HostCopy, in_threads
from clusterctl.trainer.tensor_stream import Metadata


class CopyReport(NamedTuple):
    doubt: str | None  # why the patches since the last report cannot be trusted
    digests: list[int]  # of each piece of the host copy, as it is now


class PatchReceiver:
    """The part of an engine that `PatchSender` calls. A back end adds the first two methods."""

    def starting_weights(self) -> Iterable[tuple[str, Tensor]]:
        """Returns what the node has without the network. Whatever is missing or differs will be sent."""
        raise NotImplementedError

    def load_host_copy(self) -> None:
        """Takes in every tensor of `host_copy`, as `load_weights` does those of a bucket."""
        raise NotImplementedError

    def create_host_copy(self, metadata: Metadata) -> CopyAddress | str:
        """Returns the copy's address, or why there can be none."""
        try:
            self.host_copy = HostCopy.create(metadata)
        except OSError as error:
            return str(error)
        self.host_copy.fill(self.starting_weights())
        self._version = 0  # how many patches have come
        self._doubt: str | None = None
        return self.host_copy.address

    def open_host_copy(self, address: CopyAddress) -> str | None:
        """Returns why it cannot map the copy of another process, if so."""
        try:
            self.host_copy = HostCopy.open(address)
        except OSError as error:
            return f"its processes cannot share memory ({error})"
        return None

    def drop_host_copy(self) -> None:
        vars(self).pop("host_copy", None)

    def receive_patch(self, patch: bytes) -> None:
        self._doubt = self._doubt or self._apply(patch, self._version)
        self._version += 1

    def receive_whole(self, patch: bytes) -> None:
        """Takes whole pieces, which need no base."""
        self._doubt = self._apply(patch, None) or self._doubt

    def _apply(self, patch: bytes, version: int | None) -> str | None:
        try:
            base, changes = patches.unpack(patch)
            if version is not None and base != version:
                return "a patch was lost" if base > version else "a patch came twice"
            in_threads(lambda change: patches.apply(change, self.host_copy.pieces[change.piece]), changes)
        except patches.Damaged:
            return "a patch was damaged"
        except Exception as error:  # whole pieces mend whatever it has left
            return f"a patch was only half applied ({type(error).__name__}: {error})"
        return None

    def report_host_copy(self, version: int) -> CopyReport:
        """Ends a sync's patches, of which there have been `version` in all."""
        doubt = self._doubt or ("a patch was lost" if self._version != version else None)
        self._version = version
        self._doubt = None
        return CopyReport(doubt, self.host_copy.digests())
