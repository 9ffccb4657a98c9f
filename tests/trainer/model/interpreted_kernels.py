"""Runs the real GPU kernels in Triton's interpreter, which needs TRITON_INTERPRET=1.

Given a folder and families, it runs those models on Liger's. Given nothing, it checks the delta rules.
"""

import importlib
import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import triton.language as tl
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.qwen3_5 import modeling_qwen3_5
from triton.language.extra import libdevice
from triton.runtime import autotuner, interpreter

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model.kernels import functions, liger, linear_attention
from clusterctl.trainer.model.packing import Pack
from tests.trainer import families
from tests.trainer.model.test_shared_prompts import CPU, groups, network, results

calls = Counter()


def complete_the_interpreter():
    """It lacks CUDA's rsqrt, cannot time a kernel, and leaves floats and a loop's counter as Python's."""
    autotuner.Autotuner._bench = lambda *_, **__: [1.0] * 3
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    convert = interpreter._implicit_cvt

    def with_floats(argument):
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = with_floats
    importlib.import_module("fla.ops.common.chunk_delta_h").range = lambda *ends: map(convert, range(*ends))


def counted(name):
    kernel = getattr(liger, name)
    setattr(liger, name, lambda *args: calls.update([name]) or kernel(*args))


def compare(folder, family, **train):
    """The largest error of a pass's outputs and gradients, and the kernels that the pass called."""
    module = network(families.save(folder / family, family), **train)
    pack = (
        Pack.from_sequences(*groups(0))
        if module.forward_pass.packed
        else Pack.from_sequences(groups(0)[0][:3])
    )
    output, gradients = results(module, pack)
    liger.install(module.model, torch.float32, CPU)
    calls.clear()
    fused_output, fused_gradients = results(module, pack)
    whole = [torch.cat([part.flatten() for part in parts]) for parts in (fused_gradients, gradients)]
    return fast_paths.largest_error([fused_output, whole[0]], [output, whole[1]]), sorted(calls)


def delta_rule_agrees(rule):
    """transformers gives the kernels no tensors of a CPU, so this calls them in its place."""
    module, _, name = rule.kernel.rpartition(".")
    kernel = getattr(importlib.import_module(f"fla.ops.{module}"), name)
    code = modeling_kimi_linear if rule.decays_by_channel else modeling_qwen3_5

    def dispatch(*args, **options):
        return kernel(*args, **options)

    dispatch.__wrapped__ = functions.unwrapped(getattr(code, rule.function))
    setattr(code, rule.function, dispatch)
    linear_attention._check(code, rule, (1, 32, 32), torch.float32, CPU)
    return getattr(code, rule.function) is dispatch


def compare_all(folder, names):
    for name in ("_rms_norm", "_swiglu", "_rope"):
        counted(name)
    found = {family: compare(folder, family) for family in names}
    return found | {"lora": compare(folder, "mistral", lora_rank=2, gradient_checkpointing=True)}


if __name__ == "__main__":
    complete_the_interpreter()
    if sys.argv[1:]:
        print(json.dumps(compare_all(Path(sys.argv[1]), sys.argv[2:])))
    else:
        print(json.dumps([delta_rule_agrees(rule) for rule in linear_attention.RULES]))
