import pytest
import ray

from clusterctl.trainer.sampling import ray_transfer
from clusterctl.trainer.workers.actors import ActorLost, _explain


def test_an_actors_unexpected_error_is_named_and_its_traceback_is_logged(capsys):
    raised = ray.exceptions.RayTaskError("update", "Traceback: in update\nKeyError: 'x'", KeyError("x"))
    error = _explain(raised.as_instanceof_cause(), "learner", "learner 0")  # as ray.get raises it
    assert isinstance(error, ActorLost) and str(error) == "learner 0 failed with KeyError: 'x'"
    assert "in update" in capsys.readouterr().out


def test_an_engines_error_in_a_sync_is_named_with_its_host(monkeypatch):
    def get(*_, **__):
        trace = "Traceback (most recent call last):\nKeyError: 'x'"
        raise ray.exceptions.RayTaskError("load", trace, KeyError("x"), ip="192.0.2.7").as_instanceof_cause()

    monkeypatch.setattr(ray, "get", get)
    with pytest.raises(
        ray_transfer.EngineFailed, match=r"on 192\.0\.2\.7 failed in the weight sync with KeyError"
    ):
        ray_transfer.wait([], 1)
