"""Tries a job's data and reward on its first rows, without the model's weights.

`python -m clusterctl.rewards.trial JOB RESULT` reads a TrialRequest from the JSON file JOB, and writes a
TrialResult. `try` runs it on the laptop, and the runner on the head, each in the job's working folder.
"""

import io
import json
import sys
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from clusterctl.config.external import SftData
from clusterctl.config.ppo import Data, Reward
from clusterctl.config.sources import local_path
from clusterctl.config.tasks import TASKS, ChatData, EvalData
from clusterctl.data.model_files import ModelReader, Unknown
from clusterctl.data.prompts import Prompt, load_prompts
from clusterctl.data.tokenizer import LightTokenizer
from clusterctl.errors import Error
from clusterctl.rewards import completion_of, context_of, grade, load_scorer
from clusterctl.rewards.agent_trial import try_episodes
from clusterctl.rewards.base import Grade, Scorer, brief
from clusterctl.runfolder.records import warn

ROWS_READ, ROWS_TRIED = 500, 3  # of each source
NO_ANSWER = "I do not know."
FORMS = ("\\boxed{{{}}}", "#### {}", "Answer: {}", "<answer>{}</answer>")


class TrialRequest(TypedDict):
    job: dict[str, Any]  # with its sources spelt as config/sources.py says
    response: NotRequired[str | None]  # in place of each row's own answer
    on_laptop: NotRequired[bool]  # else the trainer follows, and warns of the data as a whole


class TrialRow(TypedDict):
    prompt: str  # as the model reads it
    tokens: int | None
    answer: str | None
    response: str
    reward: float | None  # None where the reward cannot be tried
    parts: dict[str, float]
    rendering: NotRequired[str]  # an agent's: the prompt, and then stand-ins for a call and a reply
    replies: NotRequired[list[dict[str, Any]]]  # its environment's messages, to `response`


class TrialResult(TypedDict):
    rows: list[TrialRow]
    error: NotRequired[str]
    exit_code: NotRequired[int]


def trial(request: TrialRequest) -> list[TrialRow]:
    job, response = request["job"], request.get("response")
    supervised = ChatData if job.get("engine") == "builtin" else SftData
    kinds: dict[object, type[Data]] = {"sft": supervised, "eval": EvalData}
    data = kinds.get(job.get("task"), Data).model_validate(job["data"])
    reward = Reward.model_validate(job["reward"] | {"workers": 1}) if job.get("reward") else None
    with redirect_stdout(sys.stdout if request.get("on_laptop") else io.StringIO()):
        tokenizer, loaded = _first_prompts(job["model"]["path"], data, bool(reward and reward.rule))
    prompts = [prompt for some in loaded[: len(data.sources) or None] for prompt in some[:ROWS_TRIED]]
    completions = [completion_of(prompt, "", data) for prompt in prompts]
    answers = [_own_answer(one.ground_truth, one.answer_cell, one.answer) for one in completions]
    responses = [answer or NO_ANSWER for answer in answers] if response is None else [response] * len(prompts)
    grades: list[Grade | None] = [None] * len(prompts)
    episodes: list[Any] = []
    with ExitStack() as stack:
        scorer = None
        if reward and reward.model is None and prompts:
            context = context_of(data, [prompt for some in loaded for prompt in some], job.get("working_dir"))
            scorer = stack.enter_context(closing(load_scorer(reward, gpu=False, context=context)))
        if job.get("agent"):
            whole = TASKS[job["task"]].model_validate(job)
            episodes = [*try_episodes(whole, tokenizer, scorer, prompts, responses)]
        elif scorer:
            payer = Payer(scorer, data, tokenizer)
            grades = [*payer.pay(prompts, responses)]
            if response is None:
                payer.compare([(p, answer) for p, answer in zip(prompts, answers, strict=True) if answer])
    rows = [
        TrialRow(
            prompt=prompt.rendered,
            tokens=len(prompt.tokens) or None,
            answer=prompt.answer or answer,
            response=text,
            reward=paid.total if paid else None,
            parts=paid.parts if paid else {},
        )
        for prompt, answer, text, paid in zip(prompts, answers, responses, grades, strict=True)
    ]
    for row, more in zip(rows, episodes, strict=False):
        row.update(more)
    return rows


class Payer:
    def __init__(self, scorer: Scorer, data: Data, tokenizer: LightTokenizer) -> None:
        self.scorer, self.data, self.tokenizer = scorer, data, tokenizer

    def pay(self, prompts: list[Prompt], texts: list[str]) -> list[Grade]:
        end, progress = self.tokenizer.special_tokens.get("eos_token", ""), {"global_step": 0, "max_steps": 1}
        completions = [
            completion_of(prompt, text, self.data, text + end, self.tokenizer.encode(text + end), progress)
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        return grade(self.scorer, completions)

    def compare(self, answered: list[tuple[Prompt, str]]) -> None:
        """Warn if a row's own answer scores no better than a wrong one, and name a form in which it does."""
        prompts, right = [prompt for prompt, _ in answered], [answer for _, answer in answered]
        wrong = ["-31416" if "31416" not in answer else "27183" for answer in right]

        def gains(form: str) -> list[float]:
            good, bad = (self.pay(prompts, [*map(form.format, texts)]) for texts in (right, wrong))
            return [one.total - other.total for one, other in zip(good, bad, strict=True)]

        bare = gains("{}")
        if not (lost := [answer for answer, gain in zip(right, bare, strict=True) if gain <= 0]):
            return
        form = next((form for form in FORMS if fmean(gains(form)) > max(0, fmean(bare))), None)
        advice = "check the reward, and that data.answer names the right column"
        if form:
            advice = (
                f"written as {brief(form.format(lost[0]), 80)} it does, so the prompt must ask for that form"
            )
        warn(
            f"in {len(lost)} of {len(right)} rows tried, the row's own answer, such as {brief(lost[0], 80)}, "
            f"scores no better than a wrong one; {advice}"
        )


def _own_answer(ground_truth: Any, cell: Any, answer: str | None) -> str | None:
    """A list holds answers that are each right."""
    cell = ground_truth if answer is None else cell
    if isinstance(cell, list) and cell and isinstance(cell[0], str):
        return cell[0].strip()
    return answer or (None if cell is None else str(cell))


def _first_prompts(model: str, data: Data, has_rule: bool) -> tuple[LightTokenizer, list[list[Prompt]]]:
    """Returns the first prompts of each training source, and then of the held-out one."""
    folder = path if (path := local_path(model)) and path.exists() else None
    try:
        tokenizer = LightTokenizer.of(ModelReader(model, folder, online=True))
    except Unknown as reason:
        warn(f"the prompts are shown without the chat template of {model}, since {reason}")
        tokenizer, data = LightTokenizer(), data.model_copy(update={"chat_options": {}})
    sources = [(source, data.train_split) for source in data.sources]
    sources += [(source, data.eval_split) for source in data.eval_sets.values()]
    needs_answer = has_rule or isinstance(data, SftData)
    return tokenizer, [
        load_prompts(data, s, tokenizer, split, needs_answer, ROWS_READ) for s, split in sources
    ]


def main(request_file: Path, result_file: Path) -> None:
    request: TrialRequest = json.loads(request_file.read_bytes())
    try:
        result = TrialResult(rows=trial(request))
    except Error as error:
        result = TrialResult(rows=[], error=str(error), exit_code=error.exit_code)
    result_file.write_text(json.dumps(result), "utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
