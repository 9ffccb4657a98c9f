"""One episode, from `reset` to `get_reward`."""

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

DONE, MAX_TURNS, MAX_TOKENS, CUT_OFF = ENDINGS = ("done", "max_turns", "max_tokens", "cut_off")


class TurnRequest(NamedTuple):
    """Asks for a turn. The reply is its tokens, and whether it ended by itself."""

    context: list[int]
    limit: int


Steps = Generator[Future[Any] | TurnRequest, Any, Any]  # a future is resumed, with None, once it is done


@dataclass
class Transcript:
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
        return next(one["content"] for one in reversed(self.messages) if one["role"] == "assistant")


class Player:
    """`play` yields whatever it must wait for, so one thread can keep many episodes going."""

    def __init__(self, chat: Chat, environment: Environment) -> None:
        self.chat = chat
        self.environment = environment
        self.conversation = Transcript()

    def play(self, prompt: Prompt, seed: int) -> Steps:
        try:
            observation = yield from self._ask("reset", prompt.conversation.row, seed)
            self.conversation.opening, context = self.chat.opening(prompt, observation or "")
            self.conversation.ending = yield from self._turns(prompt, context)
        except BadRow as problem:
            raise Error(str(problem)) from None
        reward = self.chat.job.reward
        ended = yield from self._ask("get_reward", bool(reward and reward.function))
        self.conversation.reward, self.conversation.state = ended

    def _turns(self, prompt: Prompt, context: list[int]) -> Steps:
        """Returns why the episode ended."""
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
            replies = yield from self._call(calls) if calls else self._respond(reply.answer)
            if not replies:
                return DONE
            messages += replies
            context = context + sampled + chat.between(prompt, sampled, self.conversation.opening + messages)
            if len(context) >= most_tokens and turn < agent.max_turns:
                return MAX_TOKENS
        return MAX_TURNS

    def _call(self, calls: list[ToolCall]) -> Steps:
        names = [*map(tool_name, self.chat.tools)]
        replies = []
        for call in calls:
            if call.problem or call.name not in names:
                unknown = f"there is no tool {call.name}; the tools are {', '.join(names)}"
                text = str({"error": call.problem or unknown})
                failed = True
            else:
                text, failed = yield from self._ask("call", call.name, call.arguments)
            self.conversation.calls += 1
            self.conversation.failed_calls += failed
            name = call.name if call.name in names else UNKNOWN
            replies.append({"role": "tool", "name": name, "content": self._bounded(text)})
        return replies

    def _respond(self, answer: str) -> Steps:
        text = (yield from self._ask("respond", answer)) if self.chat.description.respond else None
        return [] if text is None else [{"role": "user", "content": self._bounded(text)}]

    def _bounded(self, observation: str) -> str:
        kept = self.chat.bounded(observation)
        self.conversation.cut_observations += kept != observation
        return kept

    def _ask(self, method: str, *arguments: Any) -> Steps:
        start, reply = monotonic(), self.environment.ask(method, *arguments)

        def count(_: object) -> None:
            self.conversation.seconds += monotonic() - start

        reply.add_done_callback(count)
        yield reply
        return reply.result()
