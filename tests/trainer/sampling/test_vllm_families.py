"""A learner's weights reach a real vLLM engine, for each architecture."""

from types import SimpleNamespace

import pytest

from clusterctl.trainer.sampling import EngineSpec, Request
from tests.trainer.sampling.polling import generate

pytestmark = pytest.mark.vllm
PROMPTS = [[3 + (7 * row + place) % 20 for place in range(10)] for row in range(8)]
NAMES = ["qwen2", "qwen3", "qwen3_moe", "qwen3_5", "llama", "mistral", "mixtral", "gemma2", "gemma3"]
NAMES += ["gpt_oss", "phi3", "deepseek_v3"]


@pytest.fixture
def start(tmp_path, make_engine, monkeypatch):
    """Starts a learner and an engine of a model, and connects them."""
    import ray
    import torch

    from clusterctl.trainer.model import networks
    from clusterctl.trainer.objectives.ppo import Ppo
    from clusterctl.trainer.workers.learner import Learner
    from tests.trainer import families, inprocess, tiny

    monkeypatch.setattr(ray, "get", lambda values, timeout: values)
    monkeypatch.setattr(ray, "put", lambda value: value)

    def start(name, new_tokens=12, **train):
        (families.save if name in families.ALL else tiny.save_model)(tmp_path, name, **train.pop("model", {}))
        settings = {
            "model": {"path": f"node:{tmp_path}"},
            "data": {"train": "unused"},
            "reward": {"rule": "math"},
        }
        job = inprocess.resolve(
            settings,
            data={"max_prompt_tokens": 10},
            rollout={"backend": "vllm", "max_new_tokens": new_tokens},
            algorithm={"kl_coef": 0},
            train=train,
        )
        learner = Learner(job, 0, 1, Ppo(job).loss)  # without DeepSpeed, since vLLM has this process's group
        model = networks.load(
            job.model.path, getattr(torch, learner.dtype()), learner.device, length=job.length
        )
        learner.model = networks.make_trainable(model, job.train)
        engine = make_engine(EngineSpec(job, 0, learner.dtype(), [], False))
        handle = SimpleNamespace(load_weights=SimpleNamespace(remote=engine.load_weights))
        learner.connect("clusterctl.trainer.sampling.vllm", [handle], engine.form())
        return learner, engine

    return start


def sync(learner, engine):
    engine.begin_update()
    sent = learner.send_weights()
    engine.end_update()
    assert engine.checksums() == [sent]


def sample(engine):
    """The responses as a pack, and the engine's log-probs of them."""
    import torch

    from clusterctl.trainer.model.packing import Pack

    responses = generate(engine, [Request(prompt, seed) for seed, prompt in enumerate(PROMPTS)], 1.0)
    pack = Pack.of([(prompt, response.tokens) for prompt, response in zip(PROMPTS, responses, strict=True)])
    return pack, torch.tensor([response.logprobs for response in responses]).flatten()


def gap(learner, engine):
    from clusterctl.trainer.model.networks import Policy

    pack, theirs = sample(engine)
    return (Policy(learner.model)(pack, 1.0)[0] - theirs).abs().mean().item()


def shake(learner, std):
    import torch

    torch.manual_seed(1)
    for parameter in learner.model.parameters():
        parameter.data += torch.randn_like(parameter) * std * parameter.requires_grad


@pytest.mark.parametrize("name", NAMES)
def test_the_engine_has_the_trainers_logprobs_after_a_sync(start, name):
    bf16 = name == "qwen3_5"  # its CPU kernels have nothing else
    learner, engine = start(name, precision="bf16" if bf16 else "fp32")
    for _ in range(2):
        shake(learner, 0.05)
        assert gap(learner, engine) > 0.1
        sync(learner, engine)
        assert gap(learner, engine) < (0.03 if bf16 else 1e-3)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5", "gemma3", "qwen3_moe"])
def test_in_bf16_the_engine_applies_the_adapter_itself_or_samples_in_fp32(start, name, capsys):
    learner, engine = start(name, precision="bf16", lora_rank=4)
    assert engine.form() == ("checkpoint" if name == "qwen3_moe" else "adapter")
    assert ("so it samples in fp32" in capsys.readouterr().out) == (name == "qwen3_moe")
    for sleeps in (False, True):
        shake(learner, 0.05)
        assert gap(learner, engine) > 0.1
        if sleeps:
            engine.sleep()
        sync(learner, engine)
        assert gap(learner, engine) < 0.03


@pytest.mark.parametrize(("name", "form"), [("qwen2", "adapter"), ("gpt2", "checkpoint")])
def test_a_lora_change_that_bf16_would_round_away_reaches_the_engine(start, tmp_path, name, form):
    """vLLM has no LoRA for GPT-2."""
    from tests.trainer import small_changes

    learner, engine = start(name, 1, precision="bf16", lora_rank=4, model=small_changes.SHAPE)
    assert engine.form() == form

    def sampled(prompts):
        sync(learner, engine)
        responses = generate(engine, [Request(prompt, seed) for seed, prompt in enumerate(prompts)], 1.0)
        return [(response.tokens[0], response.logprobs[0]) for response in responses]

    shares = small_changes.shares_that_arrive(learner.model, tmp_path, sampled)
    assert shares == pytest.approx({"sampler": 1, "trainer": 1}, abs=0.1)


@pytest.mark.parametrize("task", ["eval", "ppo"])
def test_a_lora_runs_model_keeps_its_small_change_in_bf16(tmp_path, make_engine, task):
    """An evaluation gets the base with the adapter, and further training the weights of its learners."""
    import torch

    from tests.trainer import inprocess, lora_runs

    run = lora_runs.make(tmp_path)
    settings = {"task": task, "model": {"path": f"node:{run.model}"}, "reward": {"rule": "math"}}
    job = inprocess.resolve(
        settings,
        data={"train": "unused", "eval": "unused", "max_prompt_tokens": 10},
        rollout={"backend": "vllm", "max_new_tokens": 1},
        train={"precision": "bf16", "lora_rank": 8},
    )
    engine = make_engine(EngineSpec(job, 0, "bfloat16", [], False))
    rows = [*range(len(lora_runs.PROMPTS))] * 5
    responses = generate(
        engine, [Request(lora_runs.PROMPTS[row], seed) for seed, row in enumerate(rows)], 1.0
    )
    places = rows, [response.tokens[0] for response in responses]
    seen = torch.tensor([response.logprobs[0] for response in responses]) - run.before[places]
    true = (run.after - run.before)[places]
    assert (seen @ true / true.square().sum()).item() == pytest.approx(1, abs=0.15)
    assert bool(engine.stored_adapter) == (task == "eval")
