"""The part of `Learner` that saves and restores files. `snapshot.py` and `restoring.py` drive it."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from clusterctl.trainer import byte_ranges, tensor_stream
from clusterctl.trainer.byte_ranges import Chunk, Range, Receipt
from clusterctl.trainer.model import zero
from clusterctl.trainer.model.optimizer_state import OptimizerState, Part
from clusterctl.trainer.model.weights import AdapterWeights, ModuleWeights, Nf4Weights, PolicyWeights
from clusterctl.trainer.tensor_stream import FileLayout, Metadata, Span

WEIGHTS = "weights"  # the policy without its optimizer
ADAPTER = "adapter"  # the policy's LoRA matrices
NF4_BASE = "nf4 base"  # the policy's matrices of 4 bits
EXPORTS = (WEIGHTS, ADAPTER, NF4_BASE)


class LearnerFiles:
    """Hands over and takes in one rank's parts of a file, a chunk at a time.

    A parameter `what` is a trained role, for its weights and optimizer state, or one of `EXPORTS`.
    """

    rank: int
    model: Any
    weights: PolicyWeights
    trained: dict[str, zero.ZeroModel]
    chunk_bytes = tensor_stream.CHUNK_BYTES

    def release(self) -> None:
        raise NotImplementedError

    def can_open(self, file: Path) -> bool:
        """Returns whether this rank can open the file."""
        try:
            file.open("rb").close()
        except OSError:
            return False
        return True

    def file_size(self, what: str) -> int:
        return FileLayout.of(self._metadata(what)).size

    def begin_save(self, what: str, nearest: list[int]) -> int:
        """Prepares a save, and returns how many calls of `copy_chunk` this rank needs.

        Data that all ranks have is handed over by the ranks in `nearest`.
        """
        self.release()
        metadata = self._metadata(what)
        if what not in self.trained:
            return self._take_turns(metadata, iter(self._export(what)), nearest)

        state = OptimizerState(self.trained[what])
        if state.is_replicated:
            tensors = ((part.key, part.tensor) for part in state.parts())
            return self._take_turns(metadata, tensors, nearest)
        return self._save_own_parts(metadata, state)

    def copy_chunk(self) -> tuple[None, Chunk]:
        """Returns this rank's next chunk, which may be empty. Ray copies it, as it stores it on this node."""
        spans = next(self._saving, [])
        chunk = [(span.offset, span.read().numpy()) for span in spans]
        self._rounds_left -= 1
        if not self._rounds_left:
            next(self._saving, None)  # ends the iterator, which would keep its last tensor on the GPU
        return None, chunk

    def _save_own_parts(self, metadata: Metadata, state: OptimizerState) -> int:
        """Prepares to save a state that ZeRO has split. Rank 0 adds the header and the count of steps."""
        layout = FileLayout.of(metadata)
        if self.rank == 0:
            pieces = [tensor_stream.header_of(layout), *_placed(list(state.parts()), layout)]
        else:
            parts = [part for part in state.parts() if part.key != zero.STEP]
            pieces = _placed(parts, layout)

        chunks = list(tensor_stream.chunks(pieces, self.chunk_bytes))
        self._saving: Iterator[list[Span]] = iter(chunks)
        self._rounds_left = len(chunks)
        return self._rounds_left

    def _take_turns(self, metadata: Metadata, tensors: Iterator[tuple[str, Tensor]], ranks: list[int]) -> int:
        """Prepares to save a file that every rank can produce: each of `ranks` takes a chunk in each round.

        The other ranks iterate over the tensors too, since under ZeRO-3 each is gathered by a collective.
        """
        chunks = tensor_stream.chunks(tensor_stream.whole_file(metadata, tensors), self.chunk_bytes)
        rounds = math.ceil(tensor_stream.chunk_count(metadata, self.chunk_bytes) / len(ranks))

        def own_chunk_of_round() -> list[Span]:
            own: list[Span] = []
            for rank, chunk in zip(ranks, chunks, strict=False):
                if rank == self.rank:
                    own += chunk
            return own

        def own_chunks() -> Iterator[list[Span]]:
            for _ in range(rounds):
                yield own_chunk_of_round()
            next(chunks, None)

        self._saving = own_chunks()
        self._rounds_left = rounds
        return rounds

    def _metadata(self, what: str) -> Metadata:
        if what in self.trained:
            return OptimizerState(self.trained[what]).metadata()
        return self._export(what).metadata()

    def _export(self, what: str) -> PolicyWeights | ModuleWeights:
        """Returns the policy's tensors for one of `EXPORTS`."""
        if what == ADAPTER:
            return AdapterWeights(self.model)
        if what == NF4_BASE:
            return Nf4Weights(self.model)
        return self.weights

    def begin_restore(self, role: str, layout: FileLayout) -> list[list[Range]]:
        """Prepares a restore. Returns the file's ranges that this rank needs in each `restore_chunk`."""
        self.release()
        state = OptimizerState(self.trained[role])
        layout.require_shapes(state.metadata())
        pieces = _placed(list(state.parts()), layout)
        self._restoring = deque(tensor_stream.chunks(pieces, self.chunk_bytes))
        return [_ranges(chunk) for chunk in self._restoring]

    def restore_chunk(self, source: Chunk | Path) -> list[Receipt]:
        """Loads this rank's next chunk, if it has one. Given the file, it reads the chunk itself."""
        spans = self._restoring.popleft() if self._restoring else []
        chunk = byte_ranges.read(source, _ranges(spans)) if isinstance(source, Path) else source
        for span, (_, data) in zip(spans, chunk, strict=True):
            span.fill(data)
        return list(itertools.starmap(Receipt.of, chunk))

    def end_restore(self, role: str) -> None:
        """Makes the role's model and optimizer use the state that has been loaded."""
        OptimizerState(self.trained[role]).update_working_weights()


def _placed(parts: list[Part], layout: FileLayout) -> list[tuple[int, Tensor]]:
    """Returns each part's tensor with its byte offset in the file."""
    return [(layout.offsets[part.key] + part.start * part.tensor.itemsize, part.tensor) for part in parts]


def _ranges(spans: list[Span]) -> list[Range]:
    return [(span.offset, span.size) for span in spans]
