"""Keeps an episode's conversation as token ids that only grow, so sampled ids are never encoded again."""

from clusterctl.agents.environments import Description
from clusterctl.common.chat.call_syntax import ToolCall
from clusterctl.common.chat.calls import CallReader
from clusterctl.common.chat.messages import Message, Messages, is_reply, tool_call, tool_name
from clusterctl.common.chat.renderer import Renderer
from clusterctl.common.chat.replies import ModelReply
from clusterctl.common.chat.template import NEXT_QUESTION, QUESTION, THOUGHT
from clusterctl.common.chat.vocabulary import SPLIT, any_of, as_characters
from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.data.prompts import Prompt, PromptBuilder
from clusterctl.common.runfolder.records import warn
from clusterctl.errors import BadInput, BadRow

LEFT_OUT = "\n[...]\n"  # replaces the middle of an observation that is too long
PROMPT_END = 16  # a template may have opened the thinking within so many last tokens of a prompt

# Placeholders in an example of an episode.
SAID = "(what the model wrote)"
RESULT = "(the result of the call)"
REPLY = "(the reply of respond)"


class Chat:
    """Converts between an agent's messages and token ids, with the model's chat template.

    The constructor tries the template with two turns and a tool call, and refuses one that cannot render
    them. The job must have its limits of length filled in.
    """

    def __init__(self, job: SamplingJob, builder: PromptBuilder, description: Description) -> None:
        assert job.agent
        self.job = job
        self.agent = job.agent
        self.builder = builder
        self.vocabulary = builder.vocabulary
        self.description = description
        self.tools = description.tools
        try:
            self._check_template()
            self.calls = CallReader(builder.renderer(), self.tools) if self.tools else None
        except BadRow as problem:
            raise BadInput(f"[agent] cannot use {job.model.path}: {problem}") from None

        self.stop_tokens = builder.stop_tokens
        # Control tokens in an observation are encoded as plain characters, so that it cannot fake a turn.
        source = builder.renderer().template.source
        written = [text for text in self.vocabulary.controls if text in source]
        self.controls = any_of({*self.vocabulary.special, *written})

    def opening(self, prompt: Prompt, observation: str) -> tuple[Messages, list[int]]:
        """Returns the first messages and their ids. As in TRL, `reset`'s text is appended to the last."""
        *earlier, last = prompt.conversation.messages
        shown = last | {"content": last["content"] + observation}
        read = last | {"content": last["content"] + as_characters(observation, self.controls)}
        text = self._renderer(prompt).prompt([*earlier, read], self.tools)
        return [*earlier, shown], self.encode(text)

    def read(self, context: list[int], sampled: list[int]) -> tuple[ModelReply, list[ToolCall]]:
        """Parses a turn's sampled ids into the model's reply and its tool calls."""
        if sampled and sampled[-1] in self.stop_tokens:
            sampled = sampled[:-1]
        prompt_end = self.decode(context[-PROMPT_END:])
        raw = self.decode(sampled)
        decoded = self.vocabulary.decode(sampled, skip_special_tokens=True)

        reply = self.builder.replies.read(prompt_end, raw, decoded)
        calls = self.calls.read(reply) if self.calls else []
        return reply, calls

    def between(self, prompt: Prompt, sampled: list[int], messages: Messages) -> list[int]:
        """Returns the ids from a turn's last sampled token up to the next turn's first.

        `messages` is the whole conversation, which ends with the environment's answers to that turn.
        """
        turn = max(index for index, message in enumerate(messages) if is_reply(message))
        answers = []
        for message in messages[turn + 1 :]:
            answers.append(message | {"content": as_characters(message["content"], self.controls)})

        # `end` is the text that closes the model's turn, and `rest` leads from there to its next turn.
        end, rest = self._renderer(prompt).after_reply([*messages[: turn + 1], *answers], self.tools)
        before_rest = end or self.decode(sampled[-1:])
        closing, tokens = self.vocabulary.encode_after([("", end), (before_rest, rest)])

        # A turn that ended with a stop string may still lack its closing tokens.
        is_closed = sampled[-1] in self.stop_tokens or sampled[-1:] == closing[-1:]
        return tokens if is_closed else closing + tokens

    def bounded(self, text: str) -> str:
        """Cuts the middle out of an observation, to `agent.max_observation_tokens`."""
        limit = self.agent.max_observation_tokens
        assert limit
        half = min(len(text) // 2, 16 * limit)  # the characters that are kept at each end
        kept = text
        if len(text) > 32 * limit:  # a first cut by characters saves encoding a huge text
            kept = text[:half] + LEFT_OUT + text[-half:]

        while half:
            count = len(self.encode(as_characters(kept, self.controls)))
            if count <= limit:
                break
            half = half * limit // count
            kept = text[:half] + LEFT_OUT + text[len(text) - half :]
        return kept

    def example(self, prompt: Prompt, opening: Messages) -> str:
        """Returns the text of an episode that begins with `opening`, with stand-ins for what is said."""
        messages = [*opening, *self._stand_ins(), {"role": "assistant", "content": SAID}]
        pieces = self._renderer(prompt).example(messages, self.tools)
        return "".join(piece.text for piece in pieces).replace(SPLIT, "")

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode_after([("", text)])[0]

    def decode(self, tokens: list[int]) -> str:
        return self.vocabulary.decode(tokens)

    def _renderer(self, prompt: Prompt) -> Renderer:
        return self.builder.renderer(prompt.conversation.options)

    def _stand_ins(self) -> Messages:
        """Returns placeholder messages: a call and its result if there are tools, and a turn of `respond`."""
        turn: Message = {"role": "assistant", "content": SAID}
        messages: Messages = []
        if self.tools:
            call = tool_call(tool_name(self.tools[0]), {"x": SAID})
            messages.append(turn | {"content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": RESULT})
        if self.description.respond:
            messages.append(turn)
            messages.append({"role": "user", "content": REPLY})
        return messages

    def _check_template(self) -> None:
        """Raises BadRow if the template cannot render an episode, and warns if it drops earlier thinking."""
        if not self.builder.in_chat:
            raise BadRow("it has no chat template; use an instruct model")
        renderer = self.builder.renderer()
        if self.tools and not renderer.template.call_form:
            raise BadRow(
                "its chat template writes no tool calls, so it would drop its tools; "
                "use a model that can call tools, or a class with only `respond`"
            )
        renderer.example([QUESTION, *self._stand_ins(), {"role": "assistant", "content": SAID}], self.tools)

        thought = {"role": "assistant", "content": f"<think>\n{THOUGHT}\n</think>\n\nYes"}
        as_history = renderer.template.probe([QUESTION, thought, NEXT_QUESTION])
        if self.description.respond and renderer.markup.thinks and THOUGHT not in as_history:
            warn(
                "the chat template drops earlier thinking once a user's message follows. Training keeps it, "
                "so a server will show the model less than it learned with; to turn thinking off, set "
                "data.chat_options = { enable_thinking = false }"
            )
