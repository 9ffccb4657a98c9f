"""Tries a job's data and reward, without the model's weights. It checks every row, and shows the first.

`python -m clusterctl.rewards.trial JOB RESULT` reads a TrialRequest from the JSON file JOB, and writes a
TrialResult. `try` runs it on the laptop, and the runner on the head, each in the job's working folder.
"""

import io
import json
import sys
from contextlib import AbstractContextManager, closing, nullcontext, redirect_stdout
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
ROWS_SHOWN = 3  # of each source
NO_ANSWER = "I do not know."  # the response for a row that has no answer
# The forms in which a reward may want an answer. Each is a format string.
ANSWER_FORMS = ("\\boxed{{{}}}", "#### {}", "Answer: {}", "<answer>{}</answer>")


class TrialRequest(TypedDict):
    """What to try."""

    job: dict[str, Any]  # with its sources spelt as common/config/sources.py says
    response: NotRequired[str | None]  # in place of each row's own answer
    on_laptop: NotRequired[bool]  # if not, the trainer runs next, and gives the warnings about the data


class TrialRow(TypedDict):
    """One row of the data as the model would read it, with a response and its reward."""

    prompt: str  # as the model reads it
    tokens: int | None
    answer: str | None
    response: str
    reward: float | None  # None where the reward cannot be tried, or gives no verdict
    parts: dict[str, float]
    text: NotRequired[str]  # for SFT, the whole example
    trained: NotRequired[list[str]]  # its pieces that are in the loss
    marked: NotRequired[str]  # the example, with those pieces between ⟦ and ⟧
    rendering: NotRequired[str]  # for an agent, the prompt, and then stand-ins for a call and a reply
    replies: NotRequired[list[dict[str, Any]]]  # its environment's replies to `response`


class TrialResult(TypedDict):
    """The rows that were tried, or the error that ended the trial."""

    rows: list[TrialRow]
    error: NotRequired[str]
    exit_code: NotRequired[int]


def trial(request: TrialRequest) -> list[TrialRow]:
    """Checks all of a job's data, and returns the first rows of each source with their rewards."""
    output = sys.stdout if request.get("on_laptop") else io.StringIO()
    with redirect_stdout(output):
        job, builder, sets = _load(train_job(request["job"]))

    given_response = request.get("response")
    prompts = _prompts_to_show(job, sets)
    rows = [_row(prompt, builder, given_response) for prompt in prompts]
    if not job.kind.samples or not prompts:
        return rows

    responses = [row["response"] for row in rows]
    is_given = given_response is not None
    with _open_scorer(job, sets) as scorer:
        if job.agent:
            episodes = list(try_episodes(job.sampling, builder, scorer, prompts, responses, is_given))
            for row, changes in zip(rows, episodes, strict=False):
                row.update(changes)
        elif scorer:
            reward = RewardProbe(scorer, builder)
            grades = reward.score(prompts, responses, as_written=is_given)
            for row, result in zip(rows, grades, strict=True):
                row["reward"] = result.total
                row["parts"] = result.parts
            if not is_given:
                reward.check_own_answers(prompts)
    return rows


def _prompts_to_show(job: TrainJob, sets: DataSets) -> list[Prompt]:
    """Returns the first usable prompts of each training source, or else of each held-out set."""
    prompts = []
    for source in sets.sources:
        usable = [prompt for prompt in source if fits(prompt, job.data)]
        prompts += usable[:ROWS_SHOWN]
    if not sets.sources:
        for held_out in sets.held_out.values():
            prompts += held_out[:ROWS_SHOWN]
    return prompts


def _open_scorer(job: TrainJob, sets: DataSets) -> AbstractContextManager[Scorer | None]:
    """Starts the job's scorer with one worker. A reward model is not loaded, so its scorer is None."""
    if not job.reward or job.reward.model is not None:
        return nullcontext()
    context = context_of(job.data, sets.train + sets.eval, job.working_dir)
    reward = job.reward.model_copy(update={"workers": 1})
    return closing(load_scorer(reward, gpu=False, context=context))


