import pytest
import torch

from tests.trainer import tiny


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """Of a job on the tiny model."""
    return tiny.save_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(autouse=True)
def one_thread(request):
    """On the tiny model, more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if request.node.get_closest_marker("slow") else 1)
    yield
    torch.set_num_threads(before)
