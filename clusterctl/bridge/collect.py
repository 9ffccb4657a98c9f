"""Brings the trained model to the run folder's model/, from whichever nodes hold it."""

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

LORA = "lora_train_meta.json"  # in a checkpoint of verl's
MERGE_SECONDS = 4 * 3600


def collect(engine: str, folder: Path, mirror: Mirror) -> None:
    away = mirror.written()
    if engine == "verl":
        _from_checkpoint(folder, mirror, away)
        return
    models = {
        node: [name for name, is_new in names.items() if is_new and name.startswith(f"{protocol.MODEL}/")]
        for node, names in away.items()
    }
    mirror.claim(models)


def _from_checkpoint(folder: Path, mirror: Mirror, away: Written) -> None:
    """Take the model from verl's last checkpoint, which has a shard per rank and perhaps a whole copy."""
    here = {f"{protocol.CHECKPOINTS}/{name}" for name in file_io.tree(folder / protocol.CHECKPOINTS)}
    saved = {
        name for names in (here, *away.values()) for name in names if name.startswith(protocol.CHECKPOINTS)
    }
    steps = [int(found[1]) for name in saved if (found := re.search(r"/global_step_(\d+)/", name))]
    actor = f"{protocol.CHECKPOINTS}/global_step_{max(steps, default=0)}/actor"
    whole = f"{actor}/huggingface"
    if f"{whole}/config.json" not in saved:  # a run that was resumed after its last step has moved it already
        mirror.claim({})
        if not file_io.tree(folder / protocol.MODEL):
            warn("verl saved no checkpoint, so there is no model; see trainer.save_freq in [extra]")
        return
    has_weights = any(name.startswith(f"{whole}/") and name.endswith(".safetensors") for name in saved)
    ready = has_weights and f"{actor}/{LORA}" not in saved
    below = f"{whole}/" if ready else f"{actor}/"
    parts = {name for name in saved if name.startswith(below) and "/optim_" not in name}
    mirror.claim(_newest(parts, here, away))
    with tempfile.TemporaryDirectory(dir=folder, prefix=".merging-") as scratch:
        model = folder / whole if ready else _merged(folder / actor, Path(scratch))
        if (model / protocol.ADAPTER).exists():  # it lies beside the model, as the built-in trainer's does
            file_io.delete(folder / protocol.ADAPTER)
            (model / protocol.ADAPTER).rename(folder / protocol.ADAPTER)
        file_io.delete(folder / protocol.MODEL)
        model.rename(folder / protocol.MODEL)


def _newest(parts: set[str], here: set[str], away: Written) -> dict[str, list[str]]:
    """Returns the parts to take from each node. An earlier try's file is taken only if there is no other."""
    found: dict[str, list[str]] = {}
    for name in sorted(parts):
        writers = [node for node, names in away.items() if names.get(name)]
        keepers = [node for node, names in away.items() if name in names and name not in here]
        holders = writers or keepers
        if holders:
            found.setdefault(holders[0], []).append(name)
    return found


def _merged(checkpoint: Path, scratch: Path) -> Path:
    """Join the shards with verl's merger, which with LoRA leaves the base model and its adapter."""
    base = scratch / "base"
    merged = scratch / "merged"
    merger = ["-m", "verl.model_merger", "merge", "--backend", "fsdp", "--local_dir", str(checkpoint)]
    if subprocess.run([sys.executable, *merger, "--target_dir", base], timeout=MERGE_SECONDS).returncode:
        raise BadInput(
            f"the training is done, but verl.model_merger could not join the shards in {checkpoint}; "
            "the log has its error. Mend that, and `submit --resume` the run"
        )
    if not (base / "lora_adapter").exists():
        return base
    merge_adapter(base, base / "lora_adapter", merged)
    return merged


def merge_adapter(base: Path, adapter: Path, merged: Path) -> None:
    """Writes the merge in fp32, since bf16 would round a small change away, with the adapter in it."""

    shutil.copytree(base, merged, ignore=shutil.ignore_patterns("model*.safetensors*", adapter.name))
    shutil.copytree(adapter, merged / protocol.ADAPTER)
    [architecture] = transformers.AutoConfig.from_pretrained(base).architectures
    model = getattr(transformers, architecture).from_pretrained(base, dtype=torch.float32)
    peft = offline_imports.peft()
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
