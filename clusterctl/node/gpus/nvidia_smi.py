"""Runs nvidia-smi with a time limit, parses its output, and classifies the failures of the NVIDIA driver."""

from __future__ import annotations

import contextlib
import re
import subprocess

from .. import Refusal

# The kinds of driver failure. Each kind has its own repair.
VERSION_MISMATCH = "version_mismatch"  # the kernel module and the libraries have different versions
UNRESPONSIVE = "unresponsive"  # the driver hangs, or has lost a GPU
BROKEN = "broken"  # any other failure

_hung: list[subprocess.Popen[str]] = []  # the nvidia-smi processes that timed out and may still be alive


class DriverFailure(Refusal):
    """Raised when nvidia-smi fails or hangs. `kind` is VERSION_MISMATCH, UNRESPONSIVE or BROKEN."""

    def __init__(self, message: str, kind: str = BROKEN) -> None:
        super().__init__(message)
        self.kind = kind


def run(kind: str, fields: list[str], options: list[str], seconds: float) -> str:
    """Runs `nvidia-smi --query-KIND=FIELDS` and returns its output.

    The exit status is mostly ignored, since it may be 0 even when a GPU is lost. With a hung driver,
    nvidia-smi survives SIGKILL. So this function does not wait for a process that timed out, and starts no
    new nvidia-smi while that process lives.
    """
    timed_out = f"nvidia-smi did not answer in {seconds:g} s"
    _hung[:] = [child for child in _hung if child.poll() is None]
    if _hung:
        raise DriverFailure(timed_out, UNRESPONSIVE)

    command = ["nvidia-smi", f"--query-{kind}={','.join(fields)}", "--format=csv,noheader,nounits", *options]
    try:
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        output = child.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.5)
        _hung.append(child)
        raise DriverFailure(timed_out, UNRESPONSIVE) from None
    except OSError as error:
        raise DriverFailure(f"nvidia-smi cannot be run: {error.strerror}") from None

    if child.returncode and not output.strip():
        raise DriverFailure(f"nvidia-smi ended with {child.returncode}")
    return output


def failure(output: str) -> DriverFailure:
    """Returns the exception for the driver failure that nvidia-smi's output describes."""
    sentences = [line.strip(". ") for line in output.splitlines() if line.strip()]
    summary = ". ".join(sentences)[:300]
    if not summary:
        return DriverFailure("nvidia-smi lists no GPU")

    if "version mismatch" in summary:
        kind = VERSION_MISMATCH
    elif "device handle" in summary or "off the bus" in summary:
        kind = UNRESPONSIVE
    else:
        kind = BROKEN
    return DriverFailure(f'nvidia-smi says "{summary}"', kind)


def parse_rows(output: str, fields: list[str]) -> list[dict[str, str]]:
    """Parses the output of `--query-gpu` into one dictionary for each GPU, keyed by the queried fields."""
    rows = [line.strip().split(", ") for line in output.splitlines() if re.match(r"\d+, ", line)]
    if any(len(row) != len(fields) for row in rows):
        raise failure(output)
    return [dict(zip(fields, row)) for row in rows]
