"""The check's rows and verdicts, which need neither a GPU nor vLLM, and its rehearsal on CPUs."""

import json
import os
import re
import subprocess
import sys
from functools import partial

import pytest

from clusterctl.common.data.hub import model_folder
from clusterctl.control.engines.base import Capacity
from clusterctl.control.submit.submit import read
from tests.gpu_check import gpu_clusters, gpu_memory
from tests.gpu_check.gpu_memory import GIB
from tests.gpu_check.gpu_rows import CHECKS, HOSTS, ONE_GPU, PATCHES, STEPS, Failed, chosen, settings_of
from tests.gpu_check.gpu_verdict import judge
from tests.lab import REPO, Lab
from tests.lab.machine import until
from tests.lab.vendors import nvidia

LOG = """note: weight transfer: ipc
note: fast path on: expandable segments
note: fast path on: the fused log-prob head
note: sampler 0: max_num_seqs = 512, max_num_batched_tokens = 8192, CUDA graphs for up to 512 sequences
INFO Sleep mode freed 9.5 GiB memory, 1.0 GiB memory is still in use."""
TURNED_OFF = "warning: fast path off: RoPE, since it differs; the run takes the plain path"
MODEL = "distilbert/distilgpt2"
COMMAND = [sys.executable, "-m", "tests.gpu_check.check"]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_a_row_takes_the_gpus_and_the_route_that_it_names(check):
    route = pytest.importorskip("clusterctl.trainer.sampling.vllm_transfer").route
    loaded = read(REPO / check.job, settings_of(check, "org/model", "cuda"))
    hosts = [Capacity(f"n{number}", 2, 1) for number in range(gpu_clusters.HOSTS)]
    launch = loaded.engine.prepare(loaded.job, hosts if check.group == HOSTS else [Capacity("a", 32, 8)])
    assert sum(bundle["GPU"] for bundle in launch.bundles) == check.gpus
    way = "plain" if launch.job.train.lora_rank else route(launch.job)
    transfer = launch.job.rollout.weight_transfer
    if way == "nccl" and (transfer == PATCHES or (transfer, check.group) == ("auto", HOSTS)):
        way = PATCHES
    assert check.route == (None if launch.job.rollout.backend == "transformers" else way)


def test_the_first_row_is_grpo_with_the_defaults_and_a_lag():
    job = read(REPO / CHECKS[0].job, settings_of(CHECKS[0], "org/model", "cuda")).job
    assert (job.algorithm.advantage, job.rollout.samples, job.rollout.lag) == ("grpo", 8, 1)
    assert job.rollout.longest_response == 512 and not job.rollout.enforce_eager
    assert not (job.train.micro_tokens or job.rollout.gpu_memory_utilization)


def test_the_manual_names_every_row():
    manual = (REPO / "docs/guides/check-your-gpus.md").read_text()
    assert [check.name for check in CHECKS if f"`{check.name}`" not in manual] == []


def steps(gap=0.01, kl=0.5, longest=512, norm=1.0):
    line = {"rollout/gap": gap, "kl": kl, "response/longest": longest, "policy/grad_norm": norm}
    return [line | {"step": step + 1} for step in range(STEPS)]


def test_a_good_run_passes():
    assert judge(CHECKS[0], steps(), LOG, "cuda") == "gap 0.0100, KL 0.500, by ipc, sleep frees 9.5 GiB"


@pytest.mark.parametrize(
    ("name", "metrics", "log", "expected"),
    [
        ("shared", [], LOG, "steps are missing"),
        ("shared", steps()[1:], LOG, "steps are missing"),
        ("shared", steps(gap=0.2), LOG, "log-probs are 0.200 from"),
        ("shared", steps(kl=0), LOG, "hardly moved"),
        ("shared", steps(), LOG.replace("ipc", "plain"), "did not go by ipc"),
        ("shared", steps(), LOG.replace("9.5", "0.0"), "sleep freed no memory"),
        ("shared", steps(), f"{LOG}\n{TURNED_OFF}", "a fast path is off: RoPE, since it differs$"),
        ("kernels", steps(), f"{LOG}\nfast path on: FlashAttention", "lacks: fast path on: Liger's RMSNorm"),
        ("grpo", steps(kl=0, longest=64), LOG, "no response is longer"),
        ("grpo", steps(kl=0, norm=0), LOG, "no step had a gradient"),
        ("resume", steps(), LOG, "did not resume"),
        (
            "hosts-split-nccl",
            steps(),
            f"{LOG}\nweight transfer: nccl\nnote: learner 0 is on n1",
            "on 1 of 2 hosts",
        ),
    ],
)
def test_a_bad_run_fails(name, metrics, log, expected):
    with pytest.raises(Failed, match=expected):
        judge(*chosen([name]), metrics, log, "cuda")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a script of that name first on the PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def test_the_peak_leaves_out_other_users_and_the_last_job(nvidia_smi, tmp_path):
    # GPU 0 is somebody else's. On GPU 1 the last job ends, and then ours takes 2 GiB.
    calls = tmp_path / "calls"
    nvidia_smi(
        f"echo >> {calls}; echo 70000\n"
        f"case $(wc -l < {calls}) in 1) echo 9000 ;; 3) echo 2548 ;; *) echo 500 ;; esac"
    )
    with gpu_memory.watching(readings := []):
        until(lambda: len(readings) > 3)
    assert gpu_memory.peak(readings) == 2 * GIB


