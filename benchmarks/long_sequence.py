"""The peak resident memory of one training pass over a long sequence, with each saving, beside the estimate.

The model has Qwen3-8B's proportions at a sixteenth of its width, random weights, and LoRA.
"""

import argparse
import ctypes
import re
import tempfile
import time
from pathlib import Path

import torch
import transformers

from clusterctl.common.config.memory_choices import Savings
from clusterctl.common.config.training import Train
from clusterctl.control.engines.memory import models
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import Workload
from clusterctl.trainer.model import activations, networks
from clusterctl.trainer.model.packing import Pack
from tests.trainer import tiny

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "vocab_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
WAYS = {"none": Savings(), "checkpointing": Savings(True), "and tiles": Savings(True, tile_mlp=True)}
M_MMAP_THRESHOLD = -3  # of glibc's malloc.h
MIB = 1 << 20


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def gradient(policy: networks.Policy, tokens: int) -> torch.Tensor:
    pack = Pack.of([([0], [place % 251 for place in range(tokens)])])
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(policy(pack, 1.0).mean(), trained)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    tokens = parser.parse_args().tokens
    train = Train(lora_rank=4)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # a freed tensor leaves the resident set at once
    config = transformers.AutoConfig.for_model("qwen3", **SIZES)
    work = Workload("", {}, 0, tokens, tokens, lora=True, weight_bytes=4)
    estimate = models.pass_memory(Shape.of(config.to_dict()), work, 0)
    first = None
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tiny.save_tokenizer(folder)
        model = networks.load(f"node:{folder}", torch.float32, torch.device("cpu"))
        policy = networks.Policy(networks.make_trainable(model, train))
        for name, savings in WAYS.items():
            activations.apply(policy, savings)
            gradient(policy, 16)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = resident("VmRSS")
            start = time.process_time()
            found = gradient(policy, tokens)
            first = found if first is None else first
            print(
                f"{name}: {(resident('VmHWM') - before) / MIB:.0f} MiB, estimated "
                f"{estimate.peak(tokens, savings) / MIB:.0f}; {time.process_time() - start:.1f} s of CPU; "
                f"the gradient differs by {(found - first).norm() / first.norm():.1g}",
                flush=True,
            )


if __name__ == "__main__":
    main()
