"""Plays one episode between the model and an environment, from `reset` to `get_reward`."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from clusterctl.agents.chat import Chat
from clusterctl.agents.environments import Environment
from clusterctl.common.chat.call_syntax import UNKNOWN, ToolCall
from clusterctl.common.chat.messages import Messages, tool_call, tool_name
from clusterctl.common.data.prompts import Prompt
from clusterctl.errors import BadRow, Error

# Why an episode ended.
DONE = "done"  # the environment had nothing more to say
MAX_TURNS = "max_turns"
MAX_TOKENS = "max_tokens"  # it reached agent.max_tokens
CUT_OFF = "cut_off"  # a turn reached rollout.max_new_tokens
ENDINGS = (DONE, MAX_TURNS, MAX_TOKENS, CUT_OFF)


class TurnRequest(NamedTuple):
    """A request to sample one turn. The reply is the turn's tokens, and whether it ended by itself."""

    context: list[int]
    limit: int


# A generator that yields what it waits for. After a future it is resumed with None, once that is done.
Steps = Generator[Future[Any] | TurnRequest, Any, Any]


@dataclass
class Transcript:
    """An episode's messages, with counts of what happened in it."""

    opening: Messages = field(default_factory=list)  # the prompt
    messages: Messages = field(default_factory=list)  # all that follows it
    ending: str = MAX_TURNS
    calls: int = 0
    failed_calls: int = 0
    cut_observations: int = 0  # that lost their middle
    seconds: float = 0.0  # spent in the environment
    reward: Any = None  # as `get_reward` returned it
    state: dict[str, Any] = field(default_factory=dict)  # the environment's public attributes, at the end

    @property
    def finished(self) -> bool:
        """Whether its last turn ended by itself."""
        return self.ending not in (CUT_OFF, MAX_TOKENS)

    @property
    def answer(self) -> str:
        """The text of the model's last message."""
        return next(one["content"] for one in reversed(self.messages) if one["role"] == "assistant")


class Player:
    """Plays one episode. `play` yields whatever it must wait for, so one thread can run many episodes."""

    def __init__(self, chat: Chat, environment: Environment) -> None:
        self.chat = chat
        self.environment = environment
        self.conversation = Transcript()

    def play(self, prompt: Prompt, seed: int) -> Steps:
        """Plays the episode to its end, and records it in `conversation`."""
        try:
            observation = yield from self._ask("reset", prompt.conversation.row, seed)
            self.conversation.opening, context = self.chat.opening(prompt, observation or "")
            self.conversation.ending = yield from self._turns(prompt, context)
        except BadRow as problem:
            raise Error(str(problem)) from None

        reward = self.chat.job.reward
        wants_state = bool(reward and reward.function)  # only a reward function can read it
        self.conversation.reward, self.conversation.state = yield from self._ask("get_reward", wants_state)

    def _turns(self, prompt: Prompt, context: list[int]) -> Steps:
        """Alternates the model's turns with the environment's replies. Returns why the episode ended."""
        chat = self.chat
        agent = self.chat.agent
        messages = self.conversation.messages
        most_tokens = chat.job.length
        longest_turn = chat.job.rollout.longest_response
        if len(context) >= most_tokens:
            raise Error(
                f"with its tools and what reset returned, the prompt has {len(context)} tokens, but "
                f"agent.max_tokens is {most_tokens}; raise it"
            )

        for turn in range(1, agent.max_turns + 1):
            limit = min(longest_turn, most_tokens - len(context))
            sampled, finished = yield TurnRequest(context, limit)
            reply, calls = chat.read(context, sampled)
            messages.append({"role": "assistant", "content": reply.text})
            if not finished:
                return CUT_OFF if limit == longest_turn else MAX_TOKENS

            if calls:
                messages[-1]["tool_calls"] = [tool_call(call.name, call.arguments, call.id) for call in calls]
                replies = yield from self._call(calls)
            else:
                replies = yield from self._respond(reply.answer)
            if not replies:
                return DONE

            messages += replies
            context = context + sampled + chat.between(prompt, sampled, self.conversation.opening + messages)
            if len(context) >= most_tokens and turn < agent.max_turns:
                return MAX_TOKENS
        return MAX_TURNS

    def _call(self, calls: list[ToolCall]) -> Steps:
        """Runs the tool calls one after the other, and returns a message with the result of each."""
        names = [tool_name(tool) for tool in self.chat.tools]
        replies = []
        for call in calls:
            if call.problem or call.name not in names:
                unknown = f"there is no tool {call.name}; the tools are {', '.join(names)}"
                text = str({"error": call.problem or unknown})
                failed = True
            else:
                text, failed = yield from self._ask("call", call.name, call.arguments)

            self.conversation.calls += 1
            if failed:
                self.conversation.failed_calls += 1
            name = call.name if call.name in names else UNKNOWN
            replies.append({"role": "tool", "name": name, "content": self._bounded(text)})
        return replies

    def _respond(self, answer: str) -> Steps:
        """Returns the environment's reply to a turn with no tool call, or no message if it has none."""
        if not self.chat.description.respond:
            return []
        text = yield from self._ask("respond", answer)
        if text is None:
            return []
        return [{"role": "user", "content": self._bounded(text)}]

    def _bounded(self, observation: str) -> str:
        kept = self.chat.bounded(observation)
        if kept != observation:
            self.conversation.cut_observations += 1
        return kept

    def _ask(self, method: str, *arguments: Any) -> Steps:
        """Calls a method of the environment, and returns its result once that has come."""
        start = monotonic()
        reply = self.environment.ask(method, *arguments)

        def count(_: object) -> None:
            self.conversation.seconds += monotonic() - start

        reply.add_done_callback(count)
        yield reply
        return reply.result()
