"""The memory keys beside the real vLLM."""

from types import SimpleNamespace

import pytest
import torch

from clusterctl.errors import BadInput
from clusterctl.trainer.sampling import EngineSpec, vllm
from tests.trainer import tiny
from tests.trainer.inprocess import outcome, resolve

pytestmark = pytest.mark.vllm
SAVING = {"park_frozen": True, "offload_activations": True, "tile_mlp": True}


def test_the_memory_keys_change_no_result(make_lab):
    lab = make_lab(1)
    job = tiny.save_task(lab.shared, "/mnt/shared")
    # vLLM has no kernel for smaller heads, and with larger weights the model would only repeat one word.
    tiny.save_model(lab.shared / "model", hidden_size=128, initializer_range=0.02)
    for file in (lab.shared / "model").iterdir():
        file.chmod(0o644)
    job |= {"algorithm": {"advantage": "grpo"}, "placement": {"device": "cpu", "learners": 1}}
    job["rollout"]["backend"] = "vllm"
    lab.run("up")

    def run(keys):
        lab.write("job.toml", job | {"train": {"steps": 2, "lr": 3e-3, "lora_rank": 8} | keys})
        return lab.run_dir(lab.json("submit", "job.toml", timeout=400)["id"])

    plain, saving = run({}), run(SAVING)
    log = (saving / "log.txt").read_text()
    for name in ("frozen weights parked in host memory", "activations in host memory", "tiled MLP"):
        assert f"fast path on: {name}" in log
    assert "train.park_frozen = true" in log and outcome(plain)[-1]["kl"] > 0
    for found, expected in zip(outcome(saving), outcome(plain), strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(("share", "error"), [(None, torch.OutOfMemoryError), (0.9, BadInput)])
def test_a_share_that_is_no_longer_free_is_backed_off_if_we_chose_it(settings, monkeypatch, share, error):
    def start(**_):
        from vllm.v1.worker.utils import request_memory

        gpu = SimpleNamespace(total_memory=24 << 30, free_memory=8 << 30, device_="cuda:0")
        cache = SimpleNamespace(resolved_gpu_memory_utilization=0.9, enable_extensible_kv_cache=False)
        request_memory(gpu, cache)

    spec = EngineSpec(resolve(settings, rollout={"gpu_memory_utilization": share}), 0, "float32", [0], False)
    object.__new__(vllm.VllmEngine).preload(spec)
    monkeypatch.setattr("vllm.LLM", start)
    with pytest.raises(error, match="Free memory on device"):
        vllm.VllmEngine(spec)
