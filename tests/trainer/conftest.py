import pytest
import torch

from tests.trainer import tiny


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """Of a job on the tiny model."""
    return tiny.save_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(autouse=True)
def one_thread():
    """With small models and another test file beside them, more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
