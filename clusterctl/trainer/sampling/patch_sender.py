"""Sends weight patches from learner 0 to the engines' nodes: only the values changed since the last sync.

Learner 0 finds the changes by comparing with a copy, in host memory, of the weights that it last sent. The
engines on its own node load from that copy too. No engine loads until the hashes of its node's copy equal
those of the learner's tensors.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from clusterctl.common.runfolder.records import Metrics, note, warn
from clusterctl.trainer import fast_paths
from clusterctl.trainer.sampling import Method, P, R, SendableWeights, patches, ray_transfer
from clusterctl.trainer.sampling.host_copy import HostCopy, in_threads
from clusterctl.trainer.sampling.patch_receiver import PatchReceiver
from clusterctl.trainer.sampling.patches import Change

NAME = "weight patches"
BATCH_BYTES = 64 << 20  # how many bytes of weights the threads compare at once
PATCH_BYTES = 4 << 20  # a patch is sent once it has this size, and the next is made meanwhile

Item = TypeVar("Item")


@dataclass(frozen=True)
class EngineNode:
    """A node that runs sampling engines, as the sender of weight patches sees it."""

    name: str
    engines: list[Any]  # their actors
    is_local: bool  # learner 0 is there too


class PatchSender:
    """Syncs the policy's weights to the engines by sending only the values that changed.

    Call `connect` once. Each call of the object is then one weight sync.
    """

    def __init__(self, nodes: list[EngineNode], weights: SendableWeights, timeout: float) -> None:
        self.nodes = nodes
        self.weights = weights
        self.timeout = timeout
        self.remote = [node for node in nodes if not node.is_local]
        self.engines = [engine for node in nodes for engine in node.engines]
        self.version = 0  # how many patches have been sent
        self.digests: list[int] = []  # of the pieces of the last sync
        self.is_first = True
        self.has_compared = False
        self.has_sent_whole = False
        self._reset_counters()

    def _reset_counters(self) -> None:
        """Zeroes the counts that describe one sync."""
        self.bytes = 0  # sent to other nodes
        self.changed = 0  # elements of the weights
        self.whole_bytes = 0  # of changed pieces that were sent in full

    def connect(self, device: torch.device) -> bool:
        """Sets up a host-memory copy of the weights on each node, and returns True if patches can be used.

        If they cannot, it logs the reason and returns False.
        """
        problem = self._share_copies()
        if problem:
            self._run(self.engines, PatchReceiver.drop_host_copy)
            return fast_paths.turn_off(NAME, problem)
        if not _patches_are_exact(device):
            self._run(self.engines, PatchReceiver.drop_host_copy)
            return False
        self.digests = [0] * len(self.copy.pieces)
        return True

    def _share_copies(self) -> str | None:
        """Creates each node's host copy of the weights, and maps it into every engine of that node.

        Returns a message about the first failure, or None.
        """
        metadata = self.weights.metadata()
        try:
            self.copy = HostCopy.create(metadata)
        except OSError as error:
            return f"on learner 0's node {error}"

        created = iter(self._run(_copy_owners(self.remote), PatchReceiver.create_host_copy, metadata))
        for node in self.nodes:
            address = self.copy.address if node.is_local else next(created)
            if isinstance(address, str):
                return f"on {node.name} {address}"
            others = node.engines if node.is_local else node.engines[1:]
            for problem in self._run(others, PatchReceiver.open_host_copy, address):
                if problem:
                    return f"on {node.name} {problem}"
        return None

    def __call__(self) -> None:
        """Runs one weight sync: sends the patches, repairs any wrong copy, and has every engine load."""
        self._reset_counters()
        self._send(self.remote, PatchReceiver.receive_patch, self._patches())
        self._note_whole_pieces()

        stale = self._find_stale_pieces()
        if stale:
            self._send_whole(stale)

        self.has_compared = not self.is_first
        self.is_first = False
        self._run(self.engines, PatchReceiver.load_host_copy)

    def metrics(self) -> Metrics:
        """Returns the last sync's metrics: the bytes sent, and the share of the weights that changed.

        The first sync has no earlier weights to compare with, so it reports no share.
        """
        metrics: Metrics = {"sync/bytes": self.bytes}
        if self.has_compared:
            elements = sum(map(len, self.copy.pieces))
            metrics["sync/changed"] = self.changed / elements
        return metrics

    def _patches(self) -> Iterator[bytes]:
        """Yields this sync's changes to the weights as serialized patches of about `PATCH_BYTES` each."""
        for changes in _batches(self._changes(), lambda change: len(change.data), PATCH_BYTES):
            self.version += 1
            yield patches.pack(self.version - 1, changes)

    def _changes(self) -> Iterator[Change]:
        """Yields a `Change` for each piece of the weights that differs from the host copy.

        It also updates that copy. Reading the weights is a collective, so the other learner ranks must read
        them too.
        """
        pieces = (piece for name, tensor in self.weights for piece in self.copy.numbered_pieces(name, tensor))
        for batch in _batches(pieces, lambda piece: piece[1].nbytes, BATCH_BYTES):
            for change in filter(None, in_threads(self._compare, batch)):
                if change.changed == patches.WHOLE:
                    self.changed += len(self.copy.pieces[change.piece])
                    self.whole_bytes += len(change.data)
                else:
                    self.changed += change.changed
                yield change

    def _compare(self, piece: tuple[int, Tensor]) -> Change | None:
        """Returns how one numbered piece of the weights differs from the host copy, and stores the new piece.

        Returns None if the piece is unchanged, and always in the first sync.
        """
        number, tensor = piece
        new = tensor.cpu().numpy()
        old = self.copy.pieces[number]
        change = None if self.is_first else patches.difference(number, old, new)
        old[:] = new
        self.digests[number] = patches.digest(new)
        return change

    def _note_whole_pieces(self) -> None:
        """Logs, once in a run, that over 1% of the weights were sent in full instead of as differences.

        A smaller amount is not logged, since tiny tensors are often sent in full.
        """
        total_bytes = self._size(range(len(self.digests)))
        if self.whole_bytes > total_bytes / 100 and not self.has_sent_whole:
            self.has_sent_whole = True
            size = _megabytes(self.whole_bytes)
            note(f"weight sync: {size} are sent in full, since a patch would be larger")

    def _find_stale_pieces(self) -> list[tuple[EngineNode, set[int]]]:
        """Returns each node whose copy of the weights may be wrong, with the piece numbers to resend."""
        stale = []
        everything = set(range(len(self.digests)))
        reports = self._run(_copy_owners(self.remote), PatchReceiver.report_host_copy, self.version)
        for node, (problem, digests) in zip(self.remote, reports, strict=True):
            wrong = {number for number in everything if digests[number] != self.digests[number]}
            if self.is_first:
                found = _megabytes(self._size(everything - wrong))
                total = _megabytes(self._size(everything))
                rest = ", and gets the rest whole" if wrong else ""
                note(f"weight sync: {node.name} has {found} of {total} from the model's files{rest}")
            elif problem or wrong:
                reason = problem or "its copy differs after a patch"
                warn(f"{node.name} gets a full weight sync, since {reason}")
                wrong = everything
            if wrong:
                stale.append((node, wrong))
        return stale

    def _send_whole(self, stale: list[tuple[EngineNode, set[int]]]) -> None:
        """Resends the stale pieces of the weights in full, and raises if a node's copy is still wrong.

        The pieces come from learner 0's host copy, so the other ranks need not gather the weights again.
        """
        nodes = [node for node, _ in stale]
        numbers = set().union(*(wrong for _, wrong in stale))
        changes = (patches.whole(number, self.copy.pieces[number]) for number in sorted(numbers))
        batches = _batches(changes, lambda change: len(change.data), ray_transfer.BUCKET_BYTES)
        messages = (patches.pack(self.version, batch) for batch in batches)
        self._send(nodes, PatchReceiver.receive_whole, messages)

        reports = self._run(_copy_owners(nodes), PatchReceiver.report_host_copy, self.version)
        for node, (problem, digests) in zip(nodes, reports, strict=True):
            if digests != self.digests:
                cause = problem or "check that node's memory"
                raise ray_transfer.EngineFailed(
                    f"{node.name} has wrong weights even after a full sync: {cause}"
                )

    def _send(
        self, nodes: list[EngineNode], method: Method[Any, [bytes], None], messages: Iterable[bytes]
    ) -> None:
        """Passes each message to `method` on the first engine of each node, and counts the bytes sent."""

        def counted() -> Iterator[bytes]:
            for patch in messages:
                self.bytes += len(patch) * len(nodes)
                yield patch

        ray_transfer.stream(_copy_owners(nodes), method, counted(), self.timeout)

    def _run(
        self, engines: list[Any], method: Method[Any, P, R], *args: P.args, **named: P.kwargs
    ) -> list[R]:
        """Calls `method` on each engine's actor, waits, and returns the results in the engines' order."""
        return ray_transfer.wait(ray_transfer.start(engines, method, *args, **named), self.timeout)

    def _size(self, numbers: Iterable[int]) -> int:
        """Returns the total size in bytes of the pieces of the weights that have these numbers."""
        return sum(self.copy.pieces[number].nbytes for number in numbers)


def _copy_owners(nodes: list[EngineNode]) -> list[Any]:
    """Returns the first engine of each node, which owns and patches that node's host copy of the weights."""
    return [node.engines[0] for node in nodes]


def _batches(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Groups items into lists. Each list ends with the item that brings its total size to `limit`."""
    batch = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= limit:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


def _patches_are_exact(device: torch.device) -> bool:
    """Self-test: returns True if a small change made on `device` survives a patch bit for bit.

    Real patches are checked separately, by the hashes of the pieces.
    """
    old = torch.arange(-2000, 2001, dtype=torch.int16)
    new = (old + (old % 37 == 0) - 300 * (old % 101 == 0)).to(device, torch.int16)

    def patched() -> list[Tensor]:
        result = old.clone()
        difference = patches.difference(0, old.numpy(), new.cpu().numpy())
        patch = patches.pack(0, [difference] if difference else [])
        _, changes = patches.unpack(patch)
        for change in changes:
            patches.apply(change, result.numpy())
        return [result]

    return fast_paths.verify(NAME, patched, lambda: [new], fast_paths.EXACT)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
