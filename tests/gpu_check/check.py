"""Run each CUDA path of the trainer as a short job through the installed command, and print a table."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

from clusterctl.common.data.hub import model_folder
from clusterctl.errors import Error
from tests.gpu_check import gpu_clusters, gpu_memory, gpu_rows
from tests.gpu_check.gpu_clusters import Unavailable
from tests.gpu_check.gpu_rows import CHECKS, GROUPS, STEPS, Failed, settings_of
from tests.gpu_check.gpu_verdict import judge

OK, FAILED, NOT_RUN = RESULTS = "ok", "FAILED", "not run"
FAILURES = (Failed, subprocess.TimeoutExpired)


class Table:
    """Prints each row as it comes, so that a check that is cut off has said what it found."""

    def __init__(self):
        self.results = []
        self.start = self.last = time.monotonic()
        print(f"{'check':25}{'GPUs':>4}  {'result':8}{'time':>6}  detail", flush=True)

    def add(self, name, gpus, result, detail):
        now = time.monotonic()
        detail = " ".join(str(detail).split())
        print(f"{name:25}{gpus:>4}  {result:8}{now - self.last:4.0f} s  {detail}", flush=True)
        self.last = now
        self.results.append(result)

    def close(self):
        """Returns the exit status."""
        counts = ", ".join(f"{self.results.count(result)} {result.lower()}" for result in RESULTS)
        print(f"{counts}, in {time.monotonic() - self.start:.0f} s")
        return int(FAILED in self.results or OK not in self.results)


class Checker:
    def __init__(self, options, models):
        self.options, self.models = options, models
        self.table = Table()

    def run_all(self, checks, opening):
        """On the cluster that the context manager `opening` gives."""
        if not checks:
            return
        with ExitStack() as stack:
            try:
                cluster = stack.enter_context(opening)
                gpus = cluster.gpus()
            except (Unavailable, *FAILURES) as reason:
                for check in checks:
                    result = NOT_RUN if isinstance(reason, Unavailable) else FAILED
                    self.table.add(check.name, check.gpus, result, reason)
                return
            for check in checks:
                if self.options.device == "cpu" and gpu_rows.PARALLEL in check.settings:
                    self.table.add(check.name, check.gpus, NOT_RUN, "tensor parallelism needs GPUs")
                elif self.options.device == "cuda" and gpus < check.gpus:
                    self.table.add(check.name, check.gpus, NOT_RUN, f"the cluster has {gpus} of these GPUs")
                else:
                    self.run(cluster, check)

    def run(self, cluster, check):
        measures = check.memory and cluster.is_here and self.options.device == "cuda"
        readings = []
        try:
            with gpu_memory.watching(readings) if measures else nullcontext():
                seen = self.train(cluster, check)
        except FAILURES as failure:
            return self.table.add(check.name, check.gpus, FAILED, failure)
        self.table.add(check.name, check.gpus, OK, seen)
        if measures:
            self.table.add(f"{check.name}: memory", check.gpus, *self.estimate(cluster, check, readings))
        elif check.memory:
            self.table.add(f"{check.name}: memory", check.gpus, NOT_RUN, "needs a GPU of this machine")

    def settings(self, check, source):
        settings = settings_of(check, source(self.models[check.model]), self.options.device)
        if check.reward_model:
            settings.append(f"reward={{model={json.dumps(source(self.models['reward']))}}}")
        return settings + self.options.set

    def train(self, cluster, check):
        settings, seconds = self.settings(check, cluster.source), self.options.timeout
        run = cluster.run(check, settings + ["train.steps=2"] * check.resumes, seconds)
        if check.resumes:
            cluster.run(check, [f"train.steps={STEPS}", *check.then.split()], seconds, resume=run)
        results = cluster.logs / check.name
        cluster.fetch(run, results)
        metrics = [json.loads(line) for line in (results / "metrics.jsonl").read_text().splitlines()]
        return judge(check, metrics, (results / "log.txt").read_text(errors="replace"), self.options.device)

    def estimate(self, cluster, check, readings):
        try:
            plan = cluster.plan(check, self.settings(check, str))  # it reads no config of a `node:` model
            return OK, gpu_memory.compare(plan, gpu_memory.peak(readings))
        except FAILURES as failure:
            return FAILED, failure


def gather_models(options, checks, folder):
    """The tiny models that the rows need, and under None the user's."""
    models = {}
    if any(check.model is None for check in checks):
        models[None] = find_model(options.model, download=not options.inventory)
    for name in {name for check in checks for name in check.tiny_models}:
        from tests.gpu_check import gpu_models  # takes seconds

        models[name] = gpu_models.save(name, folder / name)
    return models


def find_model(model, download):
    if Path(model).expanduser().is_dir():
        return model_folder(f"node:{Path(model).expanduser().absolute()}")
    if model.startswith(("/", ".", "~")):
        raise Failed(f"--model {model} is not a folder; name one that holds config.json, or a hub model")
    return model_folder(model) if download else model


def parse():
    names = [*GROUPS, *(check.name for check in CHECKS)]
    rows = (f"{group}: {' '.join(check.name for check in gpu_rows.chosen([group]))}." for group in GROUPS)
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__, epilog=" ".join(rows))
    add = parser.add_argument
    add("-i", "--inventory", help="a cluster that is up; default: start one on this machine")
    add("--model", default="Qwen/Qwen2.5-0.5B-Instruct", help="a folder, or a hub's model (%(default)s)")
    add("--only", nargs="+", choices=names, default=GROUPS[:3], metavar="NAME", help="rows, or their groups")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for every job")
    add("--timeout", type=float, default=300, help="seconds for one job (%(default)s)")
    add("--logs", type=Path, help="a folder for the logs; default: a new temporary one")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries out this script")
    return parser.parse_args()


def main():
    options = parse()
    checks = gpu_rows.chosen(options.only)
    if options.device == "cuda" and not options.inventory:
        try:
            gpu_memory.used()
        except Failed as failure:
            raise Failed(f"{failure}; run this on a machine with a GPU, or name a cluster with -i") from None
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="gpu-check-"))).absolute()
    logs.mkdir(parents=True, exist_ok=True)
    print(f"Logs are in {logs}", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-models-") as folder:
        checker = Checker(options, gather_models(options, checks, Path(folder)))
        across = [check for check in checks if check.group == gpu_rows.HOSTS]
        others = [check for check in checks if check not in across]
        if options.inventory:
            checker.run_all(others, nullcontext(gpu_clusters.Cluster(options.inventory, logs)))
            for check in across:
                checker.table.add(check.name, check.gpus, NOT_RUN, "needs this machine's GPU; leave out -i")
        else:
            checker.run_all(others, gpu_clusters.this_machine(logs, options.device))
            checker.run_all(across, gpu_clusters.lab_hosts(logs, options.device))
    return checker.table.close()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Error, OSError, *FAILURES) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
