"""The peak use of this machine's GPUs during a job, against the estimate of `plan`."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.gpu_check.gpu_rows import Failed

TOLERANCE = 0.15
GIB = 1 << 30


def used():
    """Bytes in use on each GPU, by all processes: torch's own count leaves out vLLM and the CUDA contexts."""
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failed(f"nvidia-smi does not run: {error}") from None
    lines = done.stdout.split()
    if done.returncode or not lines or not all(map(str.isdigit, lines)):
        raise Failed(f"nvidia-smi gives no use of memory: {(done.stdout + done.stderr).strip()}")
    return [int(line) << 20 for line in lines]


@contextmanager
def watching(readings):
    """Adds a reading about ten times a second. torch keeps what it frees, so its peaks outlast that."""
    stop = threading.Event()

    def watch():
        readings.append(used())
        while not stop.wait(0.1):
            readings.append(used())

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            stop.set()
    watcher.result()


def peak(readings):
    """The largest rise on any GPU. What others hold, or the last job has yet to free, does not count."""
    rise = 0
    for amounts in zip(*readings, strict=True):
        least = amounts[0]
        for amount in amounts:
            least = min(least, amount)
            rise = max(rise, amount - least)
    return rise


def compare(plan, measured):
    """What was seen, or `Failed`. `plan` is what `plan --json` prints."""
    phases = [
        item for group in plan["groups"] if group["memory"] for item in group["memory"]["phases"].items()
    ]
    if not phases:
        raise Failed(f"the plan has no estimate: {'; '.join(plan['warnings'])}")
    if not measured:
        raise Failed("nvidia-smi saw no memory being taken")
    phase, estimate = max(phases, key=lambda item: item[1])
    error = estimate / measured - 1
    seen = f"estimate {estimate / GIB:.1f} GiB (to {phase}), peak {measured / GIB:.1f} GiB, {error:+.0%}"
    if abs(error) > TOLERANCE:
        raise Failed(f"{seen}, which is not within {TOLERANCE:.0%}")
    return seen
