"""Learner 0's side of patches: it sends each node of engines the numbers that changed since the last sync.

It compares with a host copy of what it sent, from which the engines of its own node load too. No engine
loads before its node's copy has the digests of the learner's tensors.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from clusterctl.runfolder.records import Metrics, note, warn
from clusterctl.trainer import fast_paths
from clusterctl.trainer.sampling import Method, P, R, SendableWeights, patches, plain
from clusterctl.trainer.sampling.host_copy import HostCopy, in_threads
from clusterctl.trainer.sampling.patch_receiver import PatchReceiver
from clusterctl.trainer.sampling.patches import Change

NAME = "weight patches"
BATCH_BYTES = 64 << 20  # of weights, which the threads compare at once
PATCH_BYTES = 4 << 20  # from which a patch is sent, while the next is made

Item = TypeVar("Item")


@dataclass(frozen=True)
class EngineNode:
    name: str
    engines: list[Any]  # their actors
    is_local: bool  # learner 0 is there too


class PatchSender:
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
        self.bytes = self.changed = self.whole_bytes = 0  # in the last sync

    def connect(self, device: torch.device) -> bool:
        """Gives each node its host copy. Returns False, with a line in the log, if patches cannot serve."""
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
        metadata = self.weights.metadata()
        try:
            self.copy = HostCopy.create(metadata)
        except OSError as error:
            return f"on learner 0's node {error}"
        created = iter(self._run(_keepers(self.remote), PatchReceiver.create_host_copy, metadata))
        for node in self.nodes:
            address = self.copy.address if node.is_local else next(created)
            if isinstance(address, str):
                return f"on {node.name} {address}"
            others = node.engines if node.is_local else node.engines[1:]
            for problem in filter(None, self._run(others, PatchReceiver.open_host_copy, address)):
                return f"on {node.name} {problem}"
        return None

    def __call__(self) -> None:
        self.bytes = self.changed = self.whole_bytes = 0
        self._send(self.remote, PatchReceiver.receive_patch, self._patches())
        self._note_whole_pieces()
        lacking = self._lacking()
        if lacking:
            self._send_whole(lacking)
        self.has_compared = not self.is_first
        self.is_first = False
        self._run(self.engines, PatchReceiver.load_host_copy)

    def metrics(self) -> Metrics:
        """The first sync has no earlier weights to compare with."""
        changed = {"sync/changed": self.changed / sum(map(len, self.copy.pieces))}
        return {"sync/bytes": self.bytes, **(changed if self.has_compared else {})}

    def _patches(self) -> Iterator[bytes]:
        for changes in _batches(self._changes(), lambda change: len(change.data), PATCH_BYTES):
            self.version += 1
            yield patches.pack(self.version - 1, changes)

    def _changes(self) -> Iterator[Change]:
        """Reads the weights, which is a collective, and brings the host copy up to date."""
        pieces = (piece for name, tensor in self.weights for piece in self.copy.numbered(name, tensor))
        for batch in _batches(pieces, lambda piece: piece[1].nbytes, BATCH_BYTES):
            for change in filter(None, in_threads(self._compare, batch)):
                self.changed += change.changed or len(self.copy.pieces[change.piece])
                self.whole_bytes += len(change.data) * (change.changed == patches.WHOLE)
                yield change

    def _compare(self, piece: tuple[int, Tensor]) -> Change | None:
        number = piece[0]
        new = piece[1].cpu().numpy()
        old = self.copy.pieces[number]
        change = None if self.is_first else patches.difference(number, old, new)
        old[:] = new
        self.digests[number] = patches.digest(new)
        return change

    def _note_whole_pieces(self) -> None:
        """A tiny tensor often goes whole, which is not worth a line."""
        if self.whole_bytes > self._size(range(len(self.digests))) / 100 and not self.has_sent_whole:
            self.has_sent_whole = True
            note(f"weight sync: {_megabytes(self.whole_bytes)} go whole, since a patch would be larger")

    def _lacking(self) -> list[tuple[EngineNode, set[int]]]:
        """Returns the nodes whose copies are not proven right, each with the pieces that it is to get."""
        lacking = []
        everything = set(range(len(self.digests)))
        reports = self._run(_keepers(self.remote), PatchReceiver.report_host_copy, self.version)
        for node, (doubt, digests) in zip(self.remote, reports, strict=True):
            wrong = {number for number in everything if digests[number] != self.digests[number]}
            if self.is_first:
                found, total = (_megabytes(self._size(some)) for some in (everything - wrong, everything))
                rest = ", and gets the rest whole" * bool(wrong)
                note(f"weight sync: {node.name} has {found} of {total} from the model's files{rest}")
            elif doubt or wrong:
                warn(
                    f"{node.name} gets a full weight sync, since {doubt or 'its copy differs after a patch'}"
                )
                wrong = everything
            lacking += [(node, wrong)] if wrong else []
        return lacking

    def _send_whole(self, lacking: list[tuple[EngineNode, set[int]]]) -> None:
        """Sends from the host copy, so the other ranks need not gather again."""
        nodes = [node for node, _ in lacking]
        numbers = set().union(*(wrong for _, wrong in lacking))
        changes = (patches.whole(number, self.copy.pieces[number]) for number in sorted(numbers))
        batches = _batches(changes, lambda change: len(change.data), plain.BUCKET_BYTES)
        self._send(nodes, PatchReceiver.receive_whole, (patches.pack(self.version, one) for one in batches))
        reports = self._run(_keepers(nodes), PatchReceiver.report_host_copy, self.version)
        for node, (doubt, digests) in zip(nodes, reports, strict=True):
            if digests != self.digests:
                cause = doubt or "check that node's memory"
                raise plain.EngineFailed(f"{node.name} has wrong weights even after a full sync: {cause}")

    def _send(
        self, nodes: list[EngineNode], method: Method[Any, [bytes], None], sent: Iterable[bytes]
    ) -> None:
        def counted() -> Iterator[bytes]:
            for patch in sent:
                self.bytes += len(patch) * len(nodes)
                yield patch

        plain.stream(_keepers(nodes), method, counted(), self.timeout)

    def _run(
        self, engines: list[Any], method: Method[Any, P, R], *args: P.args, **named: P.kwargs
    ) -> list[R]:
        return plain.wait(plain.start(engines, method, *args, **named), self.timeout)

    def _size(self, numbers: Iterable[int]) -> int:
        return sum(self.copy.pieces[number].nbytes for number in numbers)


def _keepers(nodes: list[EngineNode]) -> list[Any]:
    """Returns the engine that keeps each node's host copy."""
    return [node.engines[0] for node in nodes]


def _batches(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Ends each batch with the item by which it reaches the limit."""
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
    """Takes a small change from the device through a patch. The digests check each real one."""
    old = torch.arange(-2000, 2001, dtype=torch.int16)
    new = (old + (old % 37 == 0) - 300 * (old % 101 == 0)).to(device, torch.int16)

    def patched() -> list[Tensor]:
        result = old.clone()
        changes = filter(None, [patches.difference(0, old.numpy(), new.cpu().numpy())])
        for change in patches.unpack(patches.pack(0, changes))[1]:
            patches.apply(change, result.numpy())
        return [result]

    return fast_paths.verify(NAME, patched, lambda: [new], fast_paths.EXACT)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
