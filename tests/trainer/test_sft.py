"""SFT in the built-in trainer, on the tiny model, in this process."""

import json

import pytest
import torch
import transformers

from clusterctl.common.data.hub import model_folder
from clusterctl.common.runfolder.protocol import RESUME
from clusterctl.errors import Error
from tests.common.data.kit import load_prompts
from tests.trainer import tiny
from tests.trainer.inprocess import outcome, planned, train

TEMPLATE = (
    "{% for m in messages %}{{ 'r' if m.role == 'assistant' else 's' }} {{ m.content }} <end> t {% endfor %}"
    "{{ 'r ' * add_generation_prompt }}"
)
PAIRS = [{"prompt": "a b c"[: 1 + 2 * (n % 3)], "answer": "yes " * (1 + n % 4) + "d"} for n in range(6)]
CHATS = [
    {
        "prompt": [
            {"role": role, "content": text}
            for role, text in zip(["user", "assistant"] * 2, texts, strict=False)
        ]
    }
    for texts in (["a", "b c"], ["a b", "yes", "c d", "e f g"], ["h", "i", "j", "k"])
]


def sft_job(folder, rows, template=None, data=None, **keys):
    tiny.save_model(folder / "model")
    if template:
        (folder / "model/chat_template.jinja").write_text(template)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = f"node:{folder}/rows.jsonl"
    return {
        "task": "sft",
        "model": {"path": f"node:{folder}/model"},
        "data": {"train": source, "eval": source, "overlap": "allow"} | (data or {}),
        "train": {"steps": 3, "batch": len(rows), "lr": 1e-2} | keys,
        "placement": {"learners": 1},
    }


