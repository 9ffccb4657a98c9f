"""The head that takes its gradient in the forward pass, against autograd through whole logits."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from clusterctl.trainer.model import logprobs, networks
from clusterctl.trainer.model.logprobs import FusedLoss, LogitTransform, LogprobHead
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.objectives.sft import Sft
from tests.trainer import tiny
from tests.trainer.inprocess import resolve

TOKENS, WORDS, ROWS = 14, 11, 4
ENDS = [3, 4, 12, 14]  # one response is longer than a chunk


@pytest.fixture
def computed(monkeypatch):
    """Lists how many rows each chunk of logits had, less those of the head's check of itself."""
    rows, make = [], logprobs._Chunk.__init__

    def counted(chunk, own, inputs, settings):
        make(chunk, own, inputs, settings)
        rows.extend([len(chunk.table)] * (chunk.table.shape[1] < 256))

    monkeypatch.setattr(logprobs._Chunk, "__init__", counted)
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", WORDS * ROWS)
    for cached in (logprobs._is_sound, logprobs._report_other_loss):
        cached.cache_clear()
    yield rows
    logprobs._is_sound.cache_clear()


def compare(loss, fused_loss, transform=logprobs.IDENTITY, entropy=False, frozen=False, factor=0.37):
    torch.manual_seed(0)
    layer, hidden = nn.Linear(5, WORDS).requires_grad_(not frozen), torch.randn(TOKENS, 5, requires_grad=True)
    targets, leaves = torch.randint(WORDS, (TOKENS,)), [hidden, *([] if frozen else layer.parameters())]
    logits = layer(hidden) * transform.scale
    logits = transform.cap * (logits / transform.cap).tanh() if transform.cap else logits
    found = LogprobHead(layer, transform)(hidden, targets, 0.6, entropy, fused_loss)
    expected = logprobs.of_logits(logits, targets, 0.6, entropy)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(loss(one).sum() * factor, leaves) for one in (found, expected)))


def by_token(output):
    return (output * torch.linspace(-1, 2, TOKENS)).sin()


def by_response(output):
    return torch.cat([part * part.mean().exp() for part in output[0].tensor_split(ENDS[:-1])])


@pytest.mark.parametrize("transform", [logprobs.IDENTITY, LogitTransform(0.5), LogitTransform(2.0, 1.5)])
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_each_logit_is_computed_once_and_in_chunks(computed, transform, entropy, frozen):
    compare(by_token, FusedLoss(by_token), transform, entropy, frozen)
    assert (sum(computed), max(computed)) == (TOKENS, ROWS)


def test_a_loss_over_whole_responses_repeats_only_the_start_of_one_that_is_longer_than_a_chunk(computed):
    compare(by_response, FusedLoss(by_response, ENDS))
    assert (sum(computed), max(computed)) == (TOKENS + 4, ROWS)


@pytest.mark.parametrize("guess", [by_response, by_token, lambda output: output * 0, torch.log])
def test_a_wrong_guess_of_the_loss_gives_the_right_gradient_and_says_so(computed, capsys, guess):
    compare(by_response, FusedLoss(guess))
    assert "must compute its logits twice" in "".join(capsys.readouterr())


def test_a_loss_of_zero_is_no_wrong_guess(computed):
    compare(by_token, FusedLoss(by_token), factor=0.0)
    assert sum(computed) == TOKENS


def test_a_head_that_fails_its_check_is_not_fused(computed, monkeypatch, capsys):
    monkeypatch.setattr(logprobs._Sums, "scale", lambda *_: None)
    compare(by_token, FusedLoss(by_token))
    assert "fast path off: the fused log-prob head" in "".join(capsys.readouterr())


@pytest.mark.parametrize("transform", [logprobs.IDENTITY, LogitTransform(1.0, 30.0), LogitTransform(8.0)])
def test_the_check_passes_in_bf16(transform):
    assert logprobs._is_sound(torch.device("cpu"), torch.bfloat16, transform)


@pytest.mark.parametrize("loss", ["sft", "ppo", "gspo", "cispo"])
def test_every_objective_computes_its_logits_once_with_the_same_gradient(
    computed, monkeypatch, tmp_path, loss
):
    folder = tiny.save_model(tmp_path, "gpt2")  # its head is tied to its embedding
    policy = networks.Policy(networks.load(f"node:{folder}", torch.float32, torch.device("cpu")))
    algorithm = {"advantage": "grpo", "entropy_coef": 0.1} | ({} if loss == "sft" else {"loss": loss})
    settings = {"model": {"path": f"node:{folder}"}, "data": {"train": "unread.jsonl"}}
    job = resolve(settings, reward={"rule": "math"}, algorithm=algorithm | {"clip": 0.2})
    objective, pairs = (Sft if loss == "sft" else Ppo)(job), tiny.pairs(6)
    lengths = torch.tensor([len(response) for _, response in pairs])
    responses, now = torch.arange(6).repeat_interleave(lengths), policy(Pack.of(pairs), 1.0)[0].detach()
    torch.manual_seed(0)
    columns = {
        name: now + torch.randn_like(now) / 3 for name in ("old_log_prob", "rollout_log_prob", "ref_log_prob")
    }
    pack = Pack.of(pairs, advantages=torch.randn(6)[responses], **columns)

    def gradients(rows):
        monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", rows * len(policy.head.weight))
        computed.clear()
        own = objective.loss("policy", policy, pack).loss
        return torch.autograd.grad(own.mean(), [*policy.parameters()])

    assert_close(gradients(len(now)), gradients(int(lengths.max())))
    assert len(computed) > 2 and sum(computed) == len(now)
