"""`rollout.stop`: a response is the one without the key, up to the token that completes a string."""

import random

import pytest
import tokenizers
import torch
import transformers

from clusterctl.common.config.training import Rollout
from clusterctl.trainer.model import networks
from clusterctl.trainer.sampling import Request
from clusterctl.trainer.sampling.stop_strings import StopStrings
from tests.trainer import families, tiny
from tests.trainer.inprocess import lines, resolve, train
from tests.trainer.sampling.conftest import PROMPT
from tests.trainer.sampling.polling import generate, generate_with_model


def check_cut_at(strings, tokenizer, stopped, free):
    """Returns how many responses a string ended."""
    count = 0
    for short, whole in zip(stopped, free, strict=True):
        texts = [
            tokenizer.decode(whole.tokens[: n + 1], skip_special_tokens=True)
            for n in range(len(whole.tokens))
        ]
        end = next((n + 1 for n, text in enumerate(texts) if any(s in text for s in strings)), None)
        assert short.tokens == whole.tokens[:end]
        assert short.logprobs == pytest.approx(whole.logprobs[:end], abs=1e-4)
        assert short.finished == (whole.finished or end is not None)
        count += end is not None
    return count


@pytest.fixture(scope="module")
def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("<", "/"), (">", "."), ("!", "â")]  # the last is "!" and the first byte of "€"
    vocabulary = {piece: index for index, piece in enumerate(alphabet + [a + b for a, b in merges])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "</call>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(
    ("strings", "sampled", "kept", "text"),
    [
        (["</answer>"], "4</answer> more", "4</answer>", "4</answer>"),
        (["</answer>"], "4</answer>. more", "4</answer>.", "4</answer>"),
        (["</answer>"], "a > b </answer", None, "a > b </answer"),
        (["late", "\n\n"], "a\nb\n\nlate", "a\nb\n\n", "a\nb\n\n"),
        (["Q: "], "A:Q:Q: x", "A:Q:Q: ", "A:Q:Q: "),
        (["答案。"], "答案是答案。好", "答案是答案。", "答案是答案。"),
        (["!"], "a!€", "a!\N{REPLACEMENT CHARACTER}", "a!"),
        (["</call>"], "a<pad>b</call>c", "a<pad>b</call>", "ab</call>"),
        (["ab"], "a" + "<pad>" * 9 + "bc", "a" + "<pad>" * 9 + "b", "ab"),
        ([">"], "a<pad></call>", None, "a"),
    ],
)
def test_the_token_that_completes_a_string(byte_tokenizer, strings, sampled, kept, text):
    stop, tokens = StopStrings(byte_tokenizer, strings), byte_tokenizer.encode(sampled)
    end = next((n for n in range(1, len(tokens) + 1) if stop.completed_by_last(tokens[:n])), None)
    assert (end and byte_tokenizer.decode(tokens[:end])) == kept
    assert stop.text(tokens[:end]) == text


def word_tokenizer(kind):
    """With a decoder that reads a token alone otherwise than among others."""
    decoders = tokenizers.decoders
    if kind == "WordPiece":
        pieces, decoder = ["a", "b", "ab", "##a", "##b", ":", ".", "#", "é"], decoders.WordPiece()
    else:
        pieces = ["a", "b", "▁a", "▁ab", "▁", "▁▁", ":", ":▁", "<0x0A>", "<0xC3>", "<0xA9>"]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        decoder = decoders.Sequence(steps)
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    core.decoder = decoder
    core.add_special_tokens(["<pad>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("kind", ["bytes", "SentencePiece", "WordPiece"])
def test_the_shortcuts_end_a_response_where_decoding_all_of_it_would(byte_tokenizer, kind):
    rng, ended = random.Random(0), 0
    tokenizer = byte_tokenizer if kind == "bytes" else word_tokenizer(kind)
    words = tokenizer.encode("ab </>.\n#é!€<pad>") if kind == "bytes" else range(len(tokenizer))
    for _ in range(400):
        tokens = rng.choices(words, k=30)
        texts = [tokenizer.decode(tokens[:n], skip_special_tokens=True) for n in range(31)]
        string = texts[-1][rng.randrange(10) :][: rng.randint(1, 6)]
        if not string or "\N{REPLACEMENT CHARACTER}" in string:
            continue
        stop = StopStrings(tokenizer, [string])
        end = next((n for n in range(1, 31) if stop.completed_by_last(tokens[:n])), None)
        assert end == next(n for n, text in enumerate(texts) if string in text), (string, texts[-1])
        ended += 1
    assert ended > 100


@pytest.mark.parametrize(("family", "packed"), [("llama", True), ("gemma2", False)])
def test_transformers_stops_there(tmp_path, family, packed):
    model = networks.load(f"node:{families.save(tmp_path, family)}", torch.float32, torch.device("cpu"))
    assert model.forward_pass.packed == packed
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    strings = ["yes", *(f"a {word}" for word in "bcdefghijk")]
    requests = [Request(tokenizer.encode("yes a"), seed) for seed in range(100)]
    arguments = model, requests, 2.0, Rollout(max_new_tokens=8), [tiny.END]
    stopped = generate_with_model(*arguments, StopStrings(tokenizer, strings))
    assert 10 < check_cut_at(strings, tokenizer, stopped, generate_with_model(*arguments)) < 90


def test_the_reward_reads_the_string_and_the_response_counts_as_finished(tmp_path):
    settings = tiny.save_task(tmp_path)
    stop = tiny.WORDS[1:]  # so the first token ends every response, though it is also the last allowed
    train(
        resolve(settings, rollout={"stop": stop, "max_new_tokens": 1}, train={"steps": 1}), tmp_path / "run"
    )
    responses = {line["response"] for line in lines(tmp_path / "run/samples.jsonl")}
    assert len(responses) > 2 and responses <= {"", "ye", *stop}  # "e" is a stop string
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["response/cut_off"] == 0


@pytest.mark.vllm
def test_vllm_stops_there(policy, make_engine):
    from tests.trainer.sampling.test_vllm_sampler import plain_sync

    spec, tokenizer = policy.spec(), transformers.AutoTokenizer.from_pretrained(policy.folder)
    strings = ["A", *(tokenizer.decode([a, b]) for a in (PROMPT[-1], 7, 8, 9) for b in range(2, 64))]
    spec.job.rollout.stop = strings
    engine, requests = make_engine(spec), [Request(PROMPT, seed) for seed in range(60)]
    stopped = generate(engine, requests, 2.0)
    engine.sleep()  # aborted requests leave nothing that hinders a sync
    plain_sync(engine, policy)
    assert [r.tokens for r in generate(engine, requests, 2.0)] == [r.tokens for r in stopped]
    plain_sync(engine, policy)
    engine.stop_strings = None
    assert 10 < check_cut_at(strings, tokenizer, stopped, generate(engine, requests, 2.0)) < 55
