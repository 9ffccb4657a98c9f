"""Where a node looks for a hub's model: its runtime's client says, or else the documented variables."""

import sys

import pytest

from clusterctl.node.envs import hubs


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "MODELSCOPE_CACHE"):
        monkeypatch.delenv(name, raising=False)


def folder(modelscope, env, **runtime):
    inside = {"python": sys.executable, "activate": None, "env": env} | runtime if runtime else None
    return hubs.look("org/model", modelscope, env, False, inside)["folder"]


@pytest.mark.parametrize(
    ("modelscope", "env"),
    [
        (False, {}),
        (False, {"XDG_CACHE_HOME": "~/x"}),
        (False, {"HF_HOME": "~/h"}),
        (False, {"HF_HUB_CACHE": "$HOME/other cache"}),
        (True, {}),
        (True, {"MODELSCOPE_CACHE": "~/m"}),
    ],
)
def test_a_node_with_no_runtime_agrees_with_the_client(modelscope, env):
    assert folder(modelscope, env) == folder(modelscope, env, python=sys.executable)


@pytest.mark.parametrize(
    ("modelscope", "below"), [(False, "hub/models--org--model"), (True, "models/org--model")]
)
def test_the_client_is_asked_in_the_runtime(tmp_path, monkeypatch, modelscope, below):
    monkeypatch.delattr(hubs, "_defaults")
    activate = "export HF_HOME=~/disk MODELSCOPE_CACHE=~/disk"
    assert folder(modelscope, {}, activate=activate) == f"{tmp_path}/disk/{below}"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_a_runtime_that_cannot_answer_leaves_the_defaults(tmp_path, python):
    assert folder(False, {}, python=python) == f"{tmp_path}/.cache/huggingface/hub/models--org--model"
