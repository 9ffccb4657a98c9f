"""Compares a fast kernel or device path with the plain path, before a run relies on it.

The result is a line in the log, which `make gpu-check` reads too.
"""

import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from clusterctl.common.runfolder.records import note, warn

Results = Callable[[], Sequence[Tensor]]  # outputs and gradients, of inputs that are the same for both paths
Function = Callable[..., Sequence[Tensor]]

EXACT = 0.0
ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # relative errors that rounding stays below


def verify(name: str, fast: Results, plain: Results, tolerance: float) -> bool:
    """Returns whether `fast` runs and gives what `plain` does. If not, the caller must take the plain path.

    `tolerance` bounds each tensor's error relative to its norm. The run's random numbers are not disturbed.
    """
    with torch.random.fork_rng(devices=[]):
        expected = plain()
        try:
            error = largest_error(fast(), expected)
        except Exception as failure:  # a kernel may fail to import, to compile or to launch
            first_line = str(failure).strip().partition("\n")[0]
            return turn_off(name, f"it fails with {type(failure).__name__}: {first_line}")

    if not error <= tolerance:  # also for NaN
        return turn_off(name, f"it differs from the plain path by {error:.2g}, above {tolerance:g}")
    if os.environ.get("RANK", "0") == "0":
        note(f"fast path on: {name}, within {error:.2g} of the plain path")
    return True


def verify_with_gradients(name: str, fast: Function, plain: Function, inputs: list[Tensor]) -> bool:
    """Like `verify`, for the outputs and gradients of two functions. The plain one computes in fp32."""
    exact = [tensor.float() for tensor in inputs]
    tolerance = ROUNDING[inputs[0].dtype]
    return verify(name, lambda: _and_gradients(fast, inputs), lambda: _and_gradients(plain, exact), tolerance)


@torch.enable_grad()
def _and_gradients(function: Function, inputs: list[Tensor]) -> list[Tensor]:
    """Returns the function's outputs, and then the gradients of a randomly weighted sum of them."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    results = [output.detach().clone() for output in outputs]
    weights = noise([output.shape for output in outputs], torch.bfloat16, leaves[0].device, seed=1)
    total = sum((output.float() * weight).sum() for output, weight in zip(outputs, weights, strict=True))
    return [*results, *torch.autograd.grad(total, leaves)]


def noise(
    shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device, seed: int = 0
) -> list[Tensor]:
    """Returns a normally distributed tensor of each shape, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(tuple(shape), generator=generator).to(device, dtype) for shape in shapes]


def on_all_ranks(verdict: bool) -> bool:
    """True if `verdict` is true on every learner. Among learners this is a collective."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return verdict
    verdicts: list[bool | None] = [None] * dist.get_world_size()
    dist.all_gather_object(verdicts, verdict)
    return all(verdicts)


def turn_off(name: str, reason: str) -> bool:
    """Logs why the plain path is taken. Returns False."""
    warn(f"fast path off: {name}, since {reason}; the run takes the plain path")
    return False


def largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest error of a tensor relative to its norm, or NaN if any is not a number."""
    errors = []
    for result, reference in zip(found, expected, strict=True):
        if result.shape != reference.shape:
            raise ValueError(
                f"its result has the shape {list(result.shape)}, and not {list(reference.shape)}"
            )
        result = result.detach().cpu().double()
        reference = reference.detach().cpu().double()
        norm = reference.norm().clamp(min=torch.finfo(torch.float32).tiny)
        errors.append((result - reference).norm() / norm)
    return torch.stack(errors).max().item()
