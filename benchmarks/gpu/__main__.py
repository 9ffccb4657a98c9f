"""The built-in trainer and verl, from one job file, one after the other on this machine's GPUs.

With no GPU, both train a tiny model on the CPU. That tries out the benchmark, and is no figure for a GPU.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu import results, work
from benchmarks.gpu.machine import find_gpus
from benchmarks.gpu.results import OURS, TRAINERS, VERL, Run
from benchmarks.gpu.runs import Bench, Limits
from benchmarks.gpu.work import CASES, Work
from clusterctl.common.data.hub import model_folder
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.errors import BadInput, Error
from tests.gpu_check.gpu_rows import Failed
from tests.lab import REPO

FAILURES = (Failed, subprocess.TimeoutExpired)
MINUTES = 14.5
CPU_MINUTES = 45
NO_GPU = "There is no GPU: this is a tiny model on the CPU, and says nothing of speed on a GPU."


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=CASES, help="the cases; default: both")
    add("--lags", nargs="+", type=int, default=[0, 1], metavar="N", help="default: 0 1")
    add("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS, help="one alone gives no speed-up")
    for case in CASES:
        add(f"--{case}-model", type=Path, metavar="DIR", help=f"in place of the hub's model in {case}.toml")
    add("--gpus", nargs="+", type=int, metavar="INDEX", help="default: the largest kind of GPU")
    add("--steps", type=int, default=4, help="to measure in each run, as time allows (%(default)s)")
    add("--minutes", type=float, help=f"for all runs ({MINUTES}; on the CPU {CPU_MINUTES})")
    for name, whom in (("set", "both trainers"), ("set-ours", "the built-in trainer"), ("set-verl", "verl")):
        add(f"--{name}", action="append", default=[], metavar="KEY=VALUE", help=f"a setting for {whom}")
    add("--verl-env", type=Path, metavar="DIR", help="an environment with verl; default: `up` builds one")
    add("--folder", type=Path, default=REPO / ".build/bench-gpu", help="for the runs (.build/bench-gpu)")
    options = parser.parse_args()
    for name, value, least in (("steps", options.steps, 1), ("lags", min(options.lags), 0)):
        if value < least:
            parser.error(f"--{name} has {value}, but takes {least} or more")
    if options.minutes is not None and not 0 < options.minutes <= 1440:
        parser.error(f"--minutes is {options.minutes:g}, but must be above 0, and at most 1440")
    if options.verl_env and not (options.verl_env / "bin/python").exists():
        parser.error(f"{options.verl_env} has no bin/python; name an environment with verl 0.9.1 as VERL_ENV")
    return options


def find_model(case: str, given: Path | None, bench: Bench) -> Path:
    if given:
        return model_folder(f"node:{given.expanduser().absolute()}")
    if bench.gpus:
        return model_folder(work.job_of(case, []).model.path)
    from tests.trainer import tiny  # takes seconds

    tiny.transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 128, "max_position_embeddings": 512}  # vLLM's smallest heads
    return tiny.save_model(bench.folder / "tiny", attention_dropout=0.0, **sizes)


def work_of(case: str, options: argparse.Namespace, bench: Bench) -> Work:
    """The job goes on beyond the measured steps, so that none of them is spared the sampling for the next."""
    model = find_model(case, getattr(options, f"{case}_model"), bench)
    try:
        shape = Shape.of(json.loads((model / "config.json").read_text()))
    except ValueError as error:
        raise BadInput(f"{model}/config.json is not a decoder's: {error}; name another model") from None
    lag = max(options.lags)
    data = bench.folder / f"{case}.jsonl"
    steps = options.steps + 3 * results.cycle(lag)
    settings = [f"model.path=node:{model}", f"data.train=node:{data}", f"train.steps={steps}"]
    found = Work(case, shape, [*settings, *work.suited(case, shape, bench.gpus), *options.set])
    data.write_text(work.prompts(found.job.rollout.prompts * (steps + lag)))
    return found


def main() -> int:
    options = parse()
    own = {OURS: options.set_ours, VERL: options.set_verl}
    verl_env = options.verl_env
    bench = Bench(options.folder.absolute(), find_gpus(options.gpus), verl_env and verl_env.absolute(), own)
    if not bench.gpus and not verl_env:
        raise BadInput("with no GPU, verl needs its CPU build; run `make bench-gpu`, or give --verl-env")
    bench.folder.mkdir(parents=True, exist_ok=True)
    works = {case: work_of(case, options, bench) for case in options.only}
    trainers = [trainer for trainer in TRAINERS if trainer in options.trainers]
    runs = [Run(case, lag, name) for case in works for lag in sorted({*options.lags}) for name in trainers]
    runs.sort(key=lambda run: run.trainer == VERL and run.lag > 0)  # if time runs out, these are missed least
    if VERL in trainers:
        bench.prepare()
    print(bench.gpus or NO_GPU, *works.values(), f"The runs are in {bench.folder}/runs", sep="\n")
    print("Times are in seconds; `first` is from submit to the end of step 1.", results.HEADING, sep="\n")

    began = time.monotonic()
    speeds = {}
    deadline = began + 60 * (options.minutes or (MINUTES if bench.gpus else CPU_MINUTES))
    for done, run in enumerate(runs):
        share = time.monotonic() + (deadline - time.monotonic()) / (len(runs) - done)
        print(run, end="", flush=True)
        try:
            result = bench.measure(run, works[run.case], Limits(options.steps, share, deadline))
        except FAILURES as failure:
            print("FAILED:", *str(failure).split())
        else:
            print(result)
            speeds[run] = result.speed
    print(f"{len(speeds)} of {len(runs)} runs, in {(time.monotonic() - began) / 60:.1f} minutes")
    for line in ([] if bench.gpus else [NO_GPU]) + results.speed_ups(speeds):
        print(line)
    return int(len(speeds) < len(runs))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no cluster behind
    try:
        sys.exit(main())
    except (Error, OSError, *FAILURES) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
