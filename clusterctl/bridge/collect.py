"""Brings the trained model to the run folder's model/, from whichever nodes hold it."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from clusterctl.errors import BadInput
from clusterctl.runfolder import protocol
from clusterctl.runfolder.records import warn
from clusterctl.runner import mirror

LORA = "lora_train_meta.json"  # in a checkpoint of verl's
MERGE_SECONDS = 4 * 3600


def collect(engine: str, folder: Path, away: list[mirror.RemoteFolder]) -> None:
    local = mirror.LocalFolder(str(folder))
    if engine == "verl":
        _from_checkpoint(local, away)
    for remote in away:
        mirror.copy(remote, local, only=(protocol.MODEL,))
        remote.delete(protocol.MODEL)
        remote.delete(protocol.CONVERTED)


def _from_checkpoint(local: mirror.LocalFolder, remotes: list[mirror.RemoteFolder]) -> None:
    """Take the model from verl's last checkpoint, which has a shard per rank and perhaps a whole copy."""
    folders: list[mirror.LocalFolder | mirror.RemoteFolder] = [local, *remotes]
    saved = {name for folder in folders for name in folder.tree(protocol.CHECKPOINTS)}
    steps = [int(found[1]) for name in saved if (found := re.search(r"/global_step_(\d+)/", name))]
    actor = f"{protocol.CHECKPOINTS}/global_step_{max(steps, default=0)}/actor"
    whole = f"{actor}/huggingface"
    if f"{whole}/config.json" not in saved:  # a run that was resumed after its last step has moved it already
        if not local.tree(protocol.MODEL):
            warn("verl saved no checkpoint, so there is no model; see trainer.save_freq in [extra]")
        return
    has_weights = any(name.startswith(f"{whole}/") and name.endswith(".safetensors") for name in saved)
    ready = has_weights and f"{actor}/{LORA}" not in saved
    parts = [name for name in saved if name.startswith(f"{actor}/") and "/optim_" not in name]
    for remote in remotes:
        mirror.copy(remote, local, only=(whole,) if ready else tuple(parts))
    with tempfile.TemporaryDirectory(dir=local.root, prefix=".merging-") as scratch:
        model = Path(local.root, whole) if ready else _merged(Path(local.root, actor), Path(scratch))
        local.delete(protocol.MODEL)
        if (model / protocol.ADAPTER).exists():  # it lies beside the model, as the built-in trainer's does
            local.delete(protocol.ADAPTER)
            (model / protocol.ADAPTER).rename(Path(local.root, protocol.ADAPTER))
        model.rename(Path(local.root, protocol.MODEL))


def _merged(checkpoint: Path, scratch: Path) -> Path:
    """Join the shards with verl's merger, which with LoRA leaves the base model and its adapter."""
    base, merged = scratch / "base", scratch / "merged"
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
    import peft

    shutil.copytree(base, merged, ignore=shutil.ignore_patterns("model*.safetensors*", adapter.name))
    shutil.copytree(adapter, merged / protocol.ADAPTER)
    [architecture] = transformers.AutoConfig.from_pretrained(base).architectures
    model = getattr(transformers, architecture).from_pretrained(base, dtype=torch.float32)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
