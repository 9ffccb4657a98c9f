"""Brings the trained model to the run folder's model/, from whichever nodes hold it."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

from clusterctl.errors import BadInput
from clusterctl.runner import mirror, protocol
from clusterctl.trainer.records import warn

LORA = "lora_train_meta.json"  # in a checkpoint of verl's
MERGE_SECONDS = 4 * 3600


def collect(engine: str, folder: Path, away: list[mirror.Remote]) -> None:
    here = mirror.Folder(str(folder))
    if engine == "verl":
        _from_checkpoint(here, away)
    for there in away:
        mirror.copy(there, here, only=(protocol.MODEL,))
        there.delete(protocol.MODEL)
        there.delete(protocol.CONVERTED)


def _from_checkpoint(here: mirror.Folder, away: list[mirror.Remote]) -> None:
    """verl leaves the model in its last checkpoint: in a shard for each rank, and whole if asked to."""
    saved = set(here.tree(protocol.CHECKPOINTS)).union(*(there.tree(protocol.CHECKPOINTS) for there in away))
    steps = [int(found[1]) for name in saved if (found := re.search(r"/global_step_(\d+)/", name))]
    actor = f"{protocol.CHECKPOINTS}/global_step_{max(steps, default=0)}/actor"
    whole = f"{actor}/huggingface"
    if f"{whole}/config.json" not in saved:  # a run that was resumed after its last step has moved it already
        if not here.tree(protocol.MODEL):
            warn("verl saved no checkpoint, so there is no model; see trainer.save_freq in [extra]")
        return
    ready = f"{actor}/{LORA}" not in saved and any(
        re.match(rf"{whole}/.*\.safetensors$", name) for name in saved
    )
    parts = [name for name in saved if name.startswith(f"{actor}/") and "/optim_" not in name]
    for there in away:
        mirror.copy(there, here, only=(whole,) if ready else tuple(parts))
    with tempfile.TemporaryDirectory(dir=here.root, prefix=".merging-") as scratch:
        model = Path(here.root, whole) if ready else _merged(Path(here.root, actor), Path(scratch))
        here.delete(protocol.MODEL)
        model.rename(Path(here.root, protocol.MODEL))


def _merged(checkpoint: Path, scratch: Path) -> Path:
    """verl's merger joins the shards. With LoRA that gives a base model and an adapter, which peft joins."""
    import peft

    base, merged = scratch / "base", scratch / "merged"
    merger = ["-m", "verl.model_merger", "merge", "--backend", "fsdp", "--local_dir", str(checkpoint)]
    if subprocess.run([sys.executable, *merger, "--target_dir", base], timeout=MERGE_SECONDS).returncode:
        raise BadInput(
            f"the training is done, but verl.model_merger could not join the shards in {checkpoint}; "
            "the log has its error. Mend that, and `submit --resume` the run"
        )
    if not (base / "lora_adapter").exists():
        return base
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    peft.PeftModel.from_pretrained(model, base / "lora_adapter").merge_and_unload().save_pretrained(merged)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(merged)
    return merged
