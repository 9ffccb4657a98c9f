import contextlib
import ctypes
import fcntl
import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.lab import Lab, why_not

os.umask(0o022)  # the lab's users read what tests write
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a stray call would start a Ray outside the lab
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Marks each test that uses a lab, so that the quick tier leaves it out."""
    for item in items:
        if {"make_lab", "make_module_lab"} & set(item.fixturenames):
            item.add_marker("lab")


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outside the test's timeout; the other test's ends the wait
def pytest_runtest_protocol(item):
    """No slow test runs beside one that is marked `alone`."""
    with Path(__file__).open() as lock:
        if item.get_closest_marker("slow"):
            fcntl.flock(lock, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may still have the file open


@pytest.fixture(autouse=True)
def free_memory(request):
    """Models trained in this process leave gigabytes in cycles and in glibc's heap, which the labs need."""
    yield
    if request.node.get_closest_marker("slow"):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def _labs():
    if reason := why_not():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Lab(*args, **options))


@pytest.fixture
def make_lab():
    """Makes labs that end with the test; see `Lab` for the arguments."""
    with _labs() as make:
        yield make


@pytest.fixture(scope="module")
def make_module_lab():
    with _labs() as make:
        yield make


@pytest.fixture
def lab(make_lab):
    """Three nodes and an inventory of them. Ray is not started."""
    return make_lab()


@pytest.fixture(scope="module")
def cluster(make_module_lab):
    """A lab of two nodes that is up, shared by the tests of one file."""
    lab = make_module_lab(2)
    lab.run("up")
    return lab
