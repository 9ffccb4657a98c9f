"""`init`, `doctor` and the presets on nodes with GPUs. Tiny wheels stand in for the packages."""

import shutil
import tomllib

import pytest
from packaging.requirements import Requirement

from clusterctl.control.runtimes import presets
from tests.control.runtimes.kit import OFFLINE, published_torches, source, wheel
from tests.lab import vendors
from tests.lab.vendors import A100, DGX_STATION, H100, MIG, V100, fake_runtime, nvcc, nvidia, saying

NO_C = {"CC": "no-such-cc"}
# What a build that imports torch would compile with.
TORCH = """
import os, subprocess
if "scratch" in __file__:
    subprocess.run("$CUDA_HOME/bin/nvcc -V >/mnt/shared/built-with", shell=True, check=True)
"""
# Its every image has no program on its PATH.
DOCKER = """#!/bin/bash
[ "$1" = run ] || exit 0
until [ "$1" = -c ]; do shift; done
PATH=/nowhere exec /bin/bash "$@"
"""


@pytest.fixture(scope="module")
def shared_lab(make_module_lab):
    lab = make_module_lab(2, runtime=None)
    wheels = lab.shared / "wheels"
    builtin = presets.preset("builtin")
    for line in [*builtin.everywhere, *builtin.with_nvidia, *builtin.kernels, "einops"]:
        if (need := Requirement(line)).name != "torch":
            version = next((clause.version for clause in need.specifier), "1.0")
            wheel(wheels, need.name.replace("-", "_"), version)
    published_torches(wheels, {"torch.py": TORCH})
    wheel(wheels, "torch", "2.13.0+cpu")
    wheel(wheels, "ninja")
    wheel(wheels, "openrlhf", "0.11.2", ["flash-attn", "vllm", "ray", "aiohttp", "nvidia-cuda-nvcc"])
    source(wheels, "flash_attn", imports=["torch"])
    for release in ("13.0", "13.5"):
        wheel(wheels, "nvidia_cuda_nvcc", f"{release}.88", files={"nvidia/cu13/bin/nvcc": nvcc(release)})
    for name in ("nvidia_nvvm", "nvidia_cuda_crt", "nvidia_cuda_cccl"):
        wheel(wheels, name, "13.0.88")
    return lab


@pytest.fixture
def lab(shared_lab):
    shutil.rmtree(shared_lab.home / ".cache", ignore_errors=True)
    for node in shared_lab.hosts.values():
        shutil.rmtree(node.home / ".clusterctl", ignore_errors=True)
        for tool in (node.disk / "bin").iterdir():
            tool.unlink()
    return shared_lab


def build(lab, preset="builtin", packages=(), code=0, **tables):
    lab.inventory(runtime={"preset": preset, "packages": list(packages)}, **tables)
    return " ".join(lab.run("play", "runtime", env=OFFLINE, code=code).output.split())


def installed(lab, name="n1", packages=("torch-", "vllm-")):
    """The versions of these packages in the newest environment."""
    newest = max(lab[name].home.glob(".clusterctl/lab/envs/*/lock.json"), key=lambda f: f.stat().st_mtime)
    found = (folder.name.removesuffix(".dist-info") for folder in newest.parent.glob("lib/*/*/*.dist-info"))
    return sorted(name for name in found if name.startswith(packages))


def untouched(lab):
    folders = [lab.home / ".cache/clusterctl", *(n.home / ".clusterctl/lab/envs" for n in lab.hosts.values())]
    return not any(folder.exists() for folder in folders)


def problems(lab, *names):
    checks = lab.json("doctor", code=None)["checks"]
    return [
        f"{check['node']} {check['level']}: {check['detail']}; {check['fix']}"
        for check in checks
        if check["name"] in names and check["level"] != "ok"
    ]


def test_the_runtime_follows_the_driver_and_the_chosen_gpus(lab):
    build(lab, names=["n1"])
    kernels = ("liger_kernel", "flash_linear_attention")
    assert installed(lab) == ["torch-2.13.0+cpu"] and not installed(lab, packages=kernels)
    nvidia(lab["n1"], [H100, V100])
    assert "need GPUs of compute capability 7.5 or later, and one has 7.0" in build(lab, names=["n1"])
    assert installed(lab) == ["torch-2.10.0"] and len(installed(lab, packages=kernels)) == 2
    assert "Resolving" not in build(lab, names=["n1"])
    build(lab, names=["n1"], nodes={"n1": {"gpus": [0]}})
    assert installed(lab) == ["torch-2.14.0", "vllm-0.35.0"]

    lab.inventory(runtime={"preset": "builtin"}, names=["n1"])
    [said] = problems(lab, "driver")
    assert "CUDA 13.0, and has no kernels for a GPU of compute capability 7.0" in said
    build(lab, names=["n1"])
    assert installed(lab) == ["torch-2.10.0"]


