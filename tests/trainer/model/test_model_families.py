"""Each architecture's log-probs, gradients, samples and export, against its own forward pass."""

import json

import peft
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from clusterctl.common.config.training import Rollout, Train
from clusterctl.common.runfolder import protocol
from clusterctl.errors import BadInput
from clusterctl.trainer.model import forward_pass, networks
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.weights import PolicyWeights
from clusterctl.trainer.sampling import Request
from tests.trainer import families, tiny
from tests.trainer.inprocess import outcome, resolve, sender, train
from tests.trainer.sampling.polling import generate_with_model

CPU = torch.device("cpu")
PAIRS = [
    ([3, 4, 5, 6, 7, 8, 9], [10, 11, 12, 13, 14, 15]),
    ([5], [6, 7]),
    ([9, 8, 7], [6, 5, 4, 3, 9, 8, 7, 6]),
]
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def load(folder, length=None):
    return networks.load(f"node:{folder}", torch.float32, CPU, length=length)


@pytest.fixture(scope="module", params=families.ALL)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("model"), name)


def test_training_has_the_logprobs_and_gradients_of_the_models_own_forward_pass(folder, name):
    model = networks.make_trainable(load(folder), Train(gradient_checkpointing=True))
    plain = families.plain(folder, name)
    assert families.ALL[name][3] in str(model.forward_pass)
    found = networks.Policy(model)(Pack.of(PAIRS), 0.7)[0]
    expected = torch.cat([tiny.plain_logprobs(plain, *pair, 0.7) for pair in PAIRS])
    assert_close(found, expected, **CLOSE)
    found.mean().backward()
    expected.mean().backward()
    assert_close(*({key: p.grad for key, p in one.named_parameters()} for one in (model, plain)), **CLOSE)


@pytest.mark.long
def test_the_sampler_has_the_logprobs_of_the_models_own_forward_pass(folder, name):
    model, plain = load(folder), families.plain(folder, name)
    prompts = [[3, 4, 5, 6, 7, 8, 9, 10, 11], [5], [9, 8], [5]]  # none crosses the long RoPE's switch
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    responses = generate_with_model(model, requests, 0.8, Rollout(max_new_tokens=6), [tiny.END, 5])
    for request, response in zip(requests, responses, strict=True):
        assert response.finished == (response.tokens[-1] in (tiny.END, 5))
        assert response.finished or len(response.tokens) == 6
        expected = tiny.plain_logprobs(plain, request.prompt, response.tokens, 0.8)
        assert_close(torch.tensor(response.logprobs), expected, **CLOSE)


def test_the_weights_leave_as_the_checkpoint_has_them(folder):
    weights = PolicyWeights(load(folder))
    assert_close(dict(weights), safetensors.torch.load_file(folder / "model.safetensors"), atol=0, rtol=0)
    assert weights.metadata() == [(key, tensor.dtype, tuple(tensor.shape)) for key, tensor in weights]


@pytest.mark.long
def test_a_lora_run_leaves_a_model_and_an_adapter_that_agree(folder, name, settings, tmp_path):
    changes = {"lora_rank": 2, "steps": 2, "lr": 1e-2, "batch": 16}
    train(resolve(settings, model={"path": f"node:{folder}"}, train=changes), tmp_path)
    before = tiny.plain_logprobs(families.plain(folder, name), *PAIRS[0])
    merged = tiny.plain_logprobs(families.plain(tmp_path / "model", name), *PAIRS[0])
    adapted = peft.PeftModel.from_pretrained(families.plain(folder, name), tmp_path / "adapter")
    assert_close(tiny.plain_logprobs(adapted, *PAIRS[0]), merged, **CLOSE)
    assert (merged - before).abs().max() > 1e-3
    assert all(line["policy/first_ratio"] == pytest.approx(1, abs=1e-4) for line in outcome(tmp_path))


@pytest.mark.parametrize(
    ("name", "changes", "limit"),
    [("phi3", {}, 8), ("window in the mask", {"sliding_window": 40}, 40)],
)
def test_a_model_is_packed_for_as_long_as_that_is_exact(tmp_path, name, changes, limit):
    folder = families.save(tmp_path, name, **changes)
    assert load(folder, limit).forward_pass.packed
    assert not load(folder, limit + 1).forward_pass.packed


def test_the_jobs_real_lengths_decide_and_the_choice_is_printed(settings, tmp_path, capsys):
    model = {"path": f"node:{families.save(tmp_path / 'model', 'phi3')}"}
    for new, way in ((3, "packed, with torch's attention"), (4, "the model's own, one sequence at a time")):
        job = resolve(settings, model=model, rollout={"max_new_tokens": new}, train={"steps": 1})
        train(job, tmp_path / str(new))  # the longest prompt has 5 tokens
        assert f"note: forward pass: {way}" in capsys.readouterr().out


def test_a_cap_too_mild_to_show_in_the_logits_is_found(tmp_path):
    folder = families.save(tmp_path, "capped logits", final_logit_softcapping=300.0)
    assert load(folder).forward_pass.logits.cap == 300


def test_state_that_passes_between_sequences_is_found_where_the_config_does_not_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(forward_pass, "PACKABLE_LAYERS", {"hybrid", "full_attention"})
    way = load(families.save(tmp_path, "mamba beside attention")).forward_pass
    assert "carry state from one sequence to the next" in str(way)


@pytest.mark.parametrize(("name", "stage"), [("qwen3_moe", 2), ("mixtral", 3)])
@pytest.mark.long
def test_a_released_checkpoint_with_lora_on_routed_experts_goes_on_and_exports_them(
    settings, tmp_path, monkeypatch, name, stage
):
    monkeypatch.setattr("clusterctl.trainer.sampling.transformers.sender", sender)
    base = families.save(tmp_path / "base", name)

    def job(steps):
        changes = {"lora_rank": 2, "steps": steps, "lr": 1e-2, "zero_stage": stage if steps > 1 else 2}
        return resolve(settings, model={"path": f"node:{base}"}, train=changes)

    released = job(1)
    released.train._lora_on_experts = True
    train(released, tmp_path)
    train(job(2), tmp_path, protocol.RESUME)
    merged, plain = families.plain(tmp_path / "model", name), families.plain(base, name)
    assert not torch.equal(*(model.model.layers[0].mlp.experts.down_proj for model in (merged, plain)))
    adapted = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter")
    assert_close(tiny.plain_logprobs(adapted, *PAIRS[0]), tiny.plain_logprobs(merged, *PAIRS[0]), **CLOSE)


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    config = json.loads((families.save(tmp_path, "mistral") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(BadInput, match=r"lacks 9 of the weights .* such as model\.layers\.2\."):
        load(tmp_path)
