"""Tries a job's data and reward, without the model's weights. It checks every row, and shows the first.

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

from clusterctl.common.config.job_classes import train_job
from clusterctl.common.config.limits import with_limits
from clusterctl.common.config.sources import local_path
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.data import tokenizer as tokenizers
from clusterctl.common.data.model_files import ModelReader, Unknown
from clusterctl.common.data.prompts import Prompt, PromptBuilder
from clusterctl.common.data.sets import DataSets, fits, load_sets
from clusterctl.common.runfolder.records import warn
from clusterctl.errors import Error
from clusterctl.rewards import completion_of, context_of, grade, load_scorer
from clusterctl.rewards.agent_trial import try_episodes
from clusterctl.rewards.base import Grade, Scorer, brief

ROWS_ENCODED = 500  # of each training source
ROWS_SHOWN = 3
NO_ANSWER = "I do not know."
FORMS = ("\\boxed{{{}}}", "#### {}", "Answer: {}", "<answer>{}</answer>")


class TrialRequest(TypedDict):
    job: dict[str, Any]  # with its sources spelt as common/config/sources.py says
    response: NotRequired[str | None]  # in place of each row's own answer
    on_laptop: NotRequired[bool]  # else the trainer follows, and warns of the data as a whole


class TrialRow(TypedDict):
    prompt: str  # as the model reads it
    tokens: int | None
    answer: str | None
    response: str
    reward: float | None  # None where the reward cannot be tried, or gives no verdict
    parts: dict[str, float]
    text: NotRequired[str]  # SFT's: the whole example
    trained: NotRequired[list[str]]  # its pieces that are in the loss
    marked: NotRequired[str]  # the example, with those pieces between ⟦ and ⟧
    rendering: NotRequired[str]  # an agent's: the prompt, and then stand-ins for a call and a reply
    replies: NotRequired[list[dict[str, Any]]]  # its environment's messages, to `response`


class TrialResult(TypedDict):
    rows: list[TrialRow]
    error: NotRequired[str]
    exit_code: NotRequired[int]


def trial(request: TrialRequest) -> list[TrialRow]:
    with redirect_stdout(sys.stdout if request.get("on_laptop") else io.StringIO()):
        job, builder, sets = _load(train_job(request["job"]))
    sources = sets.sources or [*sets.held_out.values()]
    if sets.sources:
        sources = [[prompt for prompt in source if fits(prompt, job.data)] for source in sources]
    prompts = [prompt for source in sources for prompt in source[:ROWS_SHOWN]]
    rows = [_row(prompt, builder, request.get("response")) for prompt in prompts]
    if not job.kind.samples or not prompts:
        return rows

    responses = [row["response"] for row in rows]
    given = request.get("response") is not None
    with ExitStack() as stack:
        scorer = None
        if job.reward and job.reward.model is None:
            context = context_of(job.data, sets.train + sets.eval, job.working_dir)
            reward = job.reward.model_copy(update={"workers": 1})
            scorer = stack.enter_context(closing(load_scorer(reward, gpu=False, context=context)))
        if job.agent:
            episodes = [*try_episodes(job.sampling, builder, scorer, prompts, responses, given)]
            for row, more in zip(rows, episodes, strict=False):
                row.update(more)
        elif scorer:
            payer = Payer(scorer, builder)
            for row, paid in zip(rows, payer.pay(prompts, responses, as_written=given), strict=True):
                row.update({"reward": paid.total, "parts": paid.parts})
            if not given:
                payer.compare([(p, answer) for p in prompts if (answer := _own_answer(p, builder))])
    return rows


def _load(job: TrainJob) -> tuple[TrainJob, PromptBuilder, DataSets]:
    """Returns the job with its limits of length, too."""
    model = job.model.path
    folder = path if (path := local_path(model)) and path.exists() else None
    data = job.data
    try:
        tokenizer = tokenizers.from_files(ModelReader(model, folder, online=True))
    except Unknown as reason:
        warn(f"the prompts are shown without the chat template of {model}, since {reason}")
        tokenizer = tokenizers.stand_in()
        data = data.model_copy(update={"chat_options": {}})
    builder = PromptBuilder(data, tokenizer, for_agent=bool(job.agent))
    if job.is_builtin or job.kind.samples:  # OpenRLHF's SFT has its one limit already
        job = with_limits(job, tokenizer.context, builder.thinks)
    return job, builder, load_sets(job, builder, ROWS_ENCODED)


def _row(prompt: Prompt, builder: PromptBuilder, response: str | None) -> TrialRow:
    answer = _own_answer(prompt, builder)
    row = TrialRow(
        prompt=prompt.rendered,
        tokens=len(prompt.tokens) if builder.vocabulary.exact else None,
        answer=prompt.conversation.answer or answer,
        response=(answer or NO_ANSWER) if response is None else response,
        reward=None,
        parts={},
    )
    if builder.supervised:
        row["prompt"] = prompt.shown_pieces[0].text
        row["text"] = prompt.rendered
        row["trained"] = [text for text, trained in prompt.shown_pieces if trained]
        row["marked"] = "".join(f"⟦{text}⟧" if trained else text for text, trained in prompt.shown_pieces)
    return row


class Payer:
    def __init__(self, scorer: Scorer, builder: PromptBuilder) -> None:
        self.scorer = scorer
        self.builder = builder

    def pay(self, prompts: list[Prompt], texts: list[str], as_written: bool = False) -> list[Grade]:
        """Score texts as the model's responses. Unless `as_written`, each is an answer after any thinking."""
        builder = self.builder
        progress = {"global_step": 0, "max_steps": 1}
        completions = []
        for prompt, text in zip(prompts, texts, strict=True):
            text = text if as_written else builder.closing_of_thinking(prompt) + text
            response = builder.response(prompt, text, builder.vocabulary.any_special.sub("", text))
            raw = text + builder.end_of_reply
            tokens = builder.vocabulary.encode(raw)
            completions.append(completion_of(prompt, response, builder.data, raw, tokens, progress))
        return grade(self.scorer, completions)

    def compare(self, answered: list[tuple[Prompt, str]]) -> None:
        """Warn if a row's own answer scores no better than a wrong one, and name a form in which it does."""
        prompts = [prompt for prompt, _ in answered]
        right = [answer for _, answer in answered]
        wrong = ["-31416" if "31416" not in answer else "27183" for answer in right]

        def gains(form: str) -> list[float]:
            good, bad = (self.pay(prompts, [*map(form.format, texts)]) for texts in (right, wrong))
            pairs = [(one.total, other.total) for one, other in zip(good, bad, strict=True)]
            return [0.0 if one is None or other is None else one - other for one, other in pairs]

        bare = gains("{}")
        lost = [answer for answer, gain in zip(right, bare, strict=True) if gain <= 0]
        if not lost:
            return
        form = next((form for form in FORMS if fmean(gains(form)) > max(0, fmean(bare))), None)
        advice = "check the reward, and that data.answer names the right column"
        if all((paid.total or 0) > 0 for paid in self.pay(prompts, wrong)):
            advice = "the wrong one is paid too, which is right only if the reward judges form alone"
        if form:
            advice = (
                f"written as {brief(form.format(lost[0]), 80)} it does, so the prompt must ask for that "
                "form; but if this is a worked solution, give each row its final answer in data.answer"
            )
        warn(
            f"in {len(lost)} of {len(right)} rows tried, the row's own answer, such as {brief(lost[0], 80)}, "
            f"scores no better than a wrong one; {advice}"
        )


def _own_answer(prompt: Prompt, builder: PromptBuilder) -> str | None:
    """A list holds answers that are each right."""
    known = completion_of(prompt, "", builder.data)
    cell = known.ground_truth if known.answer is None else known.answer_cell
    if isinstance(cell, list) and cell and isinstance(cell[0], str):
        return cell[0].strip()
    return known.answer or (None if cell is None else str(cell))


def main(request_file: Path, result_file: Path) -> None:
    request: TrialRequest = json.loads(request_file.read_bytes())
    try:
        result = TrialResult(rows=trial(request))
    except Error as error:
        result = TrialResult(rows=[], error=str(error), exit_code=error.exit_code)
    result_file.write_text(json.dumps(result), "utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
