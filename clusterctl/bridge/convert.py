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

from clusterctl.config.external import ExternalJob, SftJob
from clusterctl.config.ppo import DEFAULT_STEPS
from clusterctl.data import hub
from clusterctl.data.prompts import Prompt, load_prompts, load_training_prompts
from clusterctl.errors import BadInput
from clusterctl.rewards import completion_of, context_of, load_scorer
from clusterctl.runfolder.records import TRAIN_SAMPLES

EVAL_SAMPLES = 32  # samples pass through the trainer's log, so only this many are recorded
ADAPTER = """from pathlib import Path

from clusterctl.rewards.adapters import Adapter

_adapter = Adapter({!r}, {!r}, {!r}, Path(__file__).with_name("tokenizer.json"))
reward_func, compute_score = _adapter.openrlhf, _adapter.verl
"""


def tokenizer_of(key: str, source: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(hub.model_folder(source))
    except (OSError, ValueError) as error:
        raise BadInput(f"{key}: transformers cannot load {source}: {error}") from None


def write(job: ExternalJob, tokenizer: Any, folder: Path) -> int:
    """Write the converted data and reward into `folder`. Returns the number of steps in the run."""
    data, sft = job.data, isinstance(job, SftJob)
    if isinstance(job, SftJob):  # OpenRLHF would drop longer prompts, and so end early
        limit = min(data.max_prompt_tokens, job.data.max_tokens - 3)
        data, reward, each_step = data.model_copy(update={"max_prompt_tokens": limit}), None, job.batch
    else:
        reward, each_step = job.reward, job.rollout.prompts
    needs_answer = sft or bool(reward and reward.rule)
    prompts = load_training_prompts(data, tokenizer, needs_answer)
    epoch = max(1, len(prompts) // each_step)  # whole steps, since a short one can hang OpenRLHF
    steps = epoch * job.train.epochs if job.train.epochs else job.train.steps or DEFAULT_STEPS
    if job.engine == "verl":
        count = max(len(prompts), each_step)
    else:  # OpenRLHF has no limit on steps: it ends with its data
        count = each_step * (epoch if job.train.epochs else steps)
    folder.mkdir(exist_ok=True)
    shown = range(0, count, max(1, each_step // TRAIN_SAMPLES))
    drawn = itertools.islice(_epochs(prompts, job.train.seed), count)
    _write_rows(job, drawn, tokenizer, folder / "train.jsonl", shown)
    every = prompts
    if data.eval:
        prompts = load_prompts(data, data.eval_sets["eval"], tokenizer, data.eval_split, needs_answer)
        every = every + prompts
        prompts = prompts[: data.max_eval_prompts]
        _write_rows(job, prompts, tokenizer, folder / "eval.jsonl", range(EVAL_SAMPLES))
    if reward and not reward.model:
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted({*tokenizer.all_special_tokens, *added})
        context = context_of(data, every, job.working_dir)
        load_scorer(reward, context=context).close()  # a fault in it must show before a GPU is taken
        (folder / "reward.py").write_text(
            ADAPTER.format(reward.model_dump(), special, vars(context)), "utf-8"
        )
        if reward.function and hasattr(tokenizer, "backend_tokenizer"):  # for TRL's `completion_ids`
            tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return steps


def _epochs(prompts: list[Prompt], seed: int) -> Iterator[Prompt]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(prompts, len(prompts))


def _label(job: ExternalJob, prompt: Prompt, split: str, shown: bool) -> str:
    """What `rewards.adapters` needs to know of a row. The trainer passes it on as text."""
    known, wanted = vars(completion_of(prompt, "", job.data)), ["answer_cell"]
    if getattr(getattr(job, "reward", None), "function", None):
        wanted += ["row", "ground_truth", "messages", "rendered"]
    fields = {name: known[name] for name in wanted}
    return json.dumps(
        [prompt.text, prompt.answer, split if shown else None, fields, split == "train"], default=str
    )


def _write_rows(
    job: ExternalJob, prompts: Iterable[Prompt], tokenizer: Any, file: Path, shown: range
) -> None:
    """Write rows in the trainer's format. The responses to those in `shown` will go to samples.jsonl."""
    with file.open("w", encoding="utf-8") as out:
        for index, prompt in enumerate(prompts):
            text = tokenizer.decode(prompt.tokens)
            label = _label(job, prompt, file.stem, index in shown)
            row: dict[str, Any] = {"input": text, "label": label}
            if isinstance(job, SftJob):  # OpenRLHF would put a space before the end token
                row = {"input": text, "output": f"{prompt.answer}{tokenizer.eos_token}"}
            elif job.engine == "verl":
                row = {
                    "prompt": [{"role": "user", "content": prompt.text, "templated": text}],
                    "data_source": "job",
                    "reward_model": {"style": "rule", "ground_truth": prompt.answer or ""},
                    "extra_info": {"index": index, "label": label},
                }
            print(json.dumps(row), file=out)
