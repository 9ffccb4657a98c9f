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
    """Yields, for each prompt, what its row of the trial has otherwise than with one turn."""
    assert job.agent
    job = job.model_copy(update={"agent": job.agent.model_copy(update={"workers": 1, "max_turns": 1})})
    with closing(start_environments(job)) as environments:
        if not builder.vocabulary.exact:
            warn(
                f"{environments.name} loads, but no episode was tried: that needs the model's tokenizer.json"
            )
            return
        chat = Chat(job, builder, environments.description)
        grades: list[Grade] = []
        for seed, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
            text = text if as_written else builder.closing_of_thinking(prompt) + text
            is_ended = text.endswith(tuple(chat.decode([token]) for token in chat.stop_tokens))
            sampled = chat.encode(text if is_ended else text + builder.end_of_reply)
            conversation, context = _play(chat, environments, prompt, seed, sampled)
            progress = {"global_step": 0, "max_steps": 1}
            completion = episode_completion(prompt, conversation, job.data, text, sampled, progress)
            paid: Grade | None = None
            if scorer or not job.reward:
                [paid] = grade(episode_scorer(environments, scorer), [completion])
                grades.append(paid)
            yield {
                "prompt": chat.decode(context),
                "tokens": len(context),
                "rendering": chat.example(prompt, conversation.opening),
                "replies": conversation.messages[1:],
                "reward": paid.total if paid else None,
                "parts": paid.parts if paid else {},
            }
        if grades and all(one.total is None for one in grades):
            warn(
                "the reward was None for every episode tried; such an episode teaches nothing, "
                "so check that the reward returns a number"
            )


def _play(
    chat: Chat, environments: Environments, prompt: Prompt, seed: int, sampled: list[int]
) -> tuple[Transcript, list[int]]:
    player = Player(chat, environments.open())
    context = list[int]()
    steps = player.play(prompt, seed)
    try:
        step = next(steps)
        while True:  # a future is waited for when the episode reads its result
            context = step.context if isinstance(step, TurnRequest) else context
            step = steps.send((sampled, True) if isinstance(step, TurnRequest) else None)
    except StopIteration:
        return player.conversation, context
