"""Cuts a safetensors file into small chunks of byte ranges, so that no process ever holds all of it."""

import json
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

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

Metadata = list[tuple[str, torch.dtype, tuple[int, ...]]]  # each tensor's name, dtype and shape


@dataclass(frozen=True)
class FileLayout:
    """The header of a safetensors file, and where each tensor lies in the file."""

    header: bytes
    shapes: dict[str, tuple[int, ...]]
    offsets: dict[str, int]  # from the start of the file
    size: int

    @classmethod
    def of(cls, metadata: Metadata) -> Self:
        """Returns the layout of a new file with these tensors."""
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        start = 0
        for name, dtype, shape in metadata:
            end = start + math.prod(shape) * dtype.itemsize
            entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
            start = end
        text = json.dumps(entries).encode()
        padding = b" " * (-len(text) % 8)  # the data begins at a multiple of 8 bytes
        return cls._parse(text + padding)

    @classmethod
    def read(cls, file: Path) -> Self:
        """Reads the layout from an existing file's header."""
        with file.open("rb") as source:
            [length] = LENGTH.unpack(source.read(LENGTH.size))
            return cls._parse(source.read(length))

    @classmethod
    def _parse(cls, text: bytes) -> Self:
        header = LENGTH.pack(len(text)) + text
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
        offsets = {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
        data_bytes = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        return cls(header, shapes, offsets, len(header) + data_bytes)

    def require_shapes(self, metadata: Metadata) -> None:
        """Raises BadInput unless the file has exactly these tensors, with these shapes."""
        found = self.shapes
        wanted = {name: shape for name, _, shape in metadata}
        if found != wanted:
            name = next(name for name in wanted | found if found.get(name) != wanted.get(name))
            raise BadInput(
                f"the checkpoint is of another model: {name} is {found.get(name, 'absent')} in it, and "
                f"{wanted.get(name, 'absent')} in this job; resume with the same model.path and LoRA keys"
            )


class Span(NamedTuple):
    """Consecutive numbers of a flattened tensor, and their place in a file."""

    offset: int
    tensor: Tensor
    numbers: slice

    @property
    def size(self) -> int:
        return (self.numbers.stop - self.numbers.start) * self.tensor.itemsize

    def read(self) -> Tensor:
        """Returns the bytes. For a contiguous tensor in host memory they are a view."""
        return self.tensor.detach().reshape(-1)[self.numbers].cpu().view(torch.uint8)

    def fill(self, data: bytes) -> None:
        """Overwrites the span's numbers in its tensor with these bytes."""
        flat = self.tensor.reshape(-1)
        flat[self.numbers] = torch.frombuffer(bytearray(data), dtype=flat.dtype)
        if not self.tensor.is_contiguous():  # then `flat` is a copy
            self.tensor.copy_(flat.view(self.tensor.shape))


def chunks(placed: Iterable[tuple[int, Tensor]], limit: int) -> Iterator[list[Span]]:
    """Cuts tensors, each with its offset in the file, into chunks of at most `limit` bytes."""
    chunk: list[Span] = []
    room = limit
    for offset, tensor in placed:
        first = 0
        width = tensor.itemsize
        while first < tensor.numel():
            if room < width:
                yield chunk
                chunk = []
                room = limit
            last = min(tensor.numel(), first + room // width)
            chunk.append(Span(offset + first * width, tensor, slice(first, last)))
            first = last
            room -= chunk[-1].size
    if chunk:
        yield chunk


def whole_file(metadata: Metadata, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[int, Tensor]]:
    """Yields the header and these whole tensors, each with its offset."""
    layout = FileLayout.of(metadata)
    yield header_of(layout)
    for expected, (name, tensor) in zip(metadata, tensors, strict=True):
        assert expected == (name, tensor.dtype, tuple(tensor.shape)), expected
        yield layout.offsets[name], tensor


def header_of(layout: FileLayout) -> tuple[int, Tensor]:
    """Returns the header's offset, and its bytes as a tensor."""
    return 0, torch.frombuffer(bytearray(layout.header), dtype=torch.uint8)


def chunk_count(metadata: Metadata, limit: int) -> int:
    """Counts the chunks of `whole_file`."""
    shapes = ((name, torch.empty(shape, dtype=dtype, device="meta")) for name, dtype, shape in metadata)
    return sum(1 for _ in chunks(whole_file(metadata, shapes), limit))
