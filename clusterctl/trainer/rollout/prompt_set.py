"""The driver's side of the model and the data: the tokenizer, the prompts and their order."""

import contextlib
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import transformers

from clusterctl.config import architecture
from clusterctl.config.ppo import DEFAULT_STEPS, PpoJob
from clusterctl.config.tasks import BuiltinSftJob
from clusterctl.data.prompts import Prompt, load_prompts, load_training_prompts
from clusterctl.errors import BadInput
from clusterctl.runfolder.records import warn
from clusterctl.trainer.model import forward_pass, loading
from clusterctl.trainer.sampling import Response
from clusterctl.trainer.sampling.stop_strings import StopStrings

GENERATION_CONFIG = "generation_config.json"
ORDER, SAMPLING, EVALUATION, CONTINUATION = range(4)  # the uses of randomness


def random(job: PpoJob, use: int, count: int) -> np.random.Generator:
    """All randomness follows from the seed and a count of steps or epochs, so there is no state to save."""
    return np.random.default_rng([job.train.seed, use, count])


def seed_of(job: PpoJob, use: int, *place: int) -> int:
    """Returns a seed below 2**31."""
    return int(np.random.SeedSequence([job.train.seed, use, *place]).generate_state(1)[0] >> 1)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, prompts: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(prompts)


class PromptSet:
    def __init__(self, job: PpoJob) -> None:
        self.job, data = job, job.data
        self.folder = loading.folder_of(job.model.path)
        try:
            if reason := architecture.untrainable(json.loads((self.folder / "config.json").read_bytes())):
                raise BadInput(f"model.path: the built-in trainer cannot train {job.model.path}: {reason}")
            self.config = transformers.AutoConfig.from_pretrained(self.folder)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        except (OSError, ValueError) as error:
            raise BadInput(f"model.path: transformers cannot load {job.model.path}: {error}") from None
        self.stop_strings = StopStrings(self.tokenizer, job.rollout.stop) if job.rollout.stop else None

        needs_answer = isinstance(job, BuiltinSftJob) or bool(job.reward and job.reward.rule)
        self.train = load_training_prompts(data, self.tokenizer, needs_answer)
        self.eval_sets = {
            name: load_prompts(data, source, self.tokenizer, data.eval_split, needs_answer)[
                : data.max_eval_prompts
            ]
            for name, source in data.eval_sets.items()
        }
        self.eval = [prompt for prompts in self.eval_sets.values() for prompt in prompts]
        self.steps = job.train.steps or DEFAULT_STEPS
        if job.train.epochs:
            self.steps = -(-job.train.epochs * len(self.train) // job.rollout.prompts)
        self.longest_prompt = max(len(prompt.tokens) for prompt in self.train + self.eval)
        if not isinstance(job, BuiltinSftJob):  # its examples are checked whole
            self._check()

    @property
    def job_at_real_lengths(self) -> PpoJob:
        """The job, with `data.max_prompt_tokens` lowered to the length of its longest prompt."""
        data = self.job.data.model_copy(update={"max_prompt_tokens": self.longest_prompt})
        return self.job.model_copy(update={"data": data})

    def check_length(self, tokens: int, subject: str, keys: str) -> None:
        """Refuses sequences that the model cannot read."""
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if context and tokens > context:
            raise BadInput(f"{subject} {tokens} tokens, but the model reads {context}; lower {keys}")

    def _check(self) -> None:
        longest, new = self.longest_prompt, self.job.rollout.max_new_tokens
        subject = f"the longest prompt ({longest} tokens) and rollout.max_new_tokens ({new}) make"
        length, keys = longest + new, "rollout.max_new_tokens or data.max_prompt_tokens"
        if self.job.agent:
            length, subject, keys = self.job.length, "an episode may have", "agent.max_tokens"
        self.check_length(length, subject, keys)
        if switch := forward_pass.rope_switch(self.config.get_text_config(), length):
            warn(
                f"this model's RoPE changes beyond {switch} tokens, and sequences reach {length}, so "
                "the sampler and the trainer will differ a little; watch rollout/gap, or keep them shorter"
            )
        if self.job.train.critic_warmup >= self.steps:
            raise BadInput(
                f"train.critic_warmup is {self.job.train.critic_warmup} and the run has {self.steps} steps, "
                "so the policy would never train; lower it"
            )

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        found = [self.tokenizer.eos_token_id, getattr(self.config.get_text_config(), "eos_token_id", None)]
        with contextlib.suppress(OSError):
            found.append(transformers.GenerationConfig.from_pretrained(self.folder).eos_token_id)
        lists = [ids if isinstance(ids, list) else [ids] for ids in found if ids is not None]
        return sorted({token for ids in lists for token in ids})

    def at(self, position: int) -> Prompt:
        """Returns the prompt that comes after `position` others. Each epoch is shuffled anew."""
        epoch, index = divmod(position, len(self.train))
        return self.train[_order(self.job.train.seed, epoch, len(self.train))[index]]

    def draw(self, position: int) -> list[Prompt]:
        """Returns one step's prompts, after `position` have been drawn."""
        return [self.at(position + offset) for offset in range(self.job.rollout.prompts)]

    def text(self, response: Response) -> str:
        """Returns what the reward reads: with a stop string, and without a stop token."""
        tokens = response.tokens
        if self.stop_strings:
            return self.stop_strings.text(tokens[:-1] if tokens[-1] in self.stop_tokens else tokens)
        tokens = tokens[:-1] if response.finished else tokens
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def save_settings(self, folder: Path, dtype: str) -> None:
        """Writes the config, the tokenizer and the other files of a model's folder, but no weights."""
        self.config.dtype = self.config.get_text_config().dtype = dtype
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        for file in [*self.folder.glob(GENERATION_CONFIG), *self.folder.glob("*processor_config.json")]:
            shutil.copyfile(file, folder / file.name)
