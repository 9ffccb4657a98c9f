"""Builds the SFT examples of many chats, from the file to token ids and a loss mask, by us and by TRL.

Each side runs in a process of its own, and its imports and its tokenizer are not timed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

from clusterctl.common.data.hub import model_folder
from tests.common.chat.families import trl_template

VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = ("qwen2_5", "qwen3", "llama3")


def write_chats(file: Path, count: int, most_turns: int, words: list[str]) -> None:
    rng = random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(3, most))) + "."}

    with file.open("w") as out:
        for _ in range(count):
            messages = [message("system", 15)] if rng.random() < 0.3 else []
            for _ in range(rng.randint(1, most_turns)):
                messages += [message("user", 40), message("assistant", 100)]
            print(json.dumps({"messages": messages}), file=out)


def ours(folder: Path, tokenizer: transformers.PreTrainedTokenizerFast) -> tuple[float, int]:
    from clusterctl.common.config.job_classes import builtin_job
    from clusterctl.common.data.model_files import ModelReader
    from clusterctl.common.data.prompts import PromptBuilder
    from clusterctl.common.data.sets import load_sets
    from clusterctl.common.data.tokenizer import from_transformers

    job = builtin_job(
        {"task": "sft", "model": {"path": "a/b"}, "data": {"train": f"node:{folder}/chats.jsonl"}}
    )
    start = time.perf_counter()
    builder = PromptBuilder(
        job.data, from_transformers(tokenizer, ModelReader("model", folder, online=False))
    )
    examples = load_sets(job, builder).train
    return time.perf_counter() - start, len(examples)


def trl(folder: Path, tokenizer: transformers.PreTrainedTokenizerFast) -> tuple[float, int]:
    """SFTTrainer prepares its data set in its constructor, here with a process for each core."""
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    config = SFTConfig(
        str(folder / "out"),
        assistant_only_loss=True,
        max_length=None,
        dataset_num_proc=os.cpu_count(),
        use_cpu=True,
        activation_checkpointing=False,
        report_to=[],
    )
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        rows = datasets.Dataset.from_json(str(folder / "chats.jsonl"), cache_dir=cache)
        trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
        return time.perf_counter() - start, len(trainer.train_dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=4, help="the most replies in a chat")
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(VOCABULARY))
    if arguments.side:
        side, folder, name = arguments.side
        tokenizer.chat_template = trl_template(name)
        tokenizer.add_tokens(["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], special_tokens=True)
        print(json.dumps({"ours": ours, "trl": trl}[side](Path(folder), tokenizer)))
        return

    words = sorted(word[1:] for word in tokenizer.get_vocab() if word.startswith("Ġ") and word[1:].isascii())
    with tempfile.TemporaryDirectory() as folder:
        write_chats(
            Path(folder, "chats.jsonl"), arguments.chats, arguments.turns, [*filter(str.isalpha, words)]
        )
        small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        transformers.LlamaConfig(max_position_embeddings=10**6, **small).save_pretrained(folder)
        for name in TEMPLATES:
            seconds = {}
            for side in ("ours", "trl"):
                command = [sys.executable, "-m", "benchmarks.examples", "--side", side, folder, name]
                printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                seconds[side], count = json.loads(printed.splitlines()[-1])
                assert count == arguments.chats, count
            ratio = seconds["ours"] / seconds["trl"]
            print(
                f"{name}: ours {seconds['ours']:.1f} s, TRL {seconds['trl']:.1f} s, ratio {ratio:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
