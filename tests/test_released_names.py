"""Every module and public name of the first release still imports, and takes the same arguments."""

import json
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
from pydantic import BaseModel

from tests.fixtures.make_released_names import parameters
from tests.lab import REPO

RELEASED = json.loads((REPO / "tests/fixtures/released_names.json").read_text())


def accepts(now, then):
    """Whether each call that fitted the parameters `then` fits those of `now`."""
    by_position = [
        [word.rstrip("=") for word in words if ":" not in word and "**" not in word] for words in (now, then)
    ]
    defaults = [
        {word.strip(":="): word.endswith("=") or "*" in word for word in words} for words in (now, then)
    ]
    return (
        by_position[0][: len(by_position[1])] == by_position[1]
        and defaults[1].keys() <= defaults[0].keys()
        and all(optional or defaults[1].get(name) is False for name, optional in defaults[0].items())
    )


def fault(module, name, then):
    owner, _, member = name.partition(".")
    if not hasattr(module, owner):
        return "is gone"
    thing = getattr(module, owner)
    if member:
        fields = {field for base in thing.__mro__ for field in getattr(base, "__annotations__", {})}
        if not hasattr(thing, member) and member not in fields:
            return "is gone"
        thing = getattr(thing, member, None)
    if then == "**data":  # a pydantic model, whose signature changes to its fields on first use
        return None if issubclass(thing, BaseModel) else "is no longer a model"
    now = parameters(thing)
    if then is not None and (now is None or not accepts(now.split(), then.split())):
        return f"took ({then}), and takes ({now})"
    return None


@pytest.mark.parametrize("name", RELEASED)
def test_it_imports_with_its_public_names(name):
    assert find_spec(name)
    if name.endswith("vllm_worker") and not find_spec("vllm"):
        pytest.skip("only vLLM's workers import it")
    if name != "clusterctl.__main__":  # which runs as it is imported
        module = import_module(name)
        faults = {public: fault(module, public, then) for public, then in RELEASED[name].items()}
        assert not [f"{public} {text}" for public, text in faults.items() if text]


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("a b= c=", True),
        ("a= b= c:=", True),
        ("a b", False),
        ("a b= c:", False),
        ("b= a=", False),
        ("a", False),
    ],
)
def test_the_comparison_tells_a_wider_signature_from_a_broken_one(now, fits):
    assert accepts(now.split(), ["a", "b="]) is fits


def test_a_moved_module_is_the_same_object_and_still_runs_as_a_program():
    assert import_module("clusterctl.jobs.api") is import_module("clusterctl.remote.ray_api")
    assert import_module("clusterctl.remote.ray_api").__spec__.name == "clusterctl.remote.ray_api"
    done = subprocess.run([sys.executable, "-m", "clusterctl.runner.errand"], capture_output=True, text=True)
    assert "file_request.py" in done.stderr and "sys.argv[1]" in done.stderr
