"""Converts a job's data and reward into the files that OpenRLHF and verl read.

The chat template is applied here, by the built-in trainer's own code, so that every trainer sees the same
tokens.
"""

import itertools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers

from clusterctl.common.config.external import ExternalJob, SftJob
from clusterctl.common.config.train_job import DEFAULT_STEPS, USUAL_EXAMPLE
from clusterctl.common.data import hub
from clusterctl.common.data.model_files import ModelReader
from clusterctl.common.data.prompts import Prompt, PromptBuilder
from clusterctl.common.data.sets import fits, load_sets
from clusterctl.common.data.tokenizer import from_transformers
from clusterctl.common.runfolder.records import TRAIN_SAMPLES
from clusterctl.errors import BadInput
from clusterctl.rewards import completion_of, context_of, load_scorer

EVAL_SAMPLES = 32  # samples pass through the trainer's log, so only this many are recorded
ADAPTER = """from pathlib import Path

from clusterctl.rewards.adapters import Adapter

_adapter = Adapter({!r}, {!r}, {!r}, Path(__file__).with_name("tokenizer.json"), **{!r})
reward_func, compute_score = _adapter.openrlhf, _adapter.verl
"""


def tokenizer_of(key: str, source: str) -> Any:
    """Loads the tokenizer of the model `source`. `key` is the job key to name if that fails."""
    try:
        return transformers.AutoTokenizer.from_pretrained(hub.model_folder(source))
    except (OSError, ValueError) as error:
        raise BadInput(f"{key}: transformers cannot load {source}: {error}") from None


def write(job: ExternalJob, tokenizer: Any, folder: Path) -> int:
    """Writes train.jsonl, eval.jsonl and reward.py for the trainer. Returns the number of training steps."""
    data = job.data
    files = ModelReader(job.model.path, Path(tokenizer.name_or_path), online=False)
    builder = PromptBuilder(data, from_transformers(tokenizer, files))
    rows_per_step = job.rows_per_step
    if isinstance(job, SftJob):
        job = _with_room_for_end_token(job)

    sets = load_sets(job, builder)
    prompts = [prompt for prompt in sets.train if fits(prompt, job.data)]
    steps, row_count = _steps_and_rows(job, len(prompts), rows_per_step)

    folder.mkdir(exist_ok=True)
    shown = range(0, row_count, max(1, rows_per_step // TRAIN_SAMPLES))
    drawn = itertools.islice(_epochs(prompts, job.train.seed), row_count)
    _write_rows(job, drawn, builder, folder / "train.jsonl", shown)
    if data.eval:
        _write_rows(job, sets.eval, builder, folder / "eval.jsonl", range(EVAL_SAMPLES))
    _write_reward(job, tokenizer, sets.train + sets.eval, folder)
    return steps


def _steps_and_rows(job: ExternalJob, prompts: int, rows_per_step: int) -> tuple[int, int]:
    """Returns the number of training steps, and the number of rows to write to train.jsonl."""
    steps_per_epoch = max(1, prompts // rows_per_step)  # whole steps, since a short one can hang OpenRLHF
    if job.train.epochs:
        steps = steps_per_epoch * job.train.epochs
        steps_in_file = steps_per_epoch
    else:
        steps = job.train.steps or DEFAULT_STEPS
        steps_in_file = steps

    if job.engine == "verl":
        return steps, max(prompts, rows_per_step)
    return steps, rows_per_step * steps_in_file  # OpenRLHF has no limit on steps: it ends with its data


def _write_reward(job: ExternalJob, tokenizer: Any, prompts: list[Prompt], folder: Path) -> None:
    """Writes reward.py, through which the trainer calls the job's reward. A reward model needs none."""
    reward = job.reward
    if not reward or reward.model:
        return

    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    special_tokens = sorted({*tokenizer.all_special_tokens, *added})
    context = context_of(job.data, prompts, job.working_dir)
    load_scorer(reward, context=context).close()  # so that a broken reward fails before any GPU is in use

    sizes = {"longest_response": job.sampling.rollout.longest_response, "step": job.sequences_per_step}
    source = ADAPTER.format(reward.model_dump(), special_tokens, vars(context), sizes)
    (folder / "reward.py").write_text(source, "utf-8")
    if hasattr(tokenizer, "backend_tokenizer"):  # to count a response's tokens
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def _with_room_for_end_token(job: SftJob) -> SftJob:
    """Returns a copy of an SFT job with data.max_tokens lowered by one.

    OpenRLHF may append an end-of-text token to an example, and would truncate the example if it were then too
    long.
    """
    limit = (job.data.max_tokens or USUAL_EXAMPLE) - 1
    return job.model_copy(update={"data": job.data.model_copy(update={"max_tokens": limit})})


def _epochs(prompts: list[Prompt], seed: int) -> Iterator[Prompt]:
    """Yields the prompts endlessly, in a new random order for each epoch."""
    rng = random.Random(seed)
    while True:
        yield from rng.sample(prompts, len(prompts))


def _label(job: ExternalJob, prompt: Prompt, builder: PromptBuilder, split: str, shown: bool) -> str:
    """Returns a row's label: JSON text that the trainer passes unchanged to `rewards.adapters`.

    It holds what the reward needs to know of the row, and whether to record the response as a sample.
    """
    completion = vars(completion_of(prompt, "", job.data))
    wanted = ["answer_cell"]
    if job.reward and job.reward.function:
        wanted += ["row", "ground_truth", "messages", "rendered"]
    fields = {name: completion[name] for name in wanted}

    opening = builder.replies.opening(prompt.rendered)
    if opening and builder.in_chat:
        fields["opening"] = opening
    elif opening:
        fields["rendered"] = prompt.rendered

    label = [prompt.text, prompt.conversation.answer, split if shown else None, fields, split == "train"]
    return json.dumps(label, default=str)


def _write_rows(
    job: ExternalJob, prompts: Iterable[Prompt], builder: PromptBuilder, file: Path, shown: range
) -> None:
    """Writes prompts to a JSONL file in the trainer's format.

    `shown` holds the indices of the rows whose responses will be recorded in samples.jsonl.
    """
    with file.open("w", encoding="utf-8") as out:
        for index, prompt in enumerate(prompts):
            text = builder.vocabulary.decode(list(prompt.tokens[: prompt.prompt_length]))
            label = _label(job, prompt, builder, file.stem, index in shown)
            row: dict[str, Any] = {"input": text, "label": label}
            if job.data.has_examples:
                row = {"input": text, "output": _sft_output(prompt, builder)}
            elif job.engine == "verl":
                row = {
                    "prompt": [{"role": "user", "content": prompt.text, "templated": text}],
                    "data_source": "job",
                    "reward_model": {"style": "rule", "ground_truth": prompt.conversation.answer or ""},
                    "extra_info": {"index": index, "label": label},
                }
            print(json.dumps(row), file=out)


def _sft_output(example: Prompt, builder: PromptBuilder) -> str:
    """Returns the reply of an SFT example, ending in exactly one end-of-text token.

    If the token were missing, OpenRLHF would append it after a space.
    """
    end = builder.tokenizer.end_of_text
    [reply] = [piece.text for piece in example.shown_pieces if piece.trained]
    return reply.removesuffix(end) + end
