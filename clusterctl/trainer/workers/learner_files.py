"""A learner's side of a save and of a restore. The driver's are `snapshot.py` and `restoring.py`."""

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
    """The methods of `Learner` that move files. `what` is a role, for its state, or a name from above."""

    rank: int
    model: Any
    weights: PolicyWeights
    trained: dict[str, zero.ZeroModel]
    chunk_bytes = tensor_stream.CHUNK_BYTES

    def release(self) -> None:
        raise NotImplementedError

    def sees(self, file: Path) -> bool:
        try:
            file.open("rb").close()
        except OSError:
            return False
        return True

    def file_size(self, what: str) -> int:
        return FileLayout.of(self._metadata(what)).size

    def begin_save(self, what: str, nearest: list[int]) -> int:
        """Returns how often this rank needs `copy_chunk`. What all ranks have, the `nearest` hand over."""
        self.release()
        metadata = self._metadata(what)
        if what not in self.trained:
            return self._take_turns(metadata, iter(self._export(what)), nearest)
        state = OptimizerState(self.trained[what])
        if state.is_replicated:
            return self._take_turns(metadata, ((part.key, part.tensor) for part in state.parts()), nearest)
        layout = FileLayout.of(metadata)
        header = [tensor_stream.header_of(layout)] if self.rank == 0 else []
        parts = [part for part in state.parts() if self.rank == 0 or part.key != zero.STEP]
        own = list(tensor_stream.chunks(header + _placed(parts, layout), self.chunk_bytes))
        self._saving: Iterator[list[Span]] = iter(own)
        self._rounds_left = len(own)
        return self._rounds_left

    def copy_chunk(self) -> tuple[None, Chunk]:
        """Returns this rank's next chunk, if it has one. Ray copies it, as it stores it on this node."""
        chunk = [(span.offset, span.read().numpy()) for span in next(self._saving, [])]
        self._rounds_left -= 1
        if not self._rounds_left:
            next(self._saving, None)  # or it would keep the last gathered tensor on the GPU
        return None, chunk

    def _take_turns(self, metadata: Metadata, tensors: Iterator[tuple[str, Tensor]], ranks: list[int]) -> int:
        """Each of `ranks` gets a chunk in each round. The others go along, since ZeRO-3 gathers weights."""
        chunks = tensor_stream.chunks(tensor_stream.whole_file(metadata, tensors), self.chunk_bytes)
        rounds = math.ceil(tensor_stream.chunk_count(metadata, self.chunk_bytes) / len(ranks))

        def own_chunks() -> Iterator[list[Span]]:
            for _ in range(rounds):
                turns = zip(ranks, chunks, strict=False)
                yield [span for rank, chunk in turns if rank == self.rank for span in chunk]
            next(chunks, None)

        self._saving = own_chunks()
        self._rounds_left = rounds
        return rounds

    def _metadata(self, what: str) -> Metadata:
        source = OptimizerState(self.trained[what]) if what in self.trained else self._export(what)
        return source.metadata()

    def _export(self, what: str) -> PolicyWeights | ModuleWeights:
        part = {ADAPTER: AdapterWeights, NF4_BASE: Nf4Weights}.get(what)
        return part(self.model) if part else self.weights

    def begin_restore(self, role: str, layout: FileLayout) -> list[list[Range]]:
        """Returns the ranges of the file that this rank holds, for each call of `restore_chunk`."""
        self.release()
        state = OptimizerState(self.trained[role])
        layout.require_shapes(state.metadata())
        self._restoring = deque(tensor_stream.chunks(_placed(list(state.parts()), layout), self.chunk_bytes))
        return [_ranges(chunk) for chunk in self._restoring]

    def restore_chunk(self, source: Chunk | Path) -> list[Receipt]:
        """Loads this rank's next chunk, if it has one. Given the file, it reads the chunk itself."""
        spans = self._restoring.popleft() if self._restoring else []
        chunk = byte_ranges.read(source, _ranges(spans)) if isinstance(source, Path) else source
        for span, (_, data) in zip(spans, chunk, strict=True):
            span.fill(data)
        return list(itertools.starmap(Receipt.of, chunk))

    def end_restore(self, role: str) -> None:
        OptimizerState(self.trained[role]).adopt()


def _placed(parts: list[Part], layout: FileLayout) -> list[tuple[int, Tensor]]:
    return [(layout.offsets[part.key] + part.start * part.tensor.itemsize, part.tensor) for part in parts]


def _ranges(spans: list[Span]) -> list[Range]:
    return [(span.offset, span.size) for span in spans]
