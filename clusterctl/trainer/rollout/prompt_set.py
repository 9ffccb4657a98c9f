"""The driver's side of the model and the data: the tokenizer, the prompts and their order."""

import functools
import hashlib
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import transformers

from clusterctl.common.config import architecture
from clusterctl.common.config.limits import LONGEST_EPISODE, NO_LIMIT, with_limits
from clusterctl.common.config.train_job import DEFAULT_STEPS, TrainJob
from clusterctl.common.data.model_files import ModelReader
from clusterctl.common.data.prompts import Prompt, PromptBuilder
from clusterctl.common.data.sets import fits, load_sets
from clusterctl.common.data.tokenizer import from_transformers
from clusterctl.common.runfolder.records import warn
from clusterctl.errors import BadInput
from clusterctl.trainer.checkpoints import DataRecord, SavedCheckpoint
from clusterctl.trainer.model import forward_pass, loading
from clusterctl.trainer.ranking import ranking_digest
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.sampling import Response
from clusterctl.trainer.sampling.stop_strings import StopStrings

GENERATION_CONFIG = "generation_config.json"

# The uses of randomness. Each has a stream of its own.
ORDER = 0  # of the training rows
SAMPLING = 1  # a step's responses and minibatches
EVALUATION = 2
CONTINUATION = 3  # responses that may go on across steps


def random(job: TrainJob, use: int, count: int) -> np.random.Generator:
    """Returns the generator for one use, in the step or epoch `count`.

    All randomness follows from the job's seed and such a count, so a checkpoint has no random state to save.
    """
    return np.random.default_rng([job.train.seed, use, count])


def seed_of(job: TrainJob, use: int, *place: int) -> int:
    """Returns a seed below 2**31, which follows from the job's seed, the use and these numbers."""
    [state] = np.random.SeedSequence([job.train.seed, use, *place]).generate_state(1)
    return int(state >> 1)


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, prompts: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(prompts)


def _digest(prompts: list[Prompt]) -> str:
    """Returns a hash of the prompts' rows."""
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(ascii(sorted(prompt.conversation.row.items())).encode())
    return digest.hexdigest()


