"""A conversation as token ids, which only grow: what was sampled is never encoded again.

The text between two turns comes from the model's chat template, applied to a stand-in for the earlier turns.
So it does not matter how a template rewrites history.
"""

import os
import re
from typing import Any

import tokenizers

from clusterctl.agents.calls import PARSERS, ToolCall
from clusterctl.agents.environments import Description
from clusterctl.config.ppo import PpoJob
from clusterctl.data import templates
from clusterctl.data.cells import BadRow, Messages
from clusterctl.data.prompts import Prompt
from clusterctl.errors import BadInput
from clusterctl.runfolder.records import warn

SPLIT = "\U000f0f0f"  # a private character; the text on its two sides is encoded apart
LEFT_OUT = "\n[...]\n"
QUESTION = {"role": "user", "content": "(the prompt)"}
SAID, RESULT, REPLY = "(what the model wrote)", "(the result of the call)", "(the reply of respond)"


class Chat:
    """Its constructor tries the template with two turns and a call, and refuses one that cannot serve."""

    def __init__(
        self,
        job: PpoJob,
        tokenizer: Any,
        vocabulary: tokenizers.Tokenizer,
        stop_tokens: list[int],
        description: Description,
    ) -> None:
        assert job.agent
        self.job, self.agent, self.tokenizer, self.vocabulary = job, job.agent, tokenizer, vocabulary
        self.stop_tokens, self.description, self.tools = stop_tokens, description, description.tools
        added, template = vocabulary.get_added_tokens_decoder(), str(tokenizer.chat_template)
        self.special = [token.content for token in added.values() if token.special]
        marks = [t.content for t in added.values() if t.content[0] in "<[" and t.content in template]
        self.control = re.compile(
            f"(?=(?:{'|'.join(map(re.escape, self.special + marks)) or '(?!)'})).", re.S
        )
        self.ends = [text for token in stop_tokens if (text := vocabulary.id_to_token(token))]
        self.ends += [text for text in job.rollout.stop if text in self.special]
        self.parser = PARSERS[0]
        try:
            self._check()
        except BadRow as problem:
            raise BadInput(f"[agent] cannot use {job.model.path}: {problem}") from None

    def opening(self, prompt: Prompt, observation: str) -> tuple[Messages, list[int]]:
        """Returns the first messages and their ids. As in TRL, what `reset` gave ends the last one."""
        as_is = prompt.messages and self.job.data.template in (None, "chat")
        *earlier, last = prompt.messages or [] if as_is else [{"role": "user", "content": prompt.filled}]
        shown, read = (
            [*earlier, last | {"content": last["content"] + text}]
            for text in (observation, self._as_text(observation))
        )
        return shown, self.encode(self._render(read))

    def read(self, context: list[int], sampled: list[int]) -> tuple[str, str, list[ToolCall]]:
        """Returns a turn's text, the part of it after any thinking, and the calls in that part."""
        sampled = sampled[:-1] if sampled[-1:] and sampled[-1] in self.stop_tokens else sampled
        text, raw = self.vocabulary.decode(sampled), self.decode(sampled)
        opened = "<think>" * self.decode(context[-8:]).rstrip().endswith("<think>")
        answer, raw = (
            re.split("<think>", (opened + one).rpartition("</think>")[2])[0] for one in (text, raw)
        )
        return text, answer.strip(), self.parser(raw, self.tools) if self.tools else []

    def between(self, sampled: list[int], messages: Messages) -> list[int]:
        """Returns the ids from a turn's last sampled token up to the next turn's first."""
        new = [one | {"content": self._as_text(one["content"])} for one in messages]
        _, end, rest = self._after_stand_in(new)
        tokens = self.encode(end + rest)
        is_closed = sampled[-1] in self.stop_tokens or sampled[-1] == tokens[0]  # a stop string may not close
        return tokens[1:] if is_closed else tokens

    def bounded(self, text: str) -> str:
        """Cuts the middle out of an observation, to `agent.max_observation_tokens`."""
        limit = self.agent.max_observation_tokens
        half, kept = min(len(text) // 2, 16 * limit), text
        if len(text) > 32 * limit:
            kept = text[:half] + LEFT_OUT + text[-half:]
        while half and (count := len(self.encode(self._as_text(kept)))) > limit:
            half = half * limit // count
            kept = text[:half] + LEFT_OUT + text[len(text) - half :]
        return kept

    def example(self, context: list[int]) -> str:
        """Returns the text of an episode that begins with `context`, with stand-ins for what is said."""
        text = self.decode(context)
        for messages in self._stand_ins():
            turn, end, rest = self._after_stand_in(messages)
            text += self._own_part(turn) + end + rest
        return text + SAID

    def encode(self, text: str) -> list[int]:
        pieces = (self.vocabulary.encode(piece, add_special_tokens=False) for piece in text.split(SPLIT))
        return [token for piece in pieces for token in piece.ids]

    def decode(self, tokens: list[int]) -> str:
        return self.vocabulary.decode(tokens, skip_special_tokens=False)

    def _as_text(self, text: str) -> str:
        """Splits each control token that the text spells, so that it is encoded as its characters."""
        return self.control.sub(lambda first: first[0] + SPLIT, text.replace(SPLIT, ""))

    def _render(self, messages: Messages) -> str:
        return templates.chat_text(self.job.data, messages, self.tools or None, self.tokenizer)

    def _after_stand_in(self, messages: Messages) -> tuple[str, str, str]:
        """Renders `messages` after a stand-in turn. Returns the text before, of and after its end."""
        turn: dict[str, Any] = {"role": "assistant", "content": SAID}
        if messages[0]["role"] == "tool":
            turn |= {
                "content": "",
                "tool_calls": [ToolCall(messages[0]["name"], {"x": SAID}).as_message_part()],
            }
        text = self._render([QUESTION, turn, *messages])
        start = text.find(SAID)
        found = [(at, end) for end in self.ends if start >= 0 and (at := text.find(end, start)) >= 0]
        if not found:
            closing = [(at, one) for one in self.special if (at := text.find(one, max(start, 0))) >= 0]
            fix = f'set rollout.stop = ["{min(closing)[1]}"]' if closing else "use an instruct model"
            raise BadRow(f"its chat template does not end the assistant's turn with a stop token; {fix}")
        at, end = min(found)
        return text[:at], end, text[at + len(end) :]

    def _own_part(self, turn: str) -> str:
        """Returns what the model itself would write of a stand-in turn."""
        asking = self._render([QUESTION])
        shared = os.path.commonprefix([asking, turn])  # noqa: RUF071
        return turn.removeprefix(shared if shared == asking else re.sub(r"<[^<>]*\Z", "", shared))

    def _stand_ins(self) -> list[Messages]:
        calls = [
            [{"role": "tool", "name": tool["function"]["name"], "content": RESULT}] for tool in self.tools
        ]
        return calls[:1] + [[{"role": "user", "content": REPLY}]] * self.description.respond

    def _check(self) -> None:
        if not self.tokenizer.chat_template:
            raise BadRow("it has no chat template; use an instruct model")
        fix = "use a model that can call tools, or a class with only `respond`"
        asking = self._render([QUESTION])
        if lost := [name for tool in self.tools if (name := tool["function"]["name"]) not in asking]:
            raise BadRow(f"its chat template drops the tool {lost[0]}; {fix}")
        for messages in self._stand_ins():
            turn, _, rest = self._after_stand_in(messages)
            if messages[0]["content"] not in rest:
                raise BadRow(f"its chat template drops a {messages[0]['role']} message after a turn; {fix}")
            if messages[0]["role"] == "tool":
                written, call = self._own_part(turn), ToolCall(messages[0]["name"], {"x": SAID})
                if not (known := [parser for parser in PARSERS if parser(written, []) == [call]]):
                    raise BadRow(f"its chat template writes calls in an unknown form, {written!r}; {fix}")
                self.parser = known[0]
        thought = {"role": "assistant", "content": f"<think>\n{SAID}\n</think>\n\nYes"}
        thinks = self.description.respond and self.job.data.chat_options.get("enable_thinking") is not False
        if thinks and SAID not in self._render([QUESTION, thought, QUESTION]):
            warn(
                "the chat template drops earlier thinking once a user's message follows. Training keeps it, "
                "so a server will show the model less than it learned with; to turn thinking off, set "
                "data.chat_options = { enable_thinking = false }"
            )
