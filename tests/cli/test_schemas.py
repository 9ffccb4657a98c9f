import json
import tomllib

import pytest
from jsonschema import Draft202012Validator

from tests.lab.lab import CONTROL, REPO
from tests.lab.machine import run

PPO = {"model": {"path": "m"}, "data": {"train": "d"}, "reward": {"rule": "math"}}


def committed(kind):
    return json.loads((REPO / f"docs/schemas/{kind}.json").read_text())


def faults(kind, document):
    return [error.message for error in Draft202012Validator(committed(kind)).iter_errors(document)]


@pytest.mark.parametrize("kind", ["inventory", "job", "playbook"])
@pytest.mark.long
def test_the_committed_schemas_follow_the_models(kind):
    printed = json.loads(run([CONTROL / "bin/clusterctl", "schema", kind]).stdout)
    Draft202012Validator.check_schema(printed)
    assert printed == committed(kind), "run `make docs`"


def test_the_shipped_files_pass():
    files = [REPO / "inventory.toml", REPO / "ppo.toml", *REPO.glob("playbooks/*.toml")]
    for file in [*files, *REPO.glob("examples/**/*.toml")]:
        document = tomllib.loads(file.read_text())
        kind = (
            "playbook"
            if "steps" in document
            else "inventory"
            if {"nodes", "cluster"} & set(document)
            else "job"
        )
        assert faults(kind, document) == [], file


@pytest.mark.parametrize(
    ("kind", "document", "culprit"),
    [
        ("inventory", {"nodes": {"a": {"gpu": 1}}}, "'gpu'"),
        ("inventory", {"nodes": {"a b": {}}}, "'a b'"),
        ("job", PPO | {"train": {"steps": 0}}, "0 is"),
        ("job", PPO | {"engine": "bultin"}, "'bultin'"),
        ("job", {"engine": "command"}, "'command' is a required"),
        ("playbook", {"steps": [{"copy": "a", "too": "~/a"}]}, "'too'"),
    ],
)
def test_a_fault_is_named_once(kind, document, culprit):
    (message,) = faults(kind, document)
    assert culprit in message
