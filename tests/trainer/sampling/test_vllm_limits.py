"""An engine's limits, for models of real sizes on GPUs that are only numbers, and `[rollout.vllm]`."""

import dataclasses
import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from pydantic import ValidationError

from clusterctl.common.config import vllm_options
from clusterctl.common.config.ppo import PpoJob
from clusterctl.trainer.model import loading
from clusterctl.trainer.sampling import Request, vllm, vllm_limits
from clusterctl.trainer.sampling.vllm_limits import DECODE_GRAPHS, GRAPH_BYTES, ModelBytes, limits
from tests.trainer import families
from tests.trainer.sampling.conftest import PROMPT
from tests.trainer.sampling.polling import generate

GIB = 1 << 30
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "1.5B": ("qwen2", (1536, 8960, 28, 12, 2), {"tie_word_embeddings": True}),
    "8B": ("qwen3", (4096, 12288, 36, 32, 8), {}),
    "hybrid 9B": ("qwen3_5_text", (4096, 12288, 32, 16, 4), {}),
}


@pytest.fixture(scope="module")
def skeletons():
    configs = {
        name: transformers.AutoConfig.for_model(kind, **dict(zip(KEYS, sizes, strict=True)), **more)
        for name, (kind, sizes, more) in MODELS.items()
    }
    with torch.device("meta"):
        return {name: transformers.AutoModelForCausalLM.from_config(one) for name, one in configs.items()}


@pytest.fixture(scope="module")
def models(skeletons):
    return {name: ModelBytes.of(model, torch.bfloat16, 1, False) for name, model in skeletons.items()}


def job(engines=1, **rollout):
    document = {"model": {"path": "a/b"}, "data": {"train": "t"}, "reward": {"rule": "math"}}
    rollout = {"prompts": 64, "samples": 8} | rollout
    return PpoJob.model_validate(document | {"rollout": rollout, "placement": {"engines": engines}})


def test_the_sizes_are_those_of_the_real_models(models, skeletons):
    assert models["1.5B"].weights == 2 * 1_543_714_304
    assert (models["8B"].weights, models["8B"].cache, models["8B"].state) == (2 * 8_190_735_360, 147_456, 0)
    assert (models["hybrid 9B"].cache, models["hybrid 9B"].state) == (32 << 10, 48 << 20)
    assert ModelBytes.of(skeletons["8B"], torch.bfloat16, 1, True).weights == pytest.approx(6.4e9, rel=0.01)
    assert ModelBytes.of(skeletons["8B"], torch.bfloat16, 2, False).cache == 147_456 / 2


@pytest.mark.parametrize(
    ("model", "gpu_gib", "settings", "sequences", "tokens"),
    [
        ("1.5B", 80, {}, 512, 8192),
        ("1.5B", 80, {"lag": 1}, 1024, 8192),
        ("1.5B", 80, {"engines": 8}, 128, 8192),
        ("8B", 24, {}, 112, 5120),
        ("hybrid 9B", 24, {}, 36, 3072),
        ("8B", 24, {"vllm": {"max_num_seqs": 6000}}, 6000, 6000),
        ("1.5B", 80, {"vllm": {"max_num_batched_tokens": 300}}, 300, 300),
    ],
)
def test_the_limits_follow_the_job_and_the_gpu(models, model, gpu_gib, settings, sequences, tokens):
    assert limits(job(**settings), models[model], 0.85 * gpu_gib * GIB, 1024) == {
        "max_num_seqs": sequences,
        "max_num_batched_tokens": tokens,
        "compilation_config": {DECODE_GRAPHS: sequences},
    }


def test_the_longest_sequence_and_every_state_fit_beside_the_profile_run(models):
    rng = random.Random(0)
    for _ in range(500):
        model, length = rng.choice(list(models.values())), rng.choice([64, 1024, 32768])
        one = model.cache * length + model.state
        budget = model.weights + one + GIB * (1 + 2 ** rng.uniform(-8, 6))  # `plan` asks for 1 GiB
        chosen = limits(job(prompts=rng.choice([1, 64, 999])), model, budget, length)
        sequences, tokens = chosen["max_num_seqs"], chosen["max_num_batched_tokens"]
        cache = budget - model.weights - GRAPH_BYTES - tokens * model.activations - sequences * model.logits
        assert 1 <= sequences <= tokens and cache >= max(one, sequences * model.state)


