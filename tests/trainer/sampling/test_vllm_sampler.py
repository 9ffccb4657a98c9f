from collections import Counter

import pytest

from clusterctl.errors import BadInput
from clusterctl.trainer.sampling import Request
from tests.trainer.sampling.conftest import NEW_TOKENS, PROMPT, STOP, WORDS
from tests.trainer.sampling.polling import generate

pytestmark = pytest.mark.vllm
CLOSE = 1e-3


def plain_sync(engine, policy):
    from clusterctl.trainer.sampling.ray_transfer import buckets

    engine.begin_update()
    for bucket in buckets(policy, limit=20_000):  # so that q, k and v come in different buckets
        engine.load_weights(bucket)
    engine.end_update()


def test_responses_keep_the_samplers_contract(policy, make_engine):
    engine = make_engine(policy.spec())
    requests = [Request(PROMPT, seed) for seed in range(300)]
    responses = generate(engine, requests, 2.0)

    assert {response.finished for response in responses} == {True, False}
    assert any(
        0 in response.tokens[:-1] for response in responses
    )  # the tokenizer's own end is no stop token
    for response in responses:
        assert response.finished == (response.tokens[-1] == STOP) and STOP not in response.tokens[:-1]
        assert response.finished or len(response.tokens) == NEW_TOKENS
        assert len(response.logprobs) == len(response.tokens)

    again = generate(engine, requests[4::-1], 2.0)
    assert [response.tokens for response in again] == [response.tokens for response in responses[4::-1]]

    seen, expected = (
        Counter(r.tokens[0] for r in responses),
        policy.logprobs([], 2.0)[0].exp() * len(responses),
    )
    assert sum((seen[word] - expected[word]) ** 2 / expected[word] for word in range(WORDS)) < 2 * WORDS

    (greedy,) = generate(engine, requests[:1], 0.0)
    assert greedy.tokens == policy.logprobs(greedy.tokens, 1.0)[:-1].argmax(-1).tolist()


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_log_probs_match_the_trainers_after_each_sync(policy, make_engine, tensor_parallel):
    engine = make_engine(policy.spec(tensor_parallel=tensor_parallel))
    assert policy.gap(engine) < CLOSE
    for sleeps in (False, True):
        policy.change()
        assert policy.gap(engine) > 0.5  # and this leaves the old weights' prefix in the cache
        if sleeps:
            engine.sleep()
        plain_sync(engine, policy)
        assert policy.gap(engine) < CLOSE


def test_a_sync_that_lacks_a_tensor_fails(policy, make_engine):
    engine = make_engine(policy.spec())
    with pytest.raises(RuntimeError, match=r"model\.norm\.weight"):
        plain_sync(engine, [(name, tensor) for name, tensor in policy if name != "model.norm.weight"])


def test_a_layout_that_the_model_cannot_take_is_bad_input(policy, make_engine):
    with pytest.raises(BadInput, match=r"(?s)attention heads \(4\).*placement\.tensor_parallel"):
        make_engine(policy.spec(tensor_parallel=3))


def test_no_usage_report_is_sent(policy, make_engine):
    make_engine(policy.spec())
    from vllm.usage.usage_lib import is_usage_stats_enabled

    assert not is_usage_stats_enabled()
