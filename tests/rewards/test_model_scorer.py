import pytest

from clusterctl.common.config.reward import Reward
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import load_scorer
from clusterctl.rewards.base import Completion
from tests.rewards.kit import totals

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<pad>", "user", "assistant", "a", "b", "c"]
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
PROMPTS, RESPONSES = ["a", "b b b", "c a"], ["b c a b", "c", ""]


def save(folder, kind="LlamaForSequenceClassification", chat=CHAT, **settings):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.chat_template = chat
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings = {"num_labels": 1, "pad_token_id": 0, "initializer_range": 1.0, **shape, **settings}
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(vocab_size=len(WORDS), **settings)).eval()
    model.save_pretrained(folder)
    return model


def score(folder):
    return totals(load_scorer(Reward(model=f"node:{folder}")), PROMPTS, RESPONSES, [None] * 3)


def alone(model, text):
    return model(torch.tensor([[WORDS.index(word) for word in text.split()]])).logits.item()


@pytest.mark.parametrize("pad", [0, None])
def test_a_decoder_scores_each_chat_as_it_would_alone(tmp_path, pad):
    model = save(tmp_path, pad_token_id=pad)
    expected = [alone(model, f"user {p} assistant {r}") for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    assert len(set(expected)) == 3
    assert score(tmp_path) == pytest.approx(expected, abs=1e-4)


def test_an_encoder_scores_each_pair_as_it_would_alone(tmp_path):
    model = save(tmp_path, "BertForSequenceClassification", chat=None)
    expected = [alone(model, f"{p} {r}") for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    assert score(tmp_path) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "error", "expected"),
    [
        ({"kind": "LlamaForCausalLM"}, BadInput, "has no weights for score.weight"),
        ({"num_labels": 2}, BadInput, "has 2 outputs, but a reward model has one"),
        ({"max_position_embeddings": 6}, Error, "reads 6 tokens, but a sample has 7"),
    ],
)
def test_an_unfit_model_is_refused(tmp_path, settings, error, expected):
    save(tmp_path, **settings)
    with pytest.raises(error, match=expected):
        score(tmp_path)


def test_a_gpu_that_the_caller_does_not_hold_is_left_alone(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    model = load_scorer(Reward(model=f"node:{tmp_path}"), gpu=False).model
    assert (model.device.type, model.dtype) == ("cpu", torch.float32)


def test_nan_is_named(tmp_path):
    model = save(tmp_path)
    model.score.weight.data.fill_(float("nan"))
    model.save_pretrained(tmp_path)
    with pytest.raises(Error, match="returned nan\n  prompt: 'a'"):
        score(tmp_path)


def test_it_reads_a_chat_as_its_own_messages(tmp_path):
    model = save(tmp_path)
    chat = [
        {"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "b"), ("user", "c")]
    ]
    completion = Completion("a\n\nb\n\nc", "a a", None, conversation=chat)
    [paid] = load_scorer(Reward(model=f"node:{tmp_path}")).grade([completion])
    assert paid.total == pytest.approx(alone(model, "user a assistant b user c assistant a a"), abs=1e-4)
