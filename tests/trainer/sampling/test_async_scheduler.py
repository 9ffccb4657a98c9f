"""Our engine on the scheduler that vLLM uses on GPUs, where a batch is always scheduled ahead."""

import random

import pytest
import transformers

from clusterctl.errors import Error
from clusterctl.trainer.sampling import Request, Response, vllm
from clusterctl.trainer.sampling.stop_strings import StopStrings
from tests.trainer.sampling.conftest import PROMPT, STOP, WORDS
from tests.trainer.sampling.polling import generate

pytestmark = pytest.mark.vllm
LONGEST = 150
STRINGS = ["AB", "C2", "Z"]


@pytest.fixture
def engine(policy, make_engine, monkeypatch):
    """Its limits are so tight that requests wait, prompts are cut in chunks, and the cache runs out."""
    usual = vllm.engine_arguments
    more = {
        "distributed_executor_backend": "tests.trainer.sampling.null_executor.NullExecutor",
        "num_gpu_blocks_override": 12,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 200,
    }
    monkeypatch.setattr(vllm, "engine_arguments", lambda spec: usual(spec) | more)
    spec = policy.spec()
    spec.job.rollout.max_new_tokens = LONGEST
    engine = make_engine(spec)
    engine.executor = engine.llm.llm_engine.model_executor
    engine.executor.text = random.Random(0).choices(range(WORDS), k=5000)
    engine.tokenizer = transformers.AutoTokenizer.from_pretrained(policy.folder)
    assert type(engine.llm.llm_engine.engine_core.engine_core.scheduler).__name__ == "AsyncScheduler"
    return engine


def expected(engine, request):
    tokens, logprobs, finished = list(request.sampled), [], False
    while not finished and len(tokens) < (request.limit or LONGEST):
        token, logprob = engine.executor.draw(request.seed, request.prompt + tokens)
        tokens.append(token)
        logprobs.append(logprob)
        text = engine.tokenizer.decode(tokens, skip_special_tokens=True) if engine.stop_strings else ""
        finished = token == STOP or any(string in text for string in STRINGS)
    return Response(tokens[len(request.sampled) :], logprobs, finished)


def sync(engine):
    engine.begin_update()
    engine.executor.change_weights()
    engine.end_update()


def test_each_token_is_exact_through_pauses_sleep_and_new_weights(engine):
    rng, ends = random.Random(0), set()
    for trial in range(40):
        engine.stop_strings = StopStrings(engine.tokenizer, STRINGS) if trial % 2 else None
        running = {}
        for key in range(rng.randint(1, 30)):  # the keys of the last trial come again
            prompt, sampled = PROMPT[: rng.choice([1, 100, 250, 300])], [5] * rng.choice([0, 0, 3])
            running[key] = Request(prompt, rng.randrange(1000), sampled, rng.choice([None, None, 4, 20]))
            for done, response in engine.poll({key: running[key]}, rng.choice([1, 1, 7, None])).ended.items():
                assert response == expected(engine, running.pop(done))
                ends.add("stop token" if response.tokens[-1] == STOP else response.finished)
        partial = engine.abort()
        assert partial.keys() == running.keys()
        for key, response in partial.items():
            whole, count = expected(engine, running[key]), len(response.tokens)
            assert count < len(whole.tokens)
            assert response == Response(whole.tokens[:count], whole.logprobs[:count], False)
        if rng.random() < 0.5:
            engine.sleep()
        sync(engine)
        assert not engine.executor.rows
    assert ends == {"stop token", True, False}
    assert engine.executor.cached_tokens and engine.executor.preemptions


def test_a_sync_may_follow_the_last_response_with_no_abort(engine):
    engine.stop_strings = StopStrings(engine.tokenizer, STRINGS)
    for seed in range(12):
        requests = [Request(PROMPT, seed), Request(PROMPT, seed + 100)]
        assert generate(engine, requests, 1.0) == [expected(engine, request) for request in requests]
        sync(engine)

    polled = engine.poll({0: Request(PROMPT, 0, limit=3)}, None)
    assert (polled.tokens, polled.prefilled, engine.capacity()) == (len(polled.ended[0].tokens), 300, 8)

    engine.executor.change_weights()  # with no reset of the cache, which the executor must notice
    with pytest.raises(AssertionError, match="a stale prefix"):
        generate(engine, requests, 1.0)


def test_a_vllm_that_lacks_a_private_part_is_named(engine, monkeypatch):
    from clusterctl.trainer.sampling.vllm_requests import RunningRequests

    with monkeypatch.context() as patch, pytest.raises(Error, match=r"has no `.*batch_queue`.*vllm==0\.35"):
        patch.delattr(engine.llm.llm_engine.engine_core.engine_core, "batch_queue")
        RunningRequests(engine.llm)
