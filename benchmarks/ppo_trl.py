"""TRL's side of ppo.py. It runs FOLDER/job.json, and writes FOLDER/metrics.jsonl under our names."""

import json
import resource
import sys
import time
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from datasets import Dataset
from trl.experimental.ppo import PPOConfig, PPOTrainer

from clusterctl.data import hub
from clusterctl.trainer.model import cpu
from examples.demo.reward import score

UNUSED_TOKEN = "Ā"  # the byte 0. TRL needs a padding token that is not the end of text


class FunctionAsModel(torch.nn.Module):
    """TRL takes only a model as the reward. This one calls the function, so it costs TRL nothing more."""

    base_model_prefix = "body"

    def __init__(self, tokenizer: Any, response_length: int) -> None:
        super().__init__()
        self.tokenizer, self.response_length = tokenizer, response_length
        self.score = torch.nn.Identity()
        self.latest: dict[str, float] = {}

    def body(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> SimpleNamespace:
        tokens, mask = input_ids[:, -self.response_length :], attention_mask[:, -self.response_length :]
        responses = [row[kept] for row, kept in zip(tokens, mask, strict=True)]
        scores = [score("", self.tokenizer.decode(row, skip_special_tokens=True), None) for row in responses]
        self.latest = {"reward/mean": fmean(scores), "response/tokens": int(mask.sum())}
        return SimpleNamespace(
            hidden_states=[torch.tensor(scores)[:, None, None].expand(*input_ids.shape, 1)]
        )


class Record(transformers.TrainerCallback):
    def __init__(self, file: Path, reward: FunctionAsModel) -> None:
        self.file, self.reward = file, reward

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        line = self.reward.latest | {"time/step": time.perf_counter() - self.start, "memory/learner": memory}
        with self.file.open("a") as out:
            print(json.dumps(line), file=out)
        self.start = time.perf_counter()


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    algorithm, rollout, train = job["algorithm"], job["rollout"], job["train"]
    source, options = hub.model_folder(job["model"]["path"]), {}
    if job["tuned"]:
        cpu.tune()
        torch.nn.functional.scaled_dot_product_attention = cpu.attention  # type: ignore[assignment]
        options = {"activation_function": "gelu_pytorch_tanh"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source, padding_side="left", pad_token=UNUSED_TOKEN
    )
    policy, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(source, **options) for _ in range(2)
    )
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1, **options)
    torch.nn.init.zeros_(critic.score.weight)
    groups = [
        {"params": policy.parameters(), "lr": train["lr"]},
        {"params": critic.parameters(), "lr": train["critic_lr"]},
    ]
    texts = [json.loads(line)["prompt"] for line in (folder / "prompts.jsonl").read_text().splitlines()]
    data = Dataset.from_dict({"input_ids": tokenizer(texts)["input_ids"]})
    config = PPOConfig(
        output_dir=str(folder),
        total_episodes=train["steps"] * rollout["prompts"],
        per_device_train_batch_size=rollout["prompts"],
        num_ppo_epochs=train["ppo_epochs"],
        response_length=rollout["max_new_tokens"],
        temperature=rollout["temperature"],
        stop_token="eos",
        kl_coef=algorithm["kl_coef"],
        lam=algorithm["lam"],
        cliprange=algorithm["clip"],
        cliprange_value=algorithm["value_clip"],
        lr_scheduler_type="constant",
        seed=train["seed"],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        num_sample_generations=0,
        save_strategy="no",
        report_to="none",
    )
    reward = FunctionAsModel(tokenizer, rollout["max_new_tokens"])
    PPOTrainer(
        config,
        tokenizer,
        policy,
        reference,
        reward,
        train_dataset=data,
        value_model=critic,
        eval_dataset=data,
        optimizers=(torch.optim.AdamW(groups, weight_decay=0.0, fused=True), None),
        callbacks=[Record(folder / "metrics.jsonl", reward)],
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
