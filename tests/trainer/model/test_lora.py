"""What LoRA learns in bf16 reaches the sampler and the exported model, however small it is."""

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from clusterctl.common.config.training import Train
from clusterctl.trainer.model import lora, networks
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.weights import AdapterWeights
from clusterctl.trainer.sampling import EngineSpec, Request, ray_transfer
from clusterctl.trainer.sampling.transformers import TransformersEngine
from tests.trainer import small_changes, tiny
from tests.trainer.inprocess import outcome, resolve, train
from tests.trainer.sampling.polling import generate

LORA = {"precision": "bf16", "lora_rank": 4}


def adapted(folder, dtype=torch.bfloat16):
    return networks.make_trainable(networks.load(f"node:{folder}", dtype, torch.device("cpu")), Train(**LORA))


@pytest.mark.long
def test_a_change_that_bf16_would_round_away_moves_the_trainer_and_the_sampler(settings, tmp_path):
    model = adapted(tiny.save_model(tmp_path, "qwen2", **small_changes.SHAPE))
    job = resolve(settings, model={"path": f"node:{tmp_path}"}, train=LORA, rollout={"max_new_tokens": 1})
    engine = TransformersEngine(EngineSpec(job, 0, "bfloat16", [], False))

    def sampled(prompts):
        for bucket in ray_transfer.buckets(AdapterWeights(model)):
            engine.load_weights(bucket)
        responses = generate(engine, [Request(prompt, seed) for seed, prompt in enumerate(prompts)], 1.0)
        return [(response.tokens[0], response.logprobs[0]) for response in responses]

    shares = small_changes.shares_that_arrive(model, tmp_path, sampled)
    assert shares == pytest.approx({"sampler": 1, "trainer": 1}, abs=0.1)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_the_adapter_has_in_bf16_the_gradients_that_peft_finds_in_fp32(tmp_path, family):
    narrow, wide = adapted(tiny.save_model(tmp_path, family)), adapted(tmp_path, torch.float32)
    for layer in lora.layers(narrow).values():
        torch.nn.init.normal_(layer.lora_B[lora.ADAPTER].weight, std=0.05)
    wide.load_state_dict(narrow.state_dict())
    gradients = []
    for model in (narrow, wide):
        networks.Policy(model)(Pack.of(tiny.pairs(8)), 1.0)[0].sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()


def test_the_exported_model_has_all_of_a_small_change(settings, tmp_path):
    train(resolve(settings, train=LORA | {"lr": 1e-5, "steps": 2}), tmp_path)
    assert outcome(tmp_path)[0]["kl"] == 0
    base = safetensors.torch.load_file(settings["model"]["path"].removeprefix("node:") + "/model.safetensors")
    merged = safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    adapter = safetensors.torch.load_file(tmp_path / "adapter" / lora.WEIGHTS_FILE)
    layer = "model.layers.0.mlp.up_proj"
    up, down = (adapter[f"base_model.model.{layer}.lora_{side}.weight"].float() for side in "BA")
    change = merged[f"{layer}.weight"] - base[f"{layer}.weight"].bfloat16()
    assert 1e-6 < change.square().mean().sqrt() < 3e-5
    assert_close(change, 2 * up @ down, atol=3e-8, rtol=0)
