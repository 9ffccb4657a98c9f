"""Tests the network with a real torch all-reduce, by running this node's ranks in the runtime's Python."""

from __future__ import annotations

import subprocess
import tempfile
import time
from pathlib import Path

from .. import Refusal
from ..files import file_io
from ..host.runtime import resolve
from ..records import RuntimeSpec

_RANK = """
import os, sys, time, torch, torch.distributed as dist
backend, size, rounds = sys.argv[1], int(sys.argv[2]), 5
if backend == "nccl":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(backend)
data = torch.ones(size // 4, device="cuda" if backend == "nccl" else "cpu")
dist.all_reduce(data)
assert data.min().item() == data.max().item() == dist.get_world_size(), "the sum is wrong"
began = time.perf_counter()
for _ in range(rounds):
    dist.all_reduce(data)
data[0].item()
print("\\nseconds", (time.perf_counter() - began) / rounds, flush=True)
dist.destroy_process_group()
"""


def all_reduce(runtime: RuntimeSpec, ranks: list[int], backend: str, size: int, seconds: float) -> float:
    """Runs this node's `ranks` of a test all-reduce of `size` bytes, and returns the seconds per round.

    Raises Refusal if a rank fails or has not finished within `seconds`.
    """
    python, env = resolve(**runtime)
    command = [python, "-c", _RANK, backend, str(size)]
    deadline = time.monotonic() + seconds

    with tempfile.NamedTemporaryFile("ab") as log:
        children = []
        for local, rank in enumerate(ranks):
            variables = {**env, "RANK": str(rank), "LOCAL_RANK": str(local)}
            children.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))

        codes: list[int | None] = [None]
        while None in codes and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
            codes = [child.poll() for child in children]
        for child in children:
            child.kill()

        if set(codes) != {0}:
            cause = "failed" if any(codes) else f"did not end in {seconds:g} s"
            output = file_io.tail(Path(log.name), 3) or "it printed nothing"
            raise Refusal(f"the all-reduce {cause}: {output}")
        lines = Path(log.name).read_text(errors="replace").splitlines()
    # Each rank's script prints "seconds N". That word is protocol.
    return max(float(line.split()[1]) for line in lines if line.startswith("seconds "))
