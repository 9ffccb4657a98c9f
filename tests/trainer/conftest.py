import pytest

from tests.trainer import tiny


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """Of a job on the tiny model."""
    return tiny.save_task(tmp_path_factory.mktemp("task"))