def test_graphs_that_the_job_sizes_stay(models):
    for given, added in (({"cudagraph_capture_sizes": [8]}, {}), ({"mode": 3}, {DECODE_GRAPHS: 512})):
        chosen = limits(job(vllm={"compilation_config": given}), models["1.5B"], 70 * GIB, 1024)
        assert chosen["compilation_config"] == given | added


@pytest.mark.slow
@pytest.mark.parametrize("family", families.ALL)
def test_every_family_has_sizes(tmp_path, family):
    source = f"node:{families.save(tmp_path, family)}"
    model = ModelBytes.of(loading.skeleton(source, torch.float32), torch.float32, 1, False)
    assert model.weights == pytest.approx((tmp_path / "model.safetensors").stat().st_size, rel=0.1)
    assert model.cache and bool(model.state) == (family in ("qwen3_5", "mamba beside attention"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "float16"}, "dtype follows from the job; set train.precision"),
        ({"logprobs_mode": "raw_logprobs"}, "logprobs_mode is refused, since the tokens or their log-probs"),
        ({"max_num_seq": 8}, "did you mean max_num_seqs?"),
        ({"enable_trace_replay": True}, "known to keep sampling right; those are async_scheduling, "),
        ({"max_num_seqs": 0}, "must be a whole number above 0, not 0"),
        ({"max_num_seqs": True}, "must be a whole number above 0, not True"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "is 8, below max_num_seqs = 9"),
    ],
)
def test_options_that_are_ours_or_would_make_sampling_wrong_are_refused(options, words):
    with pytest.raises(ValidationError, match=re.escape(words)):
        job(vllm=options)


def test_options_need_vllm_and_are_in_the_manual():
    with pytest.raises(ValidationError, match=r'rollout\.backend is "transformers"'):
        job(vllm={"max_num_seqs": 8}, backend="transformers")
    manual = (Path(__file__).parents[3] / "docs/guides/use-vllm.md").read_text()
    assert [name for name in vllm_options.ALLOWED if f"`{name}`" not in manual] == []


@pytest.mark.vllm
def test_vllm_takes_the_options_and_the_limits(policy, make_engine, capsys, monkeypatch):
    spec = policy.spec()
    spec.job.rollout.vllm = {"max_num_seqs": 3, "enable_prefix_caching": False}
    engine = make_engine(spec)
    assert "note: sampler 0: max_num_seqs = 3, max_num_batched_tokens = " in capsys.readouterr().out
    assert len(generate(engine, [Request(PROMPT, seed) for seed in range(7)], 1.0)) == 7
    engine.end_update()
    assert engine.capacity() == 3 and policy.gap(engine) < 1e-3

    from vllm import EngineArgs
    from vllm.config import CompilationConfig, CUDAGraphMode

    named = {*vllm_options.ALLOWED, *vllm_options.OUR_KEYS, *vllm_options.REFUSED}
    assert named <= {field.name for field in dataclasses.fields(EngineArgs)}

    # The CPU's platform turns graphs off, so they are sized again as a GPU's would be.
    spec = policy.spec(device="cuda")
    spec.job.rollout.prompts = 700
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (24 * GIB, 24 * GIB))
    arguments = vllm_limits.with_limits(spec.job, vllm.engine_arguments(spec), False)
    graphs = arguments.pop("compilation_config")
    config = EngineArgs(**arguments).create_engine_config()
    config.model_config.enforce_eager = False
    config.compilation_config = CompilationConfig(**graphs, cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE)
    config._set_cudagraph_sizes()
    assert config.compilation_config.decode_cudagraph_capture_request_sizes[-1] == 700
    assert vllm_limits.describe(config) == (
        "max_num_seqs = 700, max_num_batched_tokens = 8192, CUDA graphs for up to 700 sequences"
    )