def _load(job: TrainJob) -> tuple[TrainJob, PromptBuilder, DataSets]:
    """Loads the tokenizer and the data. It also returns the job, with its limits of length filled in."""
    model = job.model.path
    folder = local_path(model)
    if folder and not folder.exists():
        folder = None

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
    """Returns a prompt's row, with no reward yet. The default response is the row's own answer."""
    answer = _own_answer(prompt, builder)
    if response is None:
        response = answer or NO_ANSWER
    row = TrialRow(
        prompt=prompt.rendered,
        tokens=len(prompt.tokens) if builder.vocabulary.exact else None,
        answer=prompt.conversation.answer or answer,
        response=response,
        reward=None,
        parts={},
    )
    if builder.supervised:
        row["prompt"] = prompt.shown_pieces[0].text
        row["text"] = prompt.rendered
        row["trained"] = [text for text, trained in prompt.shown_pieces if trained]
        row["marked"] = "".join(f"⟦{text}⟧" if trained else text for text, trained in prompt.shown_pieces)
    return row


class RewardProbe:
    """Scores made-up responses, to show what the job's reward gives for them."""

    def __init__(self, scorer: Scorer, builder: PromptBuilder) -> None:
        self.scorer = scorer
        self.builder = builder

    def score(self, prompts: list[Prompt], texts: list[str], as_written: bool = False) -> list[Grade]:
        """Scores texts as the model's responses. Unless `as_written`, each follows any thinking."""
        builder = self.builder
        progress = {"global_step": 0, "max_steps": 1}
        completions = []
        for prompt, text in zip(prompts, texts, strict=True):
            if not as_written:
                text = builder.closing_of_thinking(prompt) + text
            without_special_tokens = builder.vocabulary.any_special.sub("", text)
            response = builder.response(prompt, text, without_special_tokens)
            raw_response = text + builder.end_of_reply
            tokens = builder.vocabulary.encode(raw_response)
            completions.append(completion_of(prompt, response, builder.data, raw_response, tokens, progress))
        return grade(self.scorer, completions)

    def check_own_answers(self, prompts: list[Prompt]) -> None:
        """Warns if a row's own answer scores no better than a wrong one. Names a form in which it does."""
        answered = []
        right = []
        for prompt in prompts:
            answer = _own_answer(prompt, self.builder)
            if answer:
                answered.append(prompt)
                right.append(answer)
        wrong = ["27183" if "31416" in answer else "-31416" for answer in right]

        bare_gains = self._gains("{}", answered, right, wrong)
        unrewarded = [answer for answer, gain in zip(right, bare_gains, strict=True) if gain <= 0]
        if not unrewarded:
            return

        better_form = None
        for form in ANSWER_FORMS:
            if fmean(self._gains(form, answered, right, wrong)) > max(0, fmean(bare_gains)):
                better_form = form
                break
        rewards_wrong_answers = all((result.total or 0) > 0 for result in self.score(answered, wrong))

        example = unrewarded[0]
        if better_form:
            advice = (
                f"written as {brief(better_form.format(example), 80)} it does, so the prompt must ask for "
                "that form; but if this is a worked solution, give each row its final answer in data.answer"
            )
        elif rewards_wrong_answers:
            advice = "the wrong one is rewarded too, which is right only if the reward judges form alone"
        else:
            advice = "check the reward, and that data.answer names the right column"
        warn(
            f"in {len(unrewarded)} of {len(right)} rows tried, the row's own answer, such as "
            f"{brief(example, 80)}, scores no better than a wrong one; {advice}"
        )

    def _gains(self, form: str, prompts: list[Prompt], right: list[str], wrong: list[str]) -> list[float]:
        """Returns how much more each right answer earns than the wrong one, if both are in this form."""
        right_grades = self.score(prompts, [form.format(answer) for answer in right])
        wrong_grades = self.score(prompts, [form.format(answer) for answer in wrong])
        gains = []
        for right_grade, wrong_grade in zip(right_grades, wrong_grades, strict=True):
            if right_grade.total is None or wrong_grade.total is None:
                gains.append(0.0)
            else:
                gains.append(right_grade.total - wrong_grade.total)
        return gains


def _own_answer(prompt: Prompt, builder: PromptBuilder) -> str | None:
    """Returns a right answer to the prompt, from its row. Of a list of right answers it takes the first."""
    completion = completion_of(prompt, "", builder.data)
    cell = completion.ground_truth if completion.answer is None else completion.answer_cell
    if isinstance(cell, list) and cell and isinstance(cell[0], str):
        return cell[0].strip()
    if completion.answer:
        return completion.answer
    return None if cell is None else str(cell)


def main(request_file: Path, result_file: Path) -> None:
    """Runs the trial that one JSON file asks for, and writes its result to another."""
    request: TrialRequest = json.loads(request_file.read_bytes())
    try:
        result = TrialResult(rows=trial(request))
    except Error as error:
        result = TrialResult(rows=[], error=str(error), exit_code=error.exit_code)
    result_file.write_text(json.dumps(result), "utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
