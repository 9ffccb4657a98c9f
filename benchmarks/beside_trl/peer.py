"""TRL's side. It runs FOLDER/job.json on FOLDER/rows.jsonl, in their order, and writes our metrics.jsonl."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

from benchmarks.beside_trl.reward import digits_and_capitals
from clusterctl.common.data import hub
from clusterctl.trainer.model import cpu

COMMON = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "optim": "adamw_torch_fused",
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "pad_to_multiple_of": None,  # or it pads to 128 tokens, for the sake of cuDNN
    "shuffle_dataset": False,
}


class Record(transformers.TrainerCallback):
    """Writes a line for each step. The time that TRL takes to log is not counted."""

    def __init__(self, file: Path, tokens: list[int] | None = None) -> None:
        self.file, self.tokens = file, tokens  # the tokens of each step, where they are known beforehand

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:  # the summary of the run
            return
        line = {"time/step": self.seconds}
        line["memory/learner"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        if self.tokens:
            line |= {"response/tokens": self.tokens[state.global_step - 1], "loss": logs["loss"]}
        else:
            line["response/tokens"] = round(logs["completions/mean_length"] * args.generation_batch_size)
            line |= {"reward/mean": logs["reward"], "reward/no_signal": logs["frac_reward_zero_std"]}
        with self.file.open("a") as out:
            print(json.dumps(line), file=out)
        self.start = time.perf_counter()


def batching(sequences: int, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options, with as many passes as a step of so many sequences then takes."""
    return options | {"gradient_accumulation_steps": sequences // options["per_device_train_batch_size"]}


def grpo(job: dict, rows: list[dict], options: dict[str, Any], file: Path, **parts: Any) -> Any:
    rollout = job["rollout"]
    config = trl.GRPOConfig(
        num_generations=rollout["samples"],
        max_completion_length=rollout["max_new_tokens"],
        beta=job["algorithm"]["kl_coef"],
        **batching(rollout["prompts"] * rollout["samples"], options),
    )
    parts |= {"train_dataset": Dataset.from_list(rows), "reward_funcs": digits_and_capitals}
    return trl.GRPOTrainer(args=config, callbacks=[Record(file)], **parts)


def sft(job: dict, rows: list[dict], options: dict[str, Any], file: Path, **parts: Any) -> Any:
    size = job["train"]["batch"]
    examples = [example(row, parts["processing_class"]) for row in rows]
    steps = [examples[first : first + size] for first in range(0, len(examples), size)]
    tokens = [sum(sum(one["completion_mask"]) for one in step) for step in steps]
    options |= {"max_length": None, "completion_only_loss": True, "train_sampling_strategy": "sequential"}
    parts["train_dataset"] = Dataset.from_list(examples)
    return trl.SFTTrainer(
        args=trl.SFTConfig(**batching(size, options)), callbacks=[Record(file, tokens)], **parts
    )


def example(row: dict, tokenizer: Any) -> dict[str, list[int]]:
    """Ends with the stop token, as ours does. TRL would also train on the line break after it."""
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    tokens = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"][:-1]
    return {"input_ids": tokens, "completion_mask": [int(at >= len(prompt)) for at in range(len(tokens))]}


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    cpu.tune()
    torch.nn.functional.scaled_dot_product_attention = cpu.attention  # type: ignore[assignment]
    source = hub.model_folder(job["model"]["path"])
    train = job["train"]
    options = {"max_steps": train["steps"], "learning_rate": train["lr"], "seed": train["seed"]}
    options |= {"output_dir": str(folder)} | COMMON | job["trl"]
    trainer = (sft if job.get("task") == "sft" else grpo)(
        job,
        rows,
        options,
        folder / "metrics.jsonl",
        model=transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        processing_class=transformers.AutoTokenizer.from_pretrained(source),
    )
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
