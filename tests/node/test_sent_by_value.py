"""Nodes have no clusterctl, so Ray must send them `clusterctl.node` by value. See runner/nodes.py."""

import functools
import io
import pkgutil
from importlib import import_module

import pytest
from ray import cloudpickle

from clusterctl import node
from clusterctl.node.runs import accounts

MODULES = [found.name for found in pkgutil.walk_packages(node.__path__, f"{node.__name__}.")]


class NameFinder(cloudpickle.CloudPickler):
    """Notes each object of ours that is pickled as its name, which the receiver would have to import."""

    def __init__(self):
        super().__init__(io.BytesIO())
        self.names = set()

    def persistent_id(self, value):
        """Skips what cannot be pickled: that fails at the sender, so every test of its use shows it."""
        return "skipped" if type(value).__name__ == "Struct" else None

    def reducer_override(self, value):
        reduced = super().reducer_override(value)
        is_ours = str(getattr(value, "__module__", "")).startswith("clusterctl")
        if is_ours and reduced is NotImplemented and hasattr(value, "__qualname__"):
            self.names.add(value.__qualname__)
        return reduced


@pytest.fixture
def sent_by_name():
    def find(value):
        finder = NameFinder()
        finder.dump(value)
        return finder.names

    cloudpickle.register_pickle_by_value(node)
    yield find
    cloudpickle.unregister_pickle_by_value(node)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.long
def test_nothing_is_sent_by_name(name, sent_by_name):
    members = vars(import_module(name)).values()
    assert not sent_by_name([member for member in members if getattr(member, "__module__", None) == name])


def test_a_cached_function_would_be_found(sent_by_name, monkeypatch):
    monkeypatch.setattr(accounts, "_name", functools.cache(accounts._name))
    assert sent_by_name(accounts.own_folder) == {"_name"}


def test_the_nodes_of_the_lab_have_no_clusterctl(make_lab):
    """If they had, no test in the lab would show that something is sent by name."""
    lab = make_lab(1)
    done = lab["n1"].sh(f"{lab.runtime}/bin/python -c 'import clusterctl.node'", check=False)
    assert "ModuleNotFoundError" in done.stderr
