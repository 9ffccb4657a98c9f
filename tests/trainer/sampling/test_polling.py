"""Requests that join, end and are aborted while a sampler decodes."""

import pytest
import torch

from clusterctl.common.config.training import Rollout
from clusterctl.trainer.model import networks
from clusterctl.trainer.sampling import Request
from clusterctl.trainer.sampling.decoding import Decoder
from clusterctl.trainer.sampling.responses import ResponseBuilder
from clusterctl.trainer.sampling.stop_strings import StopStrings
from tests.trainer import tiny
from tests.trainer.sampling.conftest import NEW_TOKENS, PROMPT, STOP
from tests.trainer.sampling.polling import generate


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("mistral", {}), ("gemma2", {"num_key_value_heads": 2, "head_dim": 8})],
    ids=["learnt positions", "a window", "padded"],
)
def test_polling_gives_what_one_call_gives(tmp_path, family, changes):
    folder = tiny.save_model(tmp_path, family, **changes)
    model = networks.load(f"node:{folder}", torch.float32, torch.device("cpu"))
    assert model.forward_pass.packed == (family != "gemma2")
    decoder = Decoder(model, Rollout(max_new_tokens=56, max_sequences=5), [tiny.END], None)
    # Some continue a response that has nearly reached the model's last position.
    requests = [Request(p, seed, [3] * (seed % 3 * 26)) for seed, (p, _) in enumerate(tiny.pairs(12))]
    expected, ended = generate(decoder, requests, 1.0), {}
    for key, request in enumerate(requests):
        ended |= decoder.poll({key: request}, 2).ended
    while decoder.queue:
        ended |= decoder.poll({}, 3).ended
    assert not decoder.batch and not list(decoder.rounds)  # nothing holds a KV cache
    for key, (request, response) in enumerate(zip(requests, expected, strict=True)):
        assert (ended[key].tokens, ended[key].finished) == (response.tokens, response.finished)
        assert response.finished or len(request.sampled + response.tokens) == 56
        exact = (
            tiny.plain_logprobs(model, request.prompt + request.sampled, response.tokens)
            if family == "gemma2"
            else None
        )
        assert ended[key].logprobs == pytest.approx(
            response.logprobs if exact is None else exact.tolist(), abs=1e-4
        )


def test_a_stop_string_is_found_across_a_pause(tmp_path):
    import transformers

    tiny.save_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    a, b = tokenizer.encode("a b")
    row = ResponseBuilder(Request([b], 0, [a]), 9, [tiny.END], StopStrings(tokenizer, ["a b"]))
    row.add(b, -1.0)
    assert (row.response().tokens, row.response().finished) == ([b], True)


@pytest.mark.vllm
def test_vllm_goes_on_from_aborted_responses_under_new_weights(policy, make_engine):
    from clusterctl.trainer.sampling import ray_transfer

    engine = make_engine(policy.spec())
    polled = engine.poll({seed: Request(PROMPT, seed) for seed in range(8)}, 5)
    partial = engine.abort()
    assert polled.rounds == 5 and sorted([*polled.ended, *partial]) == list(range(8))
    assert all(response.tokens[-1] == STOP for response in polled.ended.values())
    for response in partial.values():
        ours = policy.logprobs(response.tokens, 1.0)[range(len(response.tokens)), response.tokens]
        assert response.tokens and response.logprobs == pytest.approx(ours.tolist(), abs=1e-3)

    policy.change()
    engine.begin_update()
    for bucket in ray_transfer.buckets(policy):
        engine.load_weights(bucket)
    engine.end_update()
    continued = {100 + key: Request(PROMPT, 100 + key, one.tokens) for key, one in partial.items()}
    ended = engine.poll(continued, 100).ended
    assert ended.keys() == continued.keys() and engine.abort() == {}
    for key, response in ended.items():
        tokens = continued[key].sampled + response.tokens
        assert response.finished or len(tokens) == NEW_TOKENS
        ours = policy.logprobs(tokens, 1.0)[range(len(tokens)), tokens][-len(response.tokens) :]
        assert response.logprobs == pytest.approx(ours.tolist(), abs=1e-3)