@pytest.mark.parametrize(
    ("cards", "driver", "wanted", "words"),
    [
        ([V100], "470.256.02", {}, "needs NVIDIA's driver 525 or later, and a node has 470"),
        (
            [V100],
            "580.65.06",
            {"preset": "verl"},
            "needs flash-attn, which needs GPUs of compute capability 8",
        ),
        ([H100], "575.51.03", {"packages": ["vllm==0.35.0"]}, "vLLM's wheels need NVIDIA's driver 580"),
        (
            [H100],
            "580.65.06",
            {"env": NO_C},
            "n1: the node has no C compiler, without which vLLM cannot start",
        ),
        (
            [H100],
            "580.65.06",
            {"preset": "openrlhf", "env": {"CXX": "no"}},
            "n1: the node has no C++ compiler",
        ),
        (
            [H100],
            "580.65.06",
            {"preset": "openrlhf", "env": {"CUDA_HOME": "/usr/local"}},
            "optimizer needs the nvcc of CUDA 13.0, and /usr/local/bin/nvcc is of CUDA 13.1",
        ),
        (
            [H100],
            "550.54.14",
            {"packages": ["flash-attn"]},
            "flash-attn needs the nvcc of CUDA 12, and /usr/local/bin/nvcc is of CUDA 13.1",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_download(lab, cards, driver, wanted, words):
    nvidia(lab["n1"], cards, driver)
    lab["n1"].install("nvcc", nvcc("13.1"))
    assert words in build(lab, code=1, names=["n1"], **wanted)
    assert untouched(lab)


def test_openrlhf_brings_the_compiler_of_its_torch_and_a_later_node_needs_a_c_compiler(lab):
    for node in lab.hosts.values():
        nvidia(node, 8)
        node.install("nvcc", nvcc("12.4"))
    build(lab, "openrlhf", names=["n1"])
    assert "release 13.0" in (lab.shared / "built-with").read_text()
    assert "the node has no C compiler" in build(lab, "openrlhf", code=1, nodes={"n2": {"env": NO_C}})
    build(lab, "openrlhf")
    script = "cd $CUDA_HOME && bin/nvcc -V && cat lib64/libcudart.so include/cuda_runtime.h"
    for reply in lab.json("exec", "--runtime", "--", script)["nodes"]:
        assert "release 13.0" in reply["output"] and "cudart" in reply["output"]
    lab.inventory(runtime={"preset": "openrlhf"}, nodes={"n2": {"env": {"CUDA_HOME": "/usr/local"}}})
    [said] = problems(lab, "compiler")
    assert said.startswith("n2 warn: OpenRLHF's optimizer needs the nvcc of CUDA 13.0")


def test_a_driver_that_needs_a_reboot_stops_init_and_up_and_fails_doctor(lab):
    lab["n2"].install("nvidia-smi", saying(*vendors.MISMATCH))
    words = "Driver/library version mismatch"
    assert words in lab.run("init", "n[1-2]", "-i", "new.toml", code=1).stderr
    assert not (lab.home / "new.toml").exists()
    lab.inventory(runtime={"preset": "builtin"})
    assert words in lab.run("up", env=OFFLINE, code=1).stderr
    assert untouched(lab)
    [said] = problems(lab, "gpus")
    assert said.startswith("n2 fail") and words in said and "reboot" in said

    lab["n2"].install("nvidia-smi", "#!/bin/sh\ntouch /tmp/asked\n")
    build(lab, nodes={"n2": {"gpus": 0}})
    assert not problems(lab, "gpus", "driver")
    assert installed(lab, "n2") == ["torch-2.13.0+cpu"] and not (lab["n2"].disk / "tmp/asked").exists()


def test_doctor_foresees_what_up_would_refuse(lab):
    nvidia(lab["n1"], [V100], "470.256.02")
    nvidia(lab["n2"], 1)
    lab.inventory(runtime={"preset": "builtin"}, env=NO_C)
    old, bare = problems(lab, "driver", "compiler")
    assert old.startswith("n1 fail") and "driver 525 or later" in old
    assert bare.startswith("n2 fail: the node has no C compiler")


def test_the_compiler_is_looked_for_in_the_image_and_not_on_the_host(lab):
    nvidia(lab["n1"], 1)
    fake_runtime(lab["n1"], {"ray": "2.61.0", "aiohttp": "3", "vllm": "0.35.0"}, "13.0")
    lab["n1"].install("docker", DOCKER)
    lab.inventory(runtime={"image": "org/slim", "python": "/home/ada/env/bin/python"}, names=["n1"])
    [said] = problems(lab, "compiler")
    assert said.startswith("n1 fail: in the image org/slim, the node has no C compiler")


def test_display_gpus_mig_and_amd_are_named_and_kept_from_ray(make_lab):
    lab = make_lab(3)
    nvidia(lab["n1"], [*DGX_STATION, MIG])
    vendors.amd(lab["n2"], 8)
    vendors.nvidia_on_the_bus(lab["n3"])
    warnings = [
        "n1: GPU 3 (NVIDIA DGX Display, 4 GiB) is left out",
        "n1: GPU 5 is split by MIG, which clusterctl does not support",
        "n2: its GPUs are AMD's, which clusterctl does not support",
        "n3: it has an NVIDIA GPU, but no nvidia-smi",
    ]
    said = lab.run("init", "n[1-3]", "-i", "new.toml").stderr
    assert [warning for warning in warnings if warning not in said] == []
    nodes = tomllib.loads((lab.home / "new.toml").read_text())["nodes"]
    assert [(node.get("gpus"), node.get("gpu_memory")) for node in nodes.values()] == [
        ([0, 1, 2, 4], "80GiB"),
        (0, None),
        (None, None),
    ]

    lab.inventory(nodes={"n1": {"gpu_memory": "80GiB"}}, names=["n1", "n2"])
    said = lab.run("up").stderr
    assert [warning for warning in warnings[:3] if warning not in said] == [] and "gpu_memory" not in said
    assert "CUDA_VISIBLE_DEVICES=0,1,2,4\0" in lab["n1"].sh("cat /proc/$(pgrep -x raylet)/environ").stdout
    assert "--num-gpus=0" in str(lab["n2"].processes())
    lab.run("down")

    nvidia(lab["n1"], [A100, MIG])
    lab.inventory(runtime={"python": None}, nodes={name: {"gpus": 2} for name in lab.hosts})
    said = lab.run("up", code=1).stderr
    assert all(words in said for words in ("nvidia-smi -i 1 -mig 0", "AMD's", "no nvidia-smi"))
    assert untouched(lab)
