"""What the tests of NF4 share. Their measure is bitsandbytes as transformers uses it."""

import safetensors.torch
import torch
import transformers

from clusterctl.common.config.training import Train
from clusterctl.common.data import offline_imports
from clusterctl.node.runs import run_models
from clusterctl.trainer.model import lora, networks
from clusterctl.trainer.model.weights import Nf4Weights
from tests.trainer import lora_runs
from tests.trainer.inprocess import resolve

CPU = torch.device("cpu")
WIDE = {"hidden_size": 128, "intermediate_size": 256}  # whole blocks in a row, also when it is split in two


def theirs(folder, dtype=torch.float32):
    offline_imports.bitsandbytes()
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=config, device_map="cpu"
    )


def dequantized(folder, dtype=torch.float32):
    """A plain model that holds their rounded weights."""
    return theirs(folder, dtype).dequantize().eval()


def unrounded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def export(policy, base, run):
    """Writes model/ and adapter/ as the trainer does."""
    model = lora_runs.export(policy, base, run)
    (model / run_models.NF4_BASE).parent.mkdir()
    safetensors.torch.save_file(dict(Nf4Weights(policy)), model / run_models.NF4_BASE)
    (model / run_models.NF4_BASE).chmod(0o644)
    return model


def ours(folder, dtype=torch.float32, **keys):
    model = networks.load(f"node:{folder}", dtype, CPU, quantized=True)
    return networks.make_trainable(model, Train(**{"lora_rank": 4} | keys))


def move_adapter(model, std=0.05):
    generator = torch.Generator().manual_seed(1)
    for layer in lora.layers(model).values():
        layer.lora_B[lora.ADAPTER].weight.data.normal_(std=std, generator=generator)
    return model


def job(settings, **changes):
    """GRPO in NF4 on the tiny task."""
    tables = {"model": {"quantization": "nf4"}, "algorithm": {"advantage": "grpo"}, "train": {"lora_rank": 4}}
    for name, keys in changes.items():
        tables[name] = tables.get(name, {}) | keys
    return resolve(settings, **tables)
