"""The check's own rows and verdicts, which need neither a GPU nor vLLM."""

import pytest

from clusterctl.engines.base import Capacity
from clusterctl.jobs.submit import read
from tests.vllm_engine.gpu_check import CHECKS, REPO, STEPS, Failed, judge, settings_of

LOG = "note: weight transfer: ipc\nINFO Sleep mode freed 9.5 GiB memory, 1.0 GiB memory is still in use."


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_a_row_takes_the_gpus_and_the_route_that_it_names(check):
    route = pytest.importorskip("clusterctl.trainer.sampling.vllm_transfer").route
    draft = read(REPO / "ppo.toml", settings_of(check, "org/model", "cuda"))
    launch = draft.engine.prepare(draft.shipment.job, [Capacity("here", 32, 8)])
    assert sum(bundle["GPU"] for bundle in launch.bundles) == check.gpus
    assert check.route == (route(launch.job) if launch.job.rollout.backend == "vllm" else None)


def steps(gap=0.01, kl=0.5):
    return [{"step": step + 1, "rollout/gap": gap, "kl": kl} for step in range(STEPS)]


def test_a_good_run_passes():
    assert judge(CHECKS[0], steps(), LOG, "cuda") == "gap 0.0100, KL 0.500, by ipc, sleep frees 9.5 GiB"


@pytest.mark.parametrize(
    ("metrics", "log", "expected"),
    [
        (steps()[1:], LOG, "steps are missing"),
        (steps(gap=0.2), LOG, "log-probs are 0.200 from"),
        (steps(kl=0), LOG, "hardly moved"),
        (steps(), LOG.replace("ipc", "plain"), "did not go by ipc"),
        (steps(), LOG.replace("9.5", "0.0"), "sleep freed no memory"),
    ],
)
def test_a_bad_run_fails(metrics, log, expected):
    with pytest.raises(Failed, match=expected):
        judge(CHECKS[0], metrics, log, "cuda")