class PromptSet:
    """A job's training and held-out prompts, with the tokenizer and the model's config.

    Its `job` has every limit of length filled in.
    """

    def __init__(self, job: TrainJob) -> None:
        self.folder = loading.folder_of(job.model.path)
        self._load_config_and_tokenizer(job.model.path)
        stops = job.sampling.rollout.stop if job.kind.samples else []
        self.stop_strings = StopStrings(self.tokenizer, stops) if stops else None

        reader = ModelReader(job.model.path, self.folder, online=False)
        own = from_transformers(self.tokenizer, reader)
        text_config = self.config.get_text_config()
        self.context = getattr(text_config, "max_position_embeddings", None) or own.context
        self.builder = PromptBuilder(job.data, replace(own, context=self.context), for_agent=bool(job.agent))
        self.stop_tokens = self.builder.stop_tokens

        switch = forward_pass.rope_switch(text_config, LONGEST_EPISODE)
        if job.agent and switch:  # beyond that length, the sampler and the trainer would differ
            job = job.model_copy()
            job.fill_in("agent", max_tokens=switch)
        self.job = with_limits(job, self.context, self.builder.thinks)
        self._load_prompts()

    def _load_config_and_tokenizer(self, source: str) -> None:
        try:
            settings = json.loads((self.folder / "config.json").read_bytes())
            reason = architecture.untrainable(settings)
            if reason:
                raise BadInput(f"model.path: the built-in trainer cannot train {source}: {reason}")
            self.config = transformers.AutoConfig.from_pretrained(self.folder)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        except (OSError, ValueError) as error:
            raise BadInput(f"model.path: transformers cannot load {source}: {error}") from None

    def _load_prompts(self) -> None:
        job = self.job
        sets = load_sets(job, self.builder)
        self.train = sets.train
        self.eval_sets = sets.held_out
        self.eval = sets.eval
        self.overlap = sets.overlap

        train_digest = _digest(self.train)
        held_out_digest = _digest(self.eval)
        scored_digest = held_out_digest if job.score.startswith("eval/") else train_digest
        ranking = ranking_digest(job, scored_digest)
        self.record = DataRecord(digest=train_digest, since=0, held_out=held_out_digest, ranking=ranking)

        lengths = [len(prompt.tokens) for prompt in self.train if fits(prompt, job.data)]
        self.rows = len(lengths)  # that are trained on
        self.longest = max(lengths + [len(prompt.tokens) for prompt in self.eval])
        self._check(max(lengths, default=0))

    @property
    def steps(self) -> int:
        """The step at which the run ends. Its epochs count from when it began to read these rows."""
        train = self.job.train
        if train.epochs:
            return self.record["since"] + math.ceil(train.epochs * self.rows / self.job.rows_per_step)
        return train.steps or DEFAULT_STEPS

    def resume(self, checkpoint: SavedCheckpoint) -> DataPosition:
        """Returns the position at which a resumed run goes on: the start, if the rows have changed."""
        has_other_rows = checkpoint.data and checkpoint.data["digest"] != self.record["digest"]
        if has_other_rows or checkpoint.is_of_other_data:
            self.record["since"] = checkpoint.step
            return DataPosition()
        if checkpoint.data:
            self.record["since"] = checkpoint.data["since"]
        return DataPosition(checkpoint.prompts, checkpoint.untrained)

    @property
    def job_at_real_lengths(self) -> TrainJob:
        """The job, with the length of its longest prompt or example in place of the limit."""
        if self.builder.supervised:
            lengths = {"max_tokens": self.longest}
        else:  # a held-out prompt may be so long that its response gets less room
            room = (self.context or NO_LIMIT) - self.job.sampling.rollout.longest_response
            lengths = {"max_prompt_tokens": min(self.longest, room)}
        data = self.job.data.model_copy(update=lengths)
        return self.job.model_copy(update={"data": data})

    def response_limit(self, prompt: Prompt) -> int:
        """Returns the most tokens that a response to this prompt may have."""
        room = (self.context or NO_LIMIT) - len(prompt.tokens)
        return min(self.job.sampling.rollout.longest_response, room)

    def _check(self, longest: int) -> None:
        """Refuses a job whose sequences are too long for the model, or whose policy would never train.

        `longest` is the length of the longest row that is trained on.
        """
        job = self.job
        length = longest
        subject = "the longest example has"
        keys = "data.max_tokens"
        if not self.builder.supervised:
            new = job.sampling.rollout.longest_response
            length = job.length if job.agent else longest + new
            subject = f"the longest prompt ({longest} tokens) and rollout.max_new_tokens ({new}) make"
            keys = "rollout.max_new_tokens or data.max_prompt_tokens"
        if self.context and length > self.context:
            raise BadInput(f"{subject} {length} tokens, but the model reads {self.context}; lower {keys}")

        switch = forward_pass.rope_switch(self.config.get_text_config(), length)
        if switch and not self.builder.supervised:
            warn(
                f"this model's RoPE changes beyond {switch} tokens, and sequences reach {length}, so "
                "the sampler and the trainer will differ a little; watch rollout/gap, or keep them shorter"
            )

        if job.train.critic_warmup >= self.steps:
            raise BadInput(
                f"train.critic_warmup is {job.train.critic_warmup} and the run has {self.steps} steps, "
                "so the policy would never train; lower it"
            )

    def at(self, position: int) -> Prompt:
        """Returns the prompt that comes after `position` others. Each epoch is shuffled anew."""
        epoch, index = divmod(position, len(self.train))
        permutation = _permutation(self.job.train.seed, epoch, len(self.train))
        return self.train[permutation[index]]

    def text(self, prompt: Prompt, response: Response) -> str:
        """Returns the text that the reward reads. It includes a stop string, but not a stop token."""
        tokens = response.tokens[:-1] if response.tokens[-1] in self.stop_tokens else response.tokens
        if self.stop_strings:
            decoded = self.stop_strings.text(tokens)
        else:
            decoded = self.tokenizer.decode(tokens, skip_special_tokens=True)
        raw = self.builder.vocabulary.decode(tokens)
        return self.builder.response(prompt, raw, decoded)

    def save_settings(self, folder: Path, dtype: str) -> None:
        """Writes the config, the tokenizer and the other files of a model's folder, but no weights."""
        self.config.dtype = dtype
        self.config.get_text_config().dtype = dtype
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        for file in [*self.folder.glob(GENERATION_CONFIG), *self.folder.glob("*processor_config.json")]:
            shutil.copyfile(file, folder / file.name)
        if self.stop_tokens != self.builder.tokenizer.stop_tokens:
            self._save_stop_tokens(folder / GENERATION_CONFIG)

    def _save_stop_tokens(self, file: Path) -> None:
        """Writes the stop tokens into the generation config.

        The model has learned to end a turn as its chat template does, so sampling must stop there.
        """
        settings = json.loads(file.read_bytes()) if file.exists() else {}
        settings.pop("_from_model_config", None)
        settings["eos_token_id"] = self.stop_tokens
        file.write_text(json.dumps(settings, indent=2), "utf-8")
