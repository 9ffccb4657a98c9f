"""Tries an agent's class and the model's chat template, on one turn that is given and not sampled."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from clusterctl.agents.chat import Chat
from clusterctl.agents.environments import Environments
from clusterctl.agents.episode import Player, Transcript, TurnRequest
from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.data.prompts import Prompt, PromptBuilder
from clusterctl.common.runfolder.records import warn
from clusterctl.rewards import grade
from clusterctl.rewards.base import Grade, Scorer
from clusterctl.rewards.episodes import episode_completion, episode_scorer, start_environments


def try_episodes(
    job: SamplingJob,
    builder: PromptBuilder,
    scorer: Scorer | None,
    prompts: list[Prompt],
    texts: list[str],
    as_written: bool,
) -> Iterator[Any]:
    """Plays one episode for each prompt, with its text as the turn. Yields the changes to its trial row.

    Unless `as_written`, each text is taken to be an answer that follows any thinking.
    """
    assert job.agent
    one_turn = job.agent.model_copy(update={"workers": 1, "max_turns": 1})
    job = job.model_copy(update={"agent": one_turn})

    with closing(start_environments(job)) as environments:
        if not builder.vocabulary.exact:
            warn(
                f"{environments.name} loads, but no episode was tried: that needs the model's tokenizer.json"
            )
            return

        chat = Chat(job, builder, environments.description)
        can_score = scorer is not None or not job.reward  # a trial loads no reward model
        scorer = episode_scorer(environments, scorer)
        has_any_verdict = False
        for seed, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
            if not as_written:
                text = builder.closing_of_thinking(prompt) + text
            sampled = _as_sampled(chat, text, builder.end_of_reply)
            conversation, context = _play(chat, environments, prompt, seed, sampled)

            result = Grade(None)
            if can_score:
                progress = {"global_step": 0, "max_steps": 1}
                completion = episode_completion(prompt, conversation, job.data, text, sampled, progress)
                [result] = grade(scorer, [completion])
            has_any_verdict |= result.total is not None
            yield {
                "prompt": chat.decode(context),
                "tokens": len(context),
                "rendering": chat.example(prompt, conversation.opening),
                "replies": conversation.messages[1:],
                "reward": result.total,
                "parts": result.parts,
            }

        if prompts and can_score and not has_any_verdict:
            warn(
                "the reward was None for every episode tried; such an episode teaches nothing, "
                "so check that the reward returns a number"
            )


def _as_sampled(chat: Chat, text: str, end_of_reply: str) -> list[int]:
    """Returns the tokens of a text as a model would have sampled them, which is up to a stop token."""
    stop_texts = tuple(chat.decode([token]) for token in chat.stop_tokens)
    if not text.endswith(stop_texts):
        text += end_of_reply
    return chat.encode(text)


def _play(
    chat: Chat, environments: Environments, prompt: Prompt, seed: int, sampled: list[int]
) -> tuple[Transcript, list[int]]:
    """Plays an episode whose turn is `sampled`. Returns its transcript, and the tokens before that turn."""
    player = Player(chat, environments.open())
    steps = player.play(prompt, seed)
    context: list[int] = []
    try:
        step = next(steps)
        while True:
            if isinstance(step, TurnRequest):
                context = step.context
                step = steps.send((sampled, True))
            else:  # a future, for which the episode waits when it reads the result
                step = steps.send(None)
    except StopIteration:
        return player.conversation, context
