"""`python -m ... FOLDER FAMILY...` runs models on Liger's own kernels. It needs TRITON_INTERPRET=1."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model.kernels import liger
from clusterctl.trainer.model.packing import Pack
from tests.trainer import families
from tests.trainer.model.test_shared_prompts import CPU, groups, network, results

calls = Counter()


def complete_the_interpreter():
    """It lacks CUDA's rsqrt, and leaves a float argument as Python's."""
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    convert = interpreter._implicit_cvt

    def with_floats(argument):
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = with_floats


def counted(name):
    kernel = getattr(liger, name)
    setattr(liger, name, lambda *args: calls.update([name]) or kernel(*args))


def compare(folder, family, **train):
    """The largest error of a pass's outputs and gradients, and the kernels that the pass called."""
    module = network(families.save(folder / family, family), **train)
    pack = Pack.at(*groups(0)) if module.way.packed else Pack.at(groups(0)[0][:3])
    output, gradients = results(module, pack)
    liger.install(module.model, torch.float32, CPU)
    calls.clear()
    fused_output, fused_gradients = results(module, pack)
    whole = [torch.cat([part.flatten() for part in parts]) for parts in (fused_gradients, gradients)]
    return fast_paths.largest_error([fused_output, whole[0]], [output, whole[1]]), sorted(calls)


if __name__ == "__main__":
    complete_the_interpreter()
    for name in ("_rms_norm", "_swiglu", "_rope"):
        counted(name)
    folder = Path(sys.argv[1])
    found = {family: compare(folder, family) for family in sys.argv[2:]}
    found["lora"] = compare(folder, "mistral", lora_rank=2, gradient_checkpointing=True)
    print(json.dumps(found))
