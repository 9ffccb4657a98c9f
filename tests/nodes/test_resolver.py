"""Which builds are chosen for machines unlike this one."""

import pytest

from clusterctl.errors import BadInput
from clusterctl.node import envs
from clusterctl.playbook import depot, locks, presets, resolver
from clusterctl.playbook.resolver import Platform, Resolver
from tests.nodes.kit import wheel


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


def test_a_mac_takes_the_nodes_uv_from_its_wheel(wheels, monkeypatch):
    path = wheel(
        wheels, "uv", "1.0", tag="py3-none-manylinux2014_x86_64", files={"uv-1.0.data/scripts/uv": "ELF"}
    )
    monkeypatch.setattr(depot.sys, "platform", "darwin")
    assert depot.uv_for(Resolver(Platform("x86_64", "2.35", "3.11.9", 0)))["name"] == path.name
    assert envs._program(path) == b"ELF"


@pytest.mark.parametrize(
    ("driver", "index"), [(0, "cpu"), (470, "cu118"), (535, "cu126"), (575, "cu128"), (580, "")]
)
def test_the_driver_picks_the_index_of_torch(monkeypatch, driver, index):
    for name in ("PIP_FIND_LINKS", "UV_FIND_LINKS", "PIP_NO_INDEX"):
        monkeypatch.delenv(name, raising=False)
    assert next(Resolver(Platform("x86_64", "2.35", "3.11.9", driver))._torch_choices()) == ("", index)


def test_vllm_comes_only_with_a_driver_that_can_run_it():
    assert [line.partition("=")[0] for line in locks._for_gpus("builtin", 580, [])] == ["vllm"]
    assert locks._for_gpus("builtin", 550, []) == locks._for_gpus("builtin", 0, []) == []
    with pytest.raises(BadInput, match="driver 580 or later, and a node has 550"):
        locks._for_gpus("verl", 550, [])
    assert any(line.startswith("deepspeed") for line in presets.preset("builtin").everywhere)


def test_a_mirror_of_pythons_is_followed(monkeypatch):
    monkeypatch.setenv("UV_PYTHON_INSTALL_MIRROR", "file:///mirror")
    version, archive = resolver.interpreter("aarch64", ">=3.11")
    assert version.startswith("3.12.") and archive["url"].startswith("file:///mirror/")
    assert f"{version}+" in archive["name"] and "aarch64-unknown-linux-gnu" in archive["name"]