def own_losses(folder, texts, steps):
    """transformers' loss before each step of torch's AdamW. Words in capitals are the assistant's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    words = [text.split() for text in texts]
    ids = [torch.tensor([tiny.WORDS.index(word.lower()) for word in row]) for row in words]
    labels = [
        row.where(torch.tensor([w.isupper() for w in ws]), -100) for row, ws in zip(ids, words, strict=True)
    ]
    pad, adam = torch.nn.utils.rnn.pad_sequence, torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
    for _ in range(steps + 1):
        loss = model(pad(ids, True), labels=pad(labels, True, -100)).loss
        yield loss.item()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()


PAIR_TEXTS = [f"{row['prompt']} {row['answer'].upper()} <END>" for row in PAIRS]
CHAT_TEXTS = [
    "s a <end> t r B C <END>",
    "s a b <end> t r YES <END> t s c d <end> t r E F G <END>",
    "s h <end> t r I <END> t s j <end> t r K <END>",
]


@pytest.mark.parametrize(
    ("rows", "template", "texts", "keys"),
    [
        (PAIRS, None, PAIR_TEXTS, {"micro_tokens": 9}),
        (CHATS, TEMPLATE, CHAT_TEXTS, {"micro_batch": 1, "gradient_checkpointing": True}),
    ],
    ids=["answers", "whole chats"],
)
def test_the_loss_is_that_of_transformers_on_the_assistants_tokens(tmp_path, rows, template, texts, keys):
    slots = train(planned(sft_job(tmp_path, rows, template, **keys)), tmp_path / "run")
    found = outcome(tmp_path / "run")
    expected = list(own_losses(tmp_path, texts, 3))
    assert [line["loss"] for line in found] + [found[-1]["eval/loss"]] == pytest.approx(expected, rel=1e-4)
    assert found[0]["initial/loss"] == pytest.approx(expected[0], rel=1e-5) and list(slots.groups) == [
        "learner"
    ]


@pytest.mark.long
def test_it_resumes_bit_for_bit_and_keeps_the_lowest_loss(tmp_path):
    document = sft_job(tmp_path, PAIRS, batch=4, steps=4, lora_rank=2) | {
        "checkpoint": {"every": 2, "keep": 1}
    }
    train(planned(document), tmp_path / "whole")
    train(planned(document | {"train": document["train"] | {"steps": 2}}), tmp_path / "broken")
    train(planned(document), tmp_path / "broken", RESUME)
    assert outcome(tmp_path / "broken")[2:] == outcome(tmp_path / "whole")[2:]
    assert [path.name for path in (tmp_path / "whole/checkpoints/best").iterdir()] == ["step-000004"]
    assert (tmp_path / "whole/adapter/adapter_config.json").exists()


def test_an_answer_that_continues_plain_text_keeps_its_indentation(tmp_path):
    words = transformers.AutoTokenizer.from_pretrained(model_folder("distilbert/distilgpt2"))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "def f(x):\n", "answer": "    return x\n"}))
    [example] = load_prompts({"train": f"node:{tmp_path}/rows.jsonl"}, words, "sft")
    assert words.decode(list(example.tokens[: example.prompt_length])) == "def f(x):\n"
    assert (
        words.decode([example.tokens[place] for place in example.trained[0]]) == "    return x<|endoftext|>"
    )


@pytest.mark.parametrize(("data", "lengths"), [({"max_tokens": 8}, (2, 6, 8)), ({}, (60, 61, 70))])
def test_a_long_example_is_counted_and_never_cut(tmp_path, capsys, data, lengths):
    rows = [{"prompt": "a " * length, "answer": "b c d"} for length in lengths]
    train(planned(sft_job(tmp_path, rows, data=data | {"eval": None}, batch=2, steps=2)), tmp_path / "run")
    limit = data.get("max_tokens", 64)  # the model's context
    assert f"2 of 3 examples are longer than data.max_tokens = {limit}" in capsys.readouterr().out
    assert [line["response/tokens"] for line in outcome(tmp_path / "run")] == [4 + 4, 4 + 4]


def test_a_held_out_example_beyond_the_limit_is_scored_whole(tmp_path):
    document = sft_job(tmp_path, PAIRS, data={"max_tokens": 8}, batch=2, steps=1)
    train(planned(document), tmp_path / "run")
    expected = next(own_losses(tmp_path, PAIR_TEXTS, 0))
    assert outcome(tmp_path / "run")[0]["initial/loss"] == pytest.approx(expected, rel=1e-5)


def test_a_resume_reads_other_rows_from_their_start_and_counts_epochs_from_there(tmp_path, capsys):
    document = sft_job(tmp_path, PAIRS[:4], data={"eval": None}, batch=2, steps=None, epochs=2)
    train(planned(document), tmp_path / "run")
    others = [{"prompt": "e", "answer": "f " * count} for count in range(1, 7)]
    document = sft_job(tmp_path, others, data={"eval": None}, batch=2, steps=None, epochs=2)
    for _ in range(2):  # the second has nothing left to do
        train(planned(document), tmp_path / "run", RESUME)
        tokens = [line["response/tokens"] for line in outcome(tmp_path / "run")[4:]]
        assert len(tokens) == 6 and sum(tokens[:3]) == sum(tokens[3:]) == sum(range(2, 8))
    assert capsys.readouterr().out.count("they are read from their start, and the run ends at step 10") == 1


def test_a_base_model_is_saved_with_the_end_of_turn_that_it_has_learned(tmp_path):
    document = sft_job(tmp_path, PAIRS, TEMPLATE.replace("<end>", "<turn>"), steps=1)
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    words.add_tokens(["<turn>"], special_tokens=True)
    tiny.save_model(tmp_path / "model", vocab_size=len(words))
    words.save_pretrained(tmp_path / "model")
    train(planned(document), tmp_path / "run")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "run/model")
    assert saved.eos_token_id == [tiny.END, len(tiny.WORDS)]


@pytest.mark.parametrize(
    ("rows", "template", "message"),
    [
        ([{"prompt": "a"}], None, "there is no column 'answer'"),
        (CHATS, None, "has no chat template"),
        (CHATS, TEMPLATE.replace("{{ m.content }}", "t"), "would drop all or part of message 1"),
        ([{"prompt": CHATS[0]["prompt"][1:]}], TEMPLATE, "begin the chat with a user message"),
        ([{"prompt": "a", "answer": "b " * 70}], None, "has 72 tokens, but the model reads 64"),
    ],
)
def test_rows_that_cannot_be_trained_on_are_refused(tmp_path, rows, template, message):
    with pytest.raises(Error, match=message):
        train(planned(sft_job(tmp_path, rows, template)), tmp_path / "run")


@pytest.mark.parametrize(
    ("more", "named"),
    [({"reward": {"rule": "math"}}, r"\[reward\]"), ({"placement": {"mode": "split"}}, "placement.mode")],
)
def test_keys_of_reinforcement_learning_are_refused(tmp_path, more, named):
    with pytest.raises(ValueError, match=f"it has no {named}; remove it"):
        planned(sft_job(tmp_path, PAIRS) | more)
