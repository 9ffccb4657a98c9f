"""The clusters that `make gpu-check` submits to: the user's, this machine, or lab hosts that share a GPU."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import tomlkit

from tests.gpu_check.gpu_rows import Failed
from tests.lab import REPO, Lab, why_not
from tests.lab.lab import CONTROL

VERB_SECONDS = 600
HOSTS = 3
CUDA_VARIABLES = ("LD_LIBRARY_PATH", "CUDA_HOME")  # which a login to a lab host would lose


class Unavailable(Exception):
    """This machine cannot hold such a cluster."""


class Cluster:
    """One that is up, called through the installed command."""

    jobs = REPO  # the folder from which a row names its job file
    is_here = False  # so this machine's nvidia-smi sees its GPUs

    def __init__(self, inventory, logs):
        self.inventory, self.logs = inventory, logs

    def argv(self, *arguments):
        return [CONTROL / "bin/clusterctl", *arguments]

    def source(self, model):
        """How a job names `model`, which is a folder here or whatever else the user gave."""
        return str(model)

    def call(self, verb, *arguments, timeout=VERB_SECONDS):
        """The verb's JSON. What it says besides goes to commands.log."""
        arguments = [verb, "-i", str(self.inventory), "--json", *map(str, arguments)]
        done = subprocess.run(
            self.argv(*arguments), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
        with (self.logs / "commands.log").open("a") as log:
            log.write(f"$ clusterctl {shlex.join(arguments)}\n{done.stderr}{done.stdout}\n")
        if done.returncode and '"status"' not in done.stdout:
            raise Failed(f"{verb}: {done.stderr.strip()[-300:]}")
        return json.loads(done.stdout)

    @cached_property
    def nodes(self):
        return self.call("status")["nodes"]

    def gpus(self):
        return int(sum(node["resources"].get("GPU", 0) for node in self.nodes))

    def plan(self, check, settings):
        return self.call("plan", self.jobs / check.job, *_flags(settings))

    def run(self, check, settings, seconds, resume=None):
        """Returns the run's ID once it has succeeded. Its log is in NAME.log, however it ends."""
        what = ["--resume", resume] if resume else [self.jobs / check.job]
        run = self.call("submit", "--no-wait", *what, *_flags(settings))["id"]
        log = self.logs / f"{check.name}.log"
        try:
            with log.open("w") as file:
                self.write(file, run, "--follow", timeout=seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as cause:
            self.call("stop", run, "--timeout=0")
            if isinstance(cause, KeyboardInterrupt):
                raise
            raise Failed(f"it did not end within --timeout {seconds:g}; see {log}") from None
        ended = next(job for job in self.call("jobs")["jobs"] if job["id"] == run)
        if ended["status"] != "SUCCEEDED":
            self.keep_node_logs(log)
            raise Failed(f"{ended['message'] or 'the run is ' + ended['status']}; see {log}")
        return run

    def keep_node_logs(self, log):
        """They go with the cluster, and tell why a run was cut off."""
        with log.open("a") as file:
            for node in self.nodes:
                self.write(file, "--node", node["name"], timeout=VERB_SECONDS)

    def write(self, file, *arguments, timeout):
        """The output of `logs`, as it comes."""
        command = self.argv("logs", "-i", self.inventory, *arguments)
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, timeout=timeout)

    def fetch(self, run, folder):
        self.call("fetch", run, folder, "--only=log.txt", "--only=metrics.jsonl")


def _flags(settings):
    return [f"--set={setting}" for setting in settings]


class ThisMachine(Cluster):
    is_here = True

    def source(self, model):
        return f"node:{model}"


class LabHosts(Cluster):
    jobs = Path()

    def __init__(self, lab, logs):
        super().__init__("inventory.toml", logs)
        self.lab = lab

    def argv(self, *arguments):
        return self.lab.argv(*arguments)

    def source(self, model):
        """A copy, since the hosts' user may not be able to read the original."""
        copy = self.lab.shared / "models" / str(model).strip("/").replace("/", "-")
        if not copy.exists():
            shutil.copytree(model, copy, ignore=shutil.ignore_patterns(".*"))
            subprocess.run(["chmod", "-R", "a+rX", copy.parent], check=True)
        return f"node:/mnt/shared/models/{copy.name}"

    def fetch(self, run, folder):
        super().fetch(run, run)
        shutil.copytree(self.lab.home / run, folder, dirs_exist_ok=True)


@contextmanager
def this_machine(logs, device):
    with tempfile.TemporaryDirectory(prefix="gpu-check-runs-", dir="/var/tmp") as runs:
        node = {"host": "local", "data_dir": runs} | ({"cpus": 4} if device == "cpu" else {})
        inventory = {
            "cluster": {"name": "gpu-check"},
            "runtime": {"python": sys.executable},
            "nodes": {"here": node},
        }
        cluster = ThisMachine(logs / "inventory.toml", logs)
        cluster.inventory.write_text(tomlkit.dumps(inventory))
        try:
            cluster.call("up")
            yield cluster
        finally:
            cluster.call("down", "--force")


@contextmanager
def lab_hosts(logs, device):
    """Each host offers this machine's largest GPU as its own. They end with the lab."""
    if reason := why_not():
        raise Unavailable(reason)
    with ExitStack() as stack:
        try:
            lab = stack.enter_context(Lab(HOSTS))
        except AssertionError as error:  # as on a kernel without bridges or nftables
            raise Unavailable(f"the lab does not start: {error}") from None
        for file in [REPO / "ppo.toml", *(REPO / "examples/demo").glob("*.*")]:
            lab.write(str(file.relative_to(REPO)), file.read_text())
        lab.inventory(nodes=share_the_gpu(lab) if device == "cuda" else {})
        cluster = LabHosts(lab, logs)
        cluster.call("up")
        yield cluster


def share_the_gpu(lab):
    """Returns the hosts' entries for the inventory.

    NCCL refuses two ranks on one GPU only if their host IDs are equal too. Else it joins them by sockets.
    """
    variables = {name: os.environ[name] for name in CUDA_VARIABLES if name in os.environ}
    shutil.copy(shutil.which("nvidia-smi"), lab.shared)  # its folder need not be on the hosts' PATH
    command = ["env", *(f"{name}={value}" for name, value in variables.items()), "/mnt/shared/nvidia-smi"]
    for host in lab.hosts.values():
        host.install("nvidia-smi", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    variables |= {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
    return {
        name: {"gpus": 1, "object_store_memory": "1GiB", "env": variables | {"NCCL_HOSTID": name}}
        for name in lab.hosts
    }
