"""Moves the model that OpenRLHF or verl trained to the run folder's model/, from the nodes that have it."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from clusterctl.common.data import offline_imports
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.records import warn
from clusterctl.errors import BadInput
from clusterctl.node.files import file_io
from clusterctl.runner.copies.mirror import Mirror, Written

LORA = "lora_train_meta.json"  # this file marks a verl checkpoint of a LoRA run
MERGE_SECONDS = 4 * 3600


def collect(engine: str, folder: Path, mirror: Mirror) -> None:
    """Puts the trained model in the run folder on the head, after OpenRLHF or verl has finished."""
    on_workers = mirror.written()
    if engine == "verl":
        _from_checkpoint(folder, mirror, on_workers)
        return

    model_files = {}
    for node, names in on_workers.items():
        new_names = [name for name, is_new in names.items() if is_new]
        model_files[node] = [name for name in new_names if name.startswith(f"{protocol.MODEL}/")]
    mirror.claim(model_files)


def _from_checkpoint(folder: Path, mirror: Mirror, on_workers: Written) -> None:
    """Makes the run's model from verl's last checkpoint.

    A checkpoint has one shard for each rank, and may also have a complete model in Hugging Face's format. The
    shards are merged if there is no complete model, or if the run used LoRA.
    """
    on_head = {f"{protocol.CHECKPOINTS}/{name}" for name in file_io.tree(folder / protocol.CHECKPOINTS)}
    saved = set(on_head)
    for names in on_workers.values():
        saved.update(name for name in names if name.startswith(protocol.CHECKPOINTS))

    actor = f"{protocol.CHECKPOINTS}/global_step_{_last_step(saved)}/actor"
    export = f"{actor}/huggingface"
    if f"{export}/config.json" not in saved:
        # A run that was resumed after its last step has already moved the model out of the checkpoint.
        mirror.claim({})
        if not file_io.tree(folder / protocol.MODEL):
            warn("verl saved no checkpoint, so there is no model; see trainer.save_freq in [extra]")
        return

    has_weights = any(name.startswith(f"{export}/") and name.endswith(".safetensors") for name in saved)
    is_complete = has_weights and f"{actor}/{LORA}" not in saved
    prefix = f"{export}/" if is_complete else f"{actor}/"
    needed = {name for name in saved if name.startswith(prefix) and "/optim_" not in name}
    mirror.claim(_files_to_fetch(needed, on_head, on_workers))

    with tempfile.TemporaryDirectory(dir=folder, prefix=".merging-") as scratch:
        model = folder / export if is_complete else _merged(folder / actor, Path(scratch))
        if (model / protocol.ADAPTER).exists():  # it goes beside the model, as with the built-in trainer
            file_io.delete(folder / protocol.ADAPTER)
            (model / protocol.ADAPTER).rename(folder / protocol.ADAPTER)
        file_io.delete(folder / protocol.MODEL)
        model.rename(folder / protocol.MODEL)


def _last_step(names: set[str]) -> int:
    """Returns the highest step in the paths of verl's checkpoint files, or 0 if there are none."""
    matches = [re.search(r"/global_step_(\d+)/", name) for name in names]
    return max((int(found[1]) for found in matches if found), default=0)


def _files_to_fetch(needed: set[str], on_head: set[str], on_workers: Written) -> dict[str, list[str]]:
    """Chooses the worker node from which to fetch each checkpoint file, and returns the files by node.

    A copy from the current attempt is preferred. An earlier attempt's is taken only if the head has none.
    """
    by_node: dict[str, list[str]] = {}
    for name in sorted(needed):
        holders = [node for node, names in on_workers.items() if names.get(name)]
        if not holders and name not in on_head:
            holders = [node for node, names in on_workers.items() if name in names]
        if holders:
            by_node.setdefault(holders[0], []).append(name)
    return by_node


def _merged(checkpoint: Path, scratch: Path) -> Path:
    """Merges the shards of a verl checkpoint into one model under `scratch`, and returns its folder.

    With LoRA, verl's merger writes the base model and the adapter separately, so those are then merged too.
    """
    base = scratch / "base"
    merged = scratch / "merged"
    merger = ["-m", "verl.model_merger", "merge", "--backend", "fsdp", "--local_dir", str(checkpoint)]
    done = subprocess.run([sys.executable, *merger, "--target_dir", base], timeout=MERGE_SECONDS)
    if done.returncode:
        raise BadInput(
            f"the training is done, but verl.model_merger could not join the shards in {checkpoint}; "
            "the log has its error. Fix that, and `submit --resume` the run"
        )
    if not (base / "lora_adapter").exists():
        return base
    merge_adapter(base, base / "lora_adapter", merged)
    return merged


def merge_adapter(base: Path, adapter: Path, merged: Path) -> None:
    """Merges a LoRA adapter into its base model, and writes the result and the adapter to `merged`.

    The weights are saved in fp32, since bf16 would round small changes away.
    """

    shutil.copytree(base, merged, ignore=shutil.ignore_patterns("model*.safetensors*", adapter.name))
    shutil.copytree(adapter, merged / protocol.ADAPTER)
    [architecture] = transformers.AutoConfig.from_pretrained(base).architectures
    model = getattr(transformers, architecture).from_pretrained(base, dtype=torch.float32)
    peft = offline_imports.peft()
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
