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

from clusterctl.config.external import ExternalPpoJob, SftJob
from clusterctl.config.ppo import DEFAULT_STEPS
from clusterctl.errors import BadInput
from clusterctl.trainer import hub
from clusterctl.trainer.data import Prompt, load_prompts
from clusterctl.trainer.records import TRAIN_SAMPLES, warn

EVAL_SAMPLES = 32  # they travel in the trainer's log, so not all are shown
ADAPTER = """from clusterctl.rewards.adapters import Adapter

_adapter = Adapter({!r}, {!r})
reward_func, compute_score = _adapter.openrlhf, _adapter.verl
"""


def tokenizer_of(key: str, source: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(hub.model_folder(source))
    except (OSError, ValueError) as error:
        raise BadInput(f"{key}: transformers cannot load {source}: {error}") from None


def write(job: ExternalPpoJob | SftJob, tokenizer: Any, folder: Path) -> int:
    """Returns the number of steps that the run will take."""
    data, sft = job.data, isinstance(job, SftJob)
    reward = None if isinstance(job, SftJob) else job.reward
    each_step = job.batch if isinstance(job, SftJob) else job.rollout.prompts
    needs_answer = sft or bool(reward and reward.rule)
    if isinstance(job, SftJob):  # OpenRLHF would drop longer ones, and so end early
        data = data.model_copy(
            update={"max_prompt_tokens": min(data.max_prompt_tokens, job.data.max_tokens - 3)}
        )
    prompts = load_prompts(data, data.train, tokenizer, data.train_split, needs_answer)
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
    if data.eval:
        prompts = load_prompts(data, data.eval, tokenizer, data.eval_split, needs_answer)
        prompts = prompts[: data.max_eval_prompts]
        if job.engine == "openrlhf" and not sft and not job.train.epochs and count < len(prompts):
            warn(f"OpenRLHF evaluates on only {count} of {len(prompts)} prompts, as many as it trains on")
        _write_rows(job, prompts, tokenizer, folder / "eval.jsonl", range(EVAL_SAMPLES))
    if reward and not reward.model:
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted({*tokenizer.all_special_tokens, *added})
        (folder / "reward.py").write_text(ADAPTER.format(reward.model_dump(), special), encoding="utf-8")
    return steps


def _epochs(prompts: list[Prompt], seed: int) -> Iterator[Prompt]:
    chance = random.Random(seed)
    while True:
        yield from chance.sample(prompts, len(prompts))


def _write_rows(
    job: ExternalPpoJob | SftJob, prompts: Iterable[Prompt], tokenizer: Any, file: Path, shown: range
) -> None:
    """The responses to the rows in `shown` go to samples.jsonl."""
    with file.open("w", encoding="utf-8") as out:
        for index, prompt in enumerate(prompts):
            text = tokenizer.decode(prompt.tokens)
            label = json.dumps([prompt.text, prompt.answer, file.stem if index in shown else None])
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
