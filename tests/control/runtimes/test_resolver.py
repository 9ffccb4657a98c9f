"""Which builds are chosen for machines unlike this one."""

import os

import pytest

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.runtimes import cuda, downloads, locks, presets, resolver
from clusterctl.control.runtimes.resolver import Platform, Resolver
from clusterctl.errors import BadInput
from clusterctl.node.envs import environments
from tests.control.runtimes.kit import index, published_torches, wheel
from tests.lab.vendors import A100, H100, P100, RTX_5090, T4, V100


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return tmp_path


def test_wheels_suit_the_node_and_not_this_machine(wheels):
    fitting = "cp312-cp312-manylinux_2_28_aarch64"
    others = [
        "cp312-cp312-manylinux_2_34_aarch64",
        "cp312-cp312-manylinux_2_28_x86_64",
        "cp311-cp311-linux_aarch64",
    ]
    for tag in [fitting, *others, "py3-none-any"]:
        wheel(wheels, "fast", tag=tag, needs=['mac; sys_platform == "darwin"'])
    files = Resolver(Platform("aarch64", "2.29", "3.12.3", 0)).files(["fast"])
    assert [file["name"] for file in files] == [f"fast-1.0-{fitting}.whl"]


@pytest.mark.parametrize(
    ("glibc", "own", "expected"),
    [
        ("2.28", [], "llguidance-1.6.1-py3-none-manylinux_2_28_x86_64.whl"),
        ("2.31", [], "llguidance-1.7.6-py3-none-manylinux_2_31_x86_64.whl"),
        ("2.28", ["llguidance==1.7.0"], "llguidance-1.7.0-py3-none-linux_x86_64.whl"),
    ],
)
def test_an_old_glibc_gets_the_last_llguidance_with_a_wheel_for_it(wheels, glibc, own, expected):
    wheel(wheels, "vllm", needs=["llguidance>=1.7,<1.8"])
    wheel(wheels, "llguidance", "1.6.1", tag="py3-none-manylinux_2_28_x86_64")
    wheel(wheels, "llguidance", "1.7.6", tag="py3-none-manylinux_2_31_x86_64")
    if own:
        wheel(wheels, "llguidance", "1.7.0", tag="py3-none-linux_x86_64")
    assert Resolver(Platform("x86_64", glibc, "3.12.3", 0)).files(["vllm", *own])[0]["name"] == expected


@pytest.mark.parametrize(
    ("variable", "wanted", "expected"),
    [
        ("PIP_EXTRA_INDEX_URL", "tool", "2.0"),
        ("PIP_EXTRA_INDEX_URL", "tool>=2", "2.0"),
        ("PIP_EXTRA_INDEX_URL", "tool<2", "1.0"),
        ("UV_INDEX", "tool", "1.0"),
    ],
)
def test_an_extra_index_ranks_as_in_the_tool_whose_variable_names_it(
    tmp_path, monkeypatch, variable, wanted, expected
):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_INDEX_URL", index(tmp_path / "main", tool="2.0").as_uri())
    monkeypatch.setenv(variable, index(tmp_path / "extra", tool="1.0").as_uri())
    [file] = Resolver(Platform("x86_64", "2.35", "3.11.9", 0)).files([wanted])
    assert file["name"] == f"tool-{expected}-py3-none-any.whl"


def test_a_mac_takes_the_nodes_uv_from_its_wheel(wheels, monkeypatch):
    path = wheel(
        wheels, "uv", "1.0", tag="py3-none-manylinux2014_x86_64", files={"uv-1.0.data/scripts/uv": "ELF"}
    )
    monkeypatch.setattr(downloads.sys, "platform", "darwin")
    assert downloads.uv_for(Resolver(Platform("x86_64", "2.35", "3.11.9", 0)))["name"] == path.name
    assert environments._program(path) == b"ELF"


def gpus(driver, *cards):
    return Platform("x86_64", "2.35", "3.11.9", driver, tuple(float(card.capability) for card in cards))


@pytest.mark.parametrize(
    ("platform", "choice"),
    [
        (gpus(0), ("", "cpu")),
        (gpus(470), ("", "cu118")),
        (gpus(535, A100), ("", "cu126")),
        (gpus(575, H100), ("", "cu126")),
        (gpus(575, RTX_5090), ("", "cu128")),
        (gpus(580, T4, RTX_5090), ("", "")),
        (gpus(580, V100, H100), ("", "cu126")),
        (gpus(580, P100), ("", "cu126")),
        (gpus(580, V100, RTX_5090), ("torch<2.11", "cu128")),
    ],
)
def test_the_driver_and_the_gpus_pick_the_index_of_torch(monkeypatch, platform, choice):
    for name in ("PIP_FIND_LINKS", "UV_FIND_LINKS", "PIP_NO_INDEX"):
        monkeypatch.delenv(name, raising=False)
    assert next(Resolver(platform)._torch_choices()) == choice


