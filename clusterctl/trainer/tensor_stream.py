"""A safetensors file as a stream of small chunks, so that no process ever holds all of it."""

import json
import math
import struct
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from clusterctl.errors import BadInput

CHUNK_BYTES = 16 << 20
CODES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
LENGTH = struct.Struct("<Q")  # of the header, which follows it

Metadata = list[tuple[str, torch.dtype, tuple[int, ...]]]


def encode(
    metadata: Metadata, tensors: Iterable[tuple[str, Tensor]], limit: int = CHUNK_BYTES
) -> Iterator[list[Tensor]]:
    """Yields the file's bytes. A chunk is a list of views, so a rank that only gathers copies nothing."""
    yield [torch.frombuffer(_header(metadata), dtype=torch.uint8)]
    chunk: list[Tensor] = []
    size = 0
    for expected, (name, tensor) in zip(metadata, tensors, strict=True):
        assert expected == (name, tensor.dtype, tuple(tensor.shape)), expected
        for piece in tensor.detach().reshape(-1).view(torch.uint8).split(limit):
            if size + len(piece) > limit:
                yield chunk
                chunk, size = [], 0
            chunk.append(piece)
            size += len(piece)
    if chunk:
        yield chunk


def chunk_count(metadata: Metadata) -> int:
    shapes = ((name, torch.empty(shape, dtype=dtype, device="meta")) for name, dtype, shape in metadata)
    return sum(1 for _ in encode(metadata, shapes))


def _header(metadata: Metadata) -> bytearray:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, dtype, shape in metadata:
        end = start + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return bytearray(LENGTH.pack(len(text)) + text)


class TensorDecoder:
    """Reads what `encode` wrote, from chunks of any size. The tensors must be those of `metadata`."""

    def __init__(self, metadata: Metadata) -> None:
        self.expected = {name: (dtype, shape) for name, dtype, shape in metadata}
        self.names: deque[str] | None = None
        self.buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[tuple[str, Tensor]]:
        self.buffer += chunk
        if self.names is None and len(self.buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self.buffer)[0]
            if len(self.buffer) >= end:
                self.names = self._check(json.loads(self._take(end)[LENGTH.size :]))
        while self.names:
            dtype, shape = self.expected[self.names[0]]
            size = math.prod(shape) * dtype.itemsize
            if len(self.buffer) < size:
                return
            yield self.names.popleft(), torch.frombuffer(self._take(size), dtype=dtype).view(shape)

    def _take(self, size: int) -> bytearray:
        taken = self.buffer[:size]
        del self.buffer[:size]
        return taken

    def _check(self, header: dict[str, dict]) -> deque[str]:
        del header["__metadata__"]
        found = {name: tuple(entry["shape"]) for name, entry in header.items()}
        wanted = {name: shape for name, (_, shape) in self.expected.items()}
        if found != wanted:
            name = next(name for name in wanted | found if found.get(name) != wanted.get(name))
            raise BadInput(
                f"the checkpoint is of another model: {name} is {found.get(name, 'absent')} in it, and "
                f"{wanted.get(name, 'absent')} in this job; resume with the same model.path and LoRA keys"
            )
        return deque(header)
