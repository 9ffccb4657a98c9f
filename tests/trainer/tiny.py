"""A randomly initialised model with a vocabulary of a few words, and a task that it learns in seconds."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<end>", "<unknown>", "yes", *"abcdefghijklmnopqrst"]  # 23: no number of ranks divides it
END = 0
SHAPE = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True, "attention_dropout": 0.5},
    "gpt2": {},  # learnt positions, Conv1D and dropout
    "qwen2": {"num_key_value_heads": 1},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 3},
    "phi": {},  # a bias in the output layer
}
REWARD = """\
def score(prompt, response, answer):
    return response.split().count("yes") / 6
"""


def save_model(folder, family="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def save_judge(policy, folder, labels=1, chat=True):
    """A reward model with the body and the words of `policy`."""
    torch.manual_seed(0)
    classifier = transformers.AutoModelForSequenceClassification
    classifier.from_pretrained(policy, num_labels=labels).save_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(policy)
    words.chat_template = (
        "{% for message in messages %}{{ message.content }} s {% endfor %}" if chat else None
    )
    words.save_pretrained(folder)
    for file in folder.iterdir():
        file.chmod(0o644)
    return folder


def save_task(folder, seen_as=None):
    """Returns a job's settings. `seen_as` is the folder's path on the nodes."""
    save_model(folder / "model")
    prompts = [" ".join(WORDS[3 + start : 4 + start + start % 5]) for start in range(14)]
    for name, rows in (("train", prompts[:10]), ("eval", prompts[10:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": row}) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    for file in folder.rglob("*"):
        file.chmod(0o755)
    there = f"node:{seen_as or folder}"
    return {
        "model": {"path": f"{there}/model"},
        "data": {"train": f"{there}/train.jsonl", "eval": f"{there}/eval.jsonl"},
        "reward": {"function": f"{there}/reward.py:score"},
        "rollout": {"backend": "transformers", "prompts": 4, "samples": 4, "max_new_tokens": 6},
        "train": {"steps": 4, "batch": 8, "lr": 3e-3, "critic_lr": 1e-3},
    }


def pairs(count, seed=0):
    """Ragged (prompt, response) pairs."""
    generator = torch.Generator().manual_seed(seed)

    def tokens():
        length = torch.randint(1, 8, (), generator=generator)
        return torch.randint(len(WORDS), (length,), generator=generator).tolist()

    return [(tokens(), tokens()) for _ in range(count)]


def plain_logprobs(model, prompt, response, temperature=1.0):
    """By the model's own forward pass, on one sequence."""
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]
