"""The driver's side of the model and the data: the tokenizer, the prompts and their order."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import transformers

from clusterctl.config.ppo import DEFAULT_STEPS, PpoJob
from clusterctl.errors import BadInput
from clusterctl.trainer import models
from clusterctl.trainer.data import Prompt, load_prompts
from clusterctl.trainer.sampling import Response

GENERATION_CONFIG = "generation_config.json"
ORDER, SAMPLING, EVALUATION = range(3)  # the uses of randomness


def random(job: PpoJob, use: int, count: int) -> np.random.Generator:
    """All randomness follows from the seed and a count of steps or epochs, so there is no state to save."""
    return np.random.default_rng([job.train.seed, use, count])


class Task:
    def __init__(self, job: PpoJob) -> None:
        self.job, data = job, job.data
        self.folder = models.folder_of(job.model.path)
        try:
            self.config = transformers.AutoConfig.from_pretrained(self.folder)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        except (OSError, ValueError) as error:
            raise BadInput(f"model.path: transformers cannot load {job.model.path}: {error}") from None

        needs_answer = job.reward.rule is not None
        self.train = load_prompts(data, data.train, self.tokenizer, data.train_split, needs_answer)
        self.eval: list[Prompt] = []
        if data.eval:
            self.eval = load_prompts(data, data.eval, self.tokenizer, data.eval_split, needs_answer)
            self.eval = self.eval[: data.max_eval_prompts]
        self.steps = job.train.steps or DEFAULT_STEPS
        if job.train.epochs:
            self.steps = -(-job.train.epochs * len(self.train) // job.rollout.prompts)
        self._check()

    def _check(self) -> None:
        longest = max(len(prompt.tokens) for prompt in self.train + self.eval)
        new = self.job.rollout.max_new_tokens
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if context and longest + new > context:
            raise BadInput(
                f"the longest prompt ({longest} tokens) and rollout.max_new_tokens ({new}) make "
                f"{longest + new}, but the model reads {context}; "
                "lower rollout.max_new_tokens or data.max_prompt_tokens"
            )
        if self.job.train.critic_warmup >= self.steps:
            raise BadInput(
                f"train.critic_warmup is {self.job.train.critic_warmup} and the run has {self.steps} steps, "
                "so the policy would never train; lower it"
            )

    @property
    def stop_tokens(self) -> list[int]:
        found = [self.tokenizer.eos_token_id, getattr(self.config.get_text_config(), "eos_token_id", None)]
        with contextlib.suppress(OSError):
            found.append(transformers.GenerationConfig.from_pretrained(self.folder).eos_token_id)
        lists = [ids if isinstance(ids, list) else [ids] for ids in found if ids is not None]
        return sorted({token for ids in lists for token in ids})

    def draw(self, position: int) -> list[Prompt]:
        """One step's prompts, after `position` have been drawn. Each epoch has an order of its own."""
        prompts: list[Prompt] = []
        while lacking := self.job.rollout.prompts - len(prompts):
            epoch, start = divmod(position + len(prompts), len(self.train))
            order = random(self.job, ORDER, epoch).permutation(len(self.train))
            prompts += [self.train[index] for index in order[start : start + lacking]]
        return prompts

    def text(self, response: Response) -> str:
        tokens = response.tokens[:-1] if response.finished else response.tokens
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def save_settings(self, folder: Path, dtype: str) -> None:
        """All that a model's folder holds but the weights."""
        self.config.dtype = dtype
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if (self.folder / GENERATION_CONFIG).exists():
            shutil.copyfile(self.folder / GENERATION_CONFIG, folder / GENERATION_CONFIG)
