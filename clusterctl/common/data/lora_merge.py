"""Reads a model folder that holds both a LoRA adapter and fp32 weights with that adapter merged in.

The base model's weights are exact bf16 numbers. Rounding the merged weights to the nearest bf16 number
therefore restores most base weights, and loses most of a small adapter. A 16-bit model loads such a folder
in one of two other ways:

- To sample, it loads `LoraMerge.base` and applies the adapter separately. This is the base model that the
  run trained on, even if the original has changed since.
- To train further, it loads `rounded` weights, which keep the adapter's change on average.
"""

import contextlib
import json
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from clusterctl.common.data import hub
from clusterctl.node.runs import run_models

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# With any of these options of peft, a layer's change is not alpha / rank * B A.
VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "lora_bias", "modules_to_save")
WRAPPERS = ("model", "language_model")  # a tensor's name in memory and in the file may differ by these
GOLDEN_RATIO = 0x9E3779B9  # in units of 2**-32; its multiples fill the unit interval evenly
SHARD_BYTES = 2 << 30
_MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class LoraMerge:
    """The files of a model with a merged LoRA adapter, and ways to separate the adapter from the base."""

    adapter: Path  # its folder, as peft and vLLM load it
    config: dict[str, Any]  # the adapter's
    layers: dict[str, str]  # the name in memory of each adapted layer, by that of its weight in the files
    files: dict[str, Path]  # of each of the model's tensors
    is_plain: bool  # the adapter holds only A and B of `layers`, so `base` and the adapter make the merge

    def merged(self, name: str) -> Tensor:
        """Reads a tensor from the model's files, with the adapter merged in."""
        return _read(self.files[name], name)

    def matrices(self, name: str) -> tuple[Tensor, Tensor]:
        """Returns the LoRA matrices A and B of the layer whose weight has this name."""
        file = self.adapter / WEIGHTS_FILE
        stem = f"base_model.model.{self.layers[name]}"
        return _read(file, f"{stem}.lora_A.weight"), _read(file, f"{stem}.lora_B.weight")

    def base(self, name: str, merged: Tensor) -> Tensor:
        """Returns a weight with the adapter's change subtracted, in fp32.

        Rounding the result to bf16 removes the rounding error of the merge.
        """
        return merged - self.change(name, merged)

    def change(self, name: str, weight: Tensor) -> Tensor:
        """Returns what the adapter adds to a weight, on the weight's device and in at least fp32."""
        dtype = torch.promote_types(weight.dtype, torch.float32)
        down, up = (matrix.to(weight.device, dtype) for matrix in self.matrices(name))
        change = self.config["lora_alpha"] / self.config["r"] * up @ down
        return change.T if self.config.get("fan_in_fan_out") else change


def find(folder: Path) -> LoraMerge | None:
    """Describes the LoRA merge in a model's folder. Returns None if no adapter is merged there in fp32."""
    adapter = run_models.adapter_of(folder)
    if not adapter or not (adapter / WEIGHTS_FILE).is_file():
        return None

    files = {}
    dtypes = {}
    for file in _weight_files(folder):
        for name, dtype in _dtypes(file).items():
            files[name] = file
            dtypes[name] = dtype
    in_fp32 = {unwrapped(name): name for name, dtype in dtypes.items() if dtype == "F32"}

    matrices = [_MATRIX.fullmatch(name) for name in _dtypes(adapter / WEIGHTS_FILE)]
    adapted_layers = dict.fromkeys(matrix[1] for matrix in matrices if matrix)
    layers = {}
    for layer in adapted_layers:
        weight_name = in_fp32.get(unwrapped(f"{layer}.weight"))
        if weight_name:
            layers[weight_name] = layer
    if not layers:
        return None

    config = json.loads((adapter / CONFIG_FILE).read_bytes())
    is_plain = len(matrices) == 2 * len(layers) and not any(map(config.get, VARIANTS))
    return LoraMerge(adapter, config, layers, files, is_plain)


def rounded(weight: Tensor) -> Tensor:
    """Rounds an fp32 matrix to bf16 without bias, by dithering.

    The closer a number is to the next bf16 number, the more often it is rounded up. The thresholds depend
    only on the position in the matrix, so every process gets the same weights on any device.
    """
    rows, columns = weight.shape

    def thresholds(count: int, stride: int) -> Tensor:
        places = torch.arange(count, device=weight.device)
        return (places * (stride * GOLDEN_RATIO % 2**32) >> 16 & 0xFFFF).int()

    dither = (thresholds(rows, columns)[:, None] + thresholds(columns, 1)) & 0xFFFF
    bits = (weight.contiguous().view(torch.int32) + dither) & ~0xFFFF  # bf16 is the upper half of fp32
    return bits.view(torch.float32).bfloat16()


def rounded_copy(folder: Path) -> Path:
    """Returns a plain bf16 copy of a run's merged LoRA model, for a trainer that loads files itself.

    The copy is written beside the model's snapshot on first use. Any other model's folder is returned
    unchanged.
    """
    if not folder.match(hub.SNAPSHOT):
        return folder
    merge = find(folder)
    if not merge:
        return folder

    copy = folder.with_name(f"{folder.name}-bf16")
    if not copy.is_dir():
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            partial = Path(scratch, copy.name)
            shutil.copytree(
                folder, partial, ignore=shutil.ignore_patterns("*.safetensors*", merge.adapter.name)
            )
            _write_rounded(merge, partial)
            with contextlib.suppress(OSError):  # a node with the same disk was quicker
                partial.rename(copy)
    return copy


def _write_rounded(merge: LoraMerge, folder: Path) -> None:
    """Writes the merged model to `folder` in shards, with the adapted weights rounded to bf16."""
    shard: dict[str, Tensor] = {}
    places: dict[str, str] = {}
    for count, name in enumerate(merge.files, 1):
        tensor = merge.merged(name)
        shard[name] = rounded(tensor) if name in merge.layers else tensor
        if count == len(merge.files) or sum(one.nbytes for one in shard.values()) > SHARD_BYTES:
            file = f"model-{count:05d}.safetensors"
            safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
            places |= dict.fromkeys(shard, file)
            shard = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    config = json.loads((folder / "config.json").read_bytes())
    for table in (config, config.get("text_config") or {}):
        table["dtype"] = "bfloat16"
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))


def _dtypes(file: Path) -> dict[str, str]:
    with safetensors.safe_open(file, "pt") as tensors:
        return {name: tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118


def _read(file: Path, name: str) -> Tensor:
    with safetensors.safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def unwrapped(name: str) -> tuple[str, ...]:
    """Returns the parts of a tensor's name that are the same in memory and in the model's files."""
    return tuple(part for part in name.split(".") if part not in WRAPPERS)