def test_the_real_plan_is_held_against_the_peak(tmp_path):
    sizes = {"hidden_size": 896, "num_hidden_layers": 24, "num_attention_heads": 14, "vocab_size": 151936}
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(sizes))
    inventory = tmp_path / "inventory.toml"
    inventory.write_text('[nodes.here]\nhost = "local"\ngpus = 1\ncpus = 8\ngpu_memory = "80GiB"\n')
    flags = [f"--set={setting}" for setting in settings_of(*chosen(["shared"]), model, "cuda")]
    plan = gpu_clusters.Cluster(inventory, tmp_path).call("plan", REPO / "ppo.toml", "--offline", *flags)
    estimate = max(plan["groups"][0]["memory"]["phases"].values())
    assert estimate > 0.4 * 80 * GIB
    assert re.fullmatch(
        r"estimate .* \(to generate\), peak .*, \+14%", gpu_memory.compare(plan, estimate / 1.14)
    )
    for ratio in (0.84, 1.16):
        with pytest.raises(Failed, match="not within 15%"):
            gpu_memory.compare(plan, estimate / ratio)


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        (
            "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18",
            [],
            "version mismatch",
        ),
        ("echo '[N/A]'", [], "gives no use of memory: [N/A]"),
        ("echo 0", ["--model", "./absent"], "--model ./absent is not a folder"),
        ("echo 0", ["--model", "docs"], "has no config.json"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_starts(nvidia_smi, tmp_path, script, arguments, expected):
    nvidia_smi(script)
    command = [*COMMAND, "--logs", tmp_path, *arguments]
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and expected in done.stderr
    assert not (tmp_path / "commands.log").exists()


@pytest.mark.slow
def test_each_lab_host_offers_the_one_gpu_under_a_host_id_of_its_own(make_lab, monkeypatch):
    lab = make_lab(2)
    nvidia(lab.laptop, 2)
    monkeypatch.setenv("PATH", f"{lab.laptop.disk / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/the driver")
    lab.inventory(nodes=gpu_clusters.share_the_gpu(lab))
    says = 'echo "=$NCCL_HOSTID $CUDA_VISIBLE_DEVICES $LD_LIBRARY_PATH="'
    lab.write(
        "job.toml",
        {"engine": "command", "command": says, "needs": {"workers": 2, "gpus": 1}, "per_worker": True},
    )
    lab.run("up")
    log = (lab.run_dir(lab.json("submit", "job.toml")["id"]) / "log.txt").read_text()
    assert sorted(re.findall(r"=(n\d) 0 .*/the driver.*=", log)) == ["n1", "n2"]


def rehearse(group, folder, seen_as, start=lambda *command: command):
    """The rows of a group on CPUs. `start` makes the command line."""
    options = ["--device=cpu", "--timeout=1200", f"--model={MODEL}"]
    command = start(*COMMAND, *options, f"--only={group}", f"--logs={seen_as}/logs")
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True, timeout=3500)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = re.findall(r"^(\S+) +\d +ok ", done.stdout, re.MULTILINE)
    assert passed == [check.name for check in chosen([group])]
    assert (folder / "logs/commands.log").read_text().count("$ clusterctl up ") == 1


@pytest.mark.vllm
@pytest.mark.timeout(3600)
def test_the_rows_for_one_gpu_pass_on_a_cpu():
    model_folder(MODEL)  # the lab has no way out, and sees this machine's cache
    with Lab(0) as lab:  # so that the check's own Ray has no route out
        variables = {"PYTHONPATH": REPO, "CLUSTERCTL_TEST_INSTALL": lab.control}
        variables |= {"HF_HUB_CACHE": "/mnt/hub", "HF_HUB_OFFLINE": "1"}
        rehearse(ONE_GPU, lab.shared, "/mnt/shared", partial(lab.laptop.argv, env=variables))
        assert lab.laptop.leftovers() == {}
        assert lab.packets_to_outside() == 0


@pytest.mark.vllm
@pytest.mark.timeout(3600)
def test_the_rows_across_hosts_pass_on_a_cpu(tmp_path):
    rehearse(HOSTS, tmp_path, tmp_path)
