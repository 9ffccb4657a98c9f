"""Writes a job's prompts and reward as the trainer reads them.

The template is applied here, by the built-in trainer's own code, so every trainer sees the same tokens.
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
    try:
        return transformers.AutoTokenizer.from_pretrained(hub.model_folder(source))
    except (OSError, ValueError) as error:
        raise BadInput(f"{key}: transformers cannot load {source}: {error}") from None


def write(job: ExternalJob, tokenizer: Any, folder: Path) -> int:
    """Write the converted data and reward into `folder`. Returns the number of steps in the run."""
    data = job.data
    files = ModelReader(job.model.path, Path(tokenizer.name_or_path), online=False)
    builder = PromptBuilder(data, from_transformers(tokenizer, files))
    reward = job.reward
    each_step = job.rows_per_step
    if isinstance(job, SftJob):
        job = _with_room_for_the_end(job)
    sets = load_sets(job, builder)
    prompts = [prompt for prompt in sets.train if fits(prompt, job.data)]
    epoch = max(1, len(prompts) // each_step)  # whole steps, since a short one can hang OpenRLHF
    steps = epoch * job.train.epochs if job.train.epochs else job.train.steps or DEFAULT_STEPS
    if job.engine == "verl":
        count = max(len(prompts), each_step)
    else:  # OpenRLHF has no limit on steps: it ends with its data
        count = each_step * (epoch if job.train.epochs else steps)
    folder.mkdir(exist_ok=True)
    shown = range(0, count, max(1, each_step // TRAIN_SAMPLES))
    drawn = itertools.islice(_epochs(prompts, job.train.seed), count)
    _write_rows(job, drawn, builder, folder / "train.jsonl", shown)
    if data.eval:
        _write_rows(job, sets.eval, builder, folder / "eval.jsonl", range(EVAL_SAMPLES))
    if reward and not reward.model:
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted({*tokenizer.all_special_tokens, *added})
        context = context_of(data, sets.train + sets.eval, job.working_dir)
        load_scorer(reward, context=context).close()  # a fault in it must show before a GPU is taken
        sizes = {"longest_response": job.sampling.rollout.longest_response, "step": job.sequences_per_step}
        source = ADAPTER.format(reward.model_dump(), special, vars(context), sizes)
        (folder / "reward.py").write_text(source, "utf-8")
        if hasattr(tokenizer, "backend_tokenizer"):  # to count a response's tokens
            tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return steps


def _with_room_for_the_end(job: SftJob) -> SftJob:
    """OpenRLHF would cut a longer example, and it may add an end token of its own."""
    limit = (job.data.max_tokens or USUAL_EXAMPLE) - 1
    return job.model_copy(update={"data": job.data.model_copy(update={"max_tokens": limit})})


def _epochs(prompts: list[Prompt], seed: int) -> Iterator[Prompt]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(prompts, len(prompts))


def _label(job: ExternalJob, prompt: Prompt, builder: PromptBuilder, split: str, shown: bool) -> str:
    """What `rewards.adapters` needs to know of a row. The trainer passes it on as text."""
    known = vars(completion_of(prompt, "", job.data))
    wanted = ["answer_cell"]
    if job.reward and job.reward.function:
        wanted += ["row", "ground_truth", "messages", "rendered"]
    fields = {name: known[name] for name in wanted}
    opening = builder.replies.opening(prompt.rendered)
    if opening:
        fields |= {"opening": opening} if builder.in_chat else {"rendered": prompt.rendered}
    label = [prompt.text, prompt.conversation.answer, split if shown else None, fields, split == "train"]
    return json.dumps(label, default=str)


def _write_rows(
    job: ExternalJob, prompts: Iterable[Prompt], builder: PromptBuilder, file: Path, shown: range
) -> None:
    """Write rows in the trainer's format. The responses to those in `shown` will go to samples.jsonl."""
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
    """OpenRLHF would add the tokenizer's end token, after a space, to a text that lacks it."""
    end = builder.tokenizer.end_of_text
    [reply] = [piece.text for piece in example.shown_pieces if piece.trained]
    return reply.removesuffix(end) + end
