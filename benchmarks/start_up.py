"""The time from `clusterctl submit` to the end of a tiny model's first step, beside importing its libraries.

Both run on one lab host, in turn, after an import that warms the disk cache. The last submit's timeline
shows when each process began, with the CPU seconds that it had used by the end, and when each note came.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.cluster import timed
from tests.lab import Lab, why_not
from tests.lab.lab import merged
from tests.trainer import tiny

IMPORTS = "import torch, ray, deepspeed; from transformers import LlamaForCausalLM"
PATIENCE = 300  # seconds
SETTLE = 5  # seconds, in which the processes of the last run end
LEAST_CPU = 0.1  # seconds; processes that used less are not shown
Event = tuple[float, str]  # seconds since `submit`, and what happened


def now() -> float:
    """By the clock of the processes' start times in /proc."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def whole_lines(folder: Path, name: str) -> list[str]:
    return (folder / name).read_text(errors="replace").split("\n")[:-1] if (folder / name).exists() else []


def first_step(lab: Lab) -> tuple[float, list[Event]]:
    """Submits as a user does, with the live view on. The run is stopped after its first step."""
    runs = lab.run_dir("")
    earlier = set(runs.glob("*"))
    began, submit = now(), lab.start("submit", "job.toml")

    def pause() -> None:
        if submit.poll() is not None or now() > began + PATIENCE:
            sys.exit(f"error: the run failed, or took no step in {PATIENCE} s:\n{lab.interrupt(submit)}")
        time.sleep(0.02)

    while not (folder := next((run for run in runs.glob("[!.]*") if run not in earlier), None)):
        pause()
    events = [(now() - began, "the run has a folder")]
    seen = 0
    while not whole_lines(folder, "metrics.jsonl"):
        lines = whole_lines(folder, "log.txt")
        events += [(now() - began, line) for line in lines[seen:] if line.startswith("note: ")]
        seen = len(lines)
        pause()
    seconds = now() - began
    events += [event for event in processes(lab, began) if 0 <= event[0] <= seconds]
    lab.run("stop", folder.name, "--timeout=0")
    submit.communicate(timeout=PATIENCE)
    return seconds, [*sorted(events), (seconds, "step 1 is in metrics.jsonl")]


def processes(lab: Lab, began: float) -> list[Event]:
    ticks = os.sysconf("SC_CLK_TCK")
    events = []
    for process in Path(f"/proc/{lab['n1'].pid}/root/proc").glob("[0-9]*"):
        try:
            stat = (process / "stat").read_text().rpartition(") ")[2].split()
            program, *words = (process / "cmdline").read_text(errors="replace").split("\0")
        except OSError:  # it has ended
            continue
        cpu = (int(stat[11]) + int(stat[12])) / ticks
        if cpu >= LEAST_CPU:
            command = " ".join(" ".join([Path(program).name, *words]).split())[:60]
            events.append((int(stat[19]) / ticks - began, f"starts {command} ({cpu:.1f} s of CPU)"))
    return events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each; the medians count (%(default)s)")
    runs = parser.parse_args().runs
    if runs < 1:
        parser.error(f"--runs is {runs}, but must be 1 or more")
    reason = why_not()
    if reason:
        sys.exit(reason)
    with Lab(1) as lab:

        def imports() -> None:
            lab["n1"].sh(f"{lab.runtime}/bin/python -c '{IMPORTS}'", env={"OMP_NUM_THREADS": "1"})

        endless = {"data": {"eval": None}, "train": {"steps": 10**6}, "checkpoint": {"every": 0}}
        lab.write("job.toml", merged(tiny.save_task(lab.shared, "/mnt/shared"), endless))
        lab.run("up")
        imports()
        rounds = []
        for _ in range(runs):
            time.sleep(SETTLE)
            rounds.append((timed(imports), *first_step(lab)))
    bare, ours, timelines = zip(*rounds, strict=True)
    for when, what in timelines[-1]:
        print(f"{when:6.2f} s  {what}")
    for name, times in (("importing the libraries", bare), ("submit to the first step", ours)):
        print(f"{name:<26}{statistics.median(times):6.2f} s  of", *(f"{one:.2f}" for one in times))
    print(f"ratio {statistics.median(ours) / statistics.median(bare):.2f}")


if __name__ == "__main__":
    main()
