"""What release 0.1 stored, in its own places, is listed, fetched, resumed and removed."""

import os
import shutil

import pytest

from tests.control.runs.kit import listed
from tests.fixtures.make_release_0_1 import DATA_DIR, STORAGE
from tests.fixtures.make_release_0_1 import TARGET as STORED
from tests.lab.machine import USERS
from tests.trainer.inprocess import lines

WEIGHTS = "checkpoints/step-000002/policy.safetensors"


@pytest.fixture(scope="module")
def lab(make_module_lab):
    return make_module_lab(1)


def place(part, folder):
    """Lay out a part of the fixture as ada's, with the modes that the release gave it."""
    shutil.copytree(STORED / part, folder, dirs_exist_ok=True)
    for path in folder.rglob("*"):
        os.chown(path, USERS["ada"], USERS["ada"], follow_symlinks=False)
        if not path.is_symlink():
            path.chmod(0o700 if path.parent.name == "runs" else 0o755 if path.is_dir() else 0o644)


def only(folder):
    [entry] = folder.iterdir()
    return entry


def assert_resumes(lab, stored):
    said = lab.run("submit", "--resume", stored.name, "--set", "train.steps=3").output
    assert "resumed from the checkpoint of step 2" in said
    lab.run("fetch", stored.name, f"after-{stored.name}")
    steps = lines(lab.home / f"after-{stored.name}/metrics.jsonl")
    assert steps[:2] == lines(stored / "metrics.jsonl") and [line["step"] for line in steps] == [1, 2, 3]


def assert_is_listed_and_fetched(lab, stored):
    assert listed(lab)[stored.name]["status"] == "SUCCEEDED"
    lab.run("fetch", stored.name, stored.name)
    for name in (WEIGHTS, "model/model.safetensors", "metrics.jsonl"):
        assert (lab.home / stored.name / name).read_bytes() == (stored / name).read_bytes()


def assert_is_removed_with_its_input(lab, run, disk):
    lab.run("prune", "--days", "0")
    assert any(disk.rglob("inputs/*/model/model.safetensors"))  # a run that can be resumed needs it
    lab.run("rm", run)
    lab.run("prune", "--days", "0")
    assert run not in listed(lab)
    assert not any(disk.rglob("*.safetensors"))


def test_a_run_and_its_input_in_storage(lab):
    storage, stored = lab.shared / "storage", only(STORED / "storage/runs")
    place("storage", storage)
    storage.chmod(0o1777)
    lab.inventory(cluster={"storage": STORAGE})
    lab.run("up")
    assert_is_listed_and_fetched(lab, stored)
    assert not lab["n1"].sh(f"find {STORAGE} -type f -readable", user="bob", check=False).stdout
    assert_resumes(lab, stored)
    assert_is_removed_with_its_input(lab, stored.name, storage)


@pytest.mark.slow
def test_a_run_its_backup_and_its_input_on_the_nodes_own_disks(make_lab):
    lab, stored = make_lab(2), only(STORED / "n1/runs")
    lab.run("up")
    for name, node in lab.hosts.items():
        place(name, node.home / DATA_DIR)
    assert_is_listed_and_fetched(lab, stored)
    assert_resumes(lab, stored)
    assert_is_removed_with_its_input(lab, stored.name, lab["n1"].home)
    assert not any(lab["n2"].home.rglob("*.safetensors"))


@pytest.mark.slow
def test_a_backup_is_resumed_on_a_new_head(make_lab):
    lab, stored = make_lab(2), only(STORED / "n2/runs/.copies")
    lab.run("up")
    place("n2", lab["n2"].home / DATA_DIR)
    assert_resumes(lab, stored)
    assert_is_removed_with_its_input(lab, stored.name, lab["n2"].home)