@pytest.mark.parametrize(
    ("platform", "at_hand", "expected"),
    [
        (gpus(580, H100), ["2.14.0+cpu"], "torch-2.14.0-"),
        (gpus(580, H100), ["2.13.0+cu126"], "torch-2.14.0-"),
        (gpus(580, V100), [], "torch-2.10.0-"),
        (gpus(580, V100), ["2.11.0+cu128", "2.14.0+cu126"], "torch-2.14.0+cu126-"),
        (gpus(575, H100), ["2.14.0+cu126"], "torch-2.14.0+cu126-"),
        (gpus(575, RTX_5090), ["2.11.0+cu128", "2.14.0+cu126"], "torch-2.11.0+cu128-"),
        (gpus(580, P100), [], "index cu126.*no kernels for a GPU of compute capability 6.0"),
        (gpus(580, P100, RTX_5090), ["2.14.0+cu126"], "no kernels for a GPU of compute capability 6.0"),
        (gpus(470), [], "CUDA 12.8, which needs driver 525 or later, and the node has 470"),
    ],
)
def test_the_torch_that_is_resolved_runs_on_the_gpus_or_is_refused(wheels, platform, at_hand, expected):
    published_torches(wheels)
    for version in at_hand:
        wheel(wheels, "torch", version)
    if expected.startswith("torch-"):
        assert any(file["name"].startswith(expected) for file in Resolver(platform).files(["torch"]))
    else:
        with pytest.raises(BadInput, match=expected):
            Resolver(platform).files(["torch"])


def test_pypis_torch_for_arm_had_no_cuda_before_2_11():
    assert cuda.Torch.among(["torch-2.10.0-cp312-cp312-manylinux_2_28_aarch64.whl"]).problem(570, [9.0])


def test_vllm_comes_only_with_a_driver_and_gpus_that_can_run_it():
    assert [line.partition("=")[0] for line in locks._for_gpus("builtin", 580, [])] == ["vllm"]
    assert locks._for_gpus("builtin", 550, []) == locks._for_gpus("builtin", 0, []) == []
    assert locks._for_gpus("builtin", 580, [], (7.0, 9.0)) == []
    for packages in ([], ["vllm-omni"]):
        with pytest.raises(BadInput, match="driver 580 or later, and a node has 550"):
            locks._for_gpus("verl", 550, packages)
    assert locks._for_gpus("verl", 550, ["file:///wheels/vllm-0.24.0+cu129-py3-none-any.whl"])
    with pytest.raises(BadInput, match=r"needs flash-attn.*one has 7\.5"):
        locks._for_gpus("openrlhf", 580, [], (7.5,))
    assert any(line.startswith("deepspeed") for line in presets.preset("builtin").everywhere)


@pytest.mark.parametrize(
    ("torch", "nvcc", "exact", "works"),
    [
        ("13.0", "13.0", True, True),
        ("13.0", "13.1", True, False),
        ("13.0", "13.1", False, True),
        ("13.0", "12.8", False, False),
        ("12.6", "12.9", True, True),
        ("12.6", None, False, False),
    ],
)
def test_which_nvcc_serves_deepspeed_and_flash_attn(torch, nvcc, exact, works):
    tools = {"c++": "/usr/bin/c++", "nvcc": "/usr/local/cuda/bin/nvcc", "cuda": nvcc}
    assert (cuda.nvcc_problem(tools, torch, "it", exact) is None) == works


def test_a_mirror_of_pythons_is_followed(monkeypatch):
    monkeypatch.setenv("UV_PYTHON_INSTALL_MIRROR", "file:///mirror")
    version, archive = resolver.interpreter("aarch64", ">=3.11")
    assert version.startswith("3.12.") and archive["url"].startswith("file:///mirror/")
    assert f"{version}+" in archive["name"] and "aarch64-unknown-linux-gnu" in archive["name"]


def test_untested_releases_are_left_out_unless_the_inventory_names_the_package(wheels):
    def resolved(*packages):
        found = Resolver(gpus(0), presets.caps(list(packages), with_vllm=False)).files(["ray", *packages])
        return found[0]["name"].split("-")[1]

    wheel(wheels, "ray", "2.62.0")
    with pytest.raises(BadInput, match=r"ray<2\.62 is clusterctl's cap"):
        resolved()
    wheel(wheels, "ray", "2.61.3")
    assert (resolved(), resolved("Ray[default]>=2.60")) == ("2.61.3", "2.62.0")
    assert "ray<2.62" not in presets.caps(["dist/ray-2.62.0-py3-none-any.whl"], with_vllm=False)


def test_a_cap_is_lifted_by_any_spelling_of_the_name():
    lifted = presets.caps(["HuggingFace_Hub>=3", "dist/math_verify-1.0-py3-none-any.whl"], with_vllm=False)
    assert set(presets.caps([], with_vllm=False)) - set(lifted) == {"huggingface-hub<2.9", "math-verify<0.10"}


def test_vllm_decides_on_its_own_torch():
    assert set(presets.caps([], with_vllm=False)) - set(presets.caps([], with_vllm=True)) == {"torch<2.14"}


def test_a_new_cap_does_not_outdate_an_environment(monkeypatch):
    inventory = Inventory.model_validate({"runtime": {"preset": "ray"}, "nodes": {"n": {}}})
    monkeypatch.setitem(presets.CAPS, "ray", "2.56")
    assert presets.requirements(inventory) == presets.digest([">=3.11,<3.14", ["ray[default]>=2.55"], [], []])
