"""An episode's conversation as token ids, which only grow: what was sampled is never encoded again."""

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

LEFT_OUT = "\n[...]\n"
PROMPT_END = 16  # tokens, in which a template may have opened the thinking
SAID = "(what the model wrote)"
RESULT = "(the result of the call)"
REPLY = "(the reply of respond)"


class Chat:
    """Its constructor tries the template with two turns and a call, and refuses one that cannot serve.

    The job has its limits of length filled in.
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
        source = builder.renderer().template.source
        written = [text for text in self.vocabulary.controls if text in source]
        self.controls = any_of({*self.vocabulary.special, *written})

    def opening(self, prompt: Prompt, observation: str) -> tuple[Messages, list[int]]:
        """Returns the first messages and their ids. As in TRL, what `reset` gave ends the last one."""
        *earlier, last = prompt.conversation.messages
        shown = last | {"content": last["content"] + observation}
        read = last | {"content": last["content"] + as_characters(observation, self.controls)}
        text = self._renderer(prompt).prompt([*earlier, read], self.tools)
        return [*earlier, shown], self.encode(text)

    def read(self, context: list[int], sampled: list[int]) -> tuple[ModelReply, list[ToolCall]]:
        sampled = sampled[:-1] if sampled[-1:] and sampled[-1] in self.stop_tokens else sampled
        decoded = self.vocabulary.decode(sampled, skip_special_tokens=True)
        reply = self.builder.replies.read(self.decode(context[-PROMPT_END:]), self.decode(sampled), decoded)
        return reply, self.calls.read(reply) if self.calls else []

    def between(self, prompt: Prompt, sampled: list[int], messages: Messages) -> list[int]:
        """Returns the ids from a turn's last sampled token up to the next turn's first.

        `messages` is the whole conversation, which ends with the environment's answers to that turn.
        """
        turn = max(index for index, message in enumerate(messages) if is_reply(message))
        answers = [
            one | {"content": as_characters(one["content"], self.controls)} for one in messages[turn + 1 :]
        ]
        end, rest = self._renderer(prompt).after_reply([*messages[: turn + 1], *answers], self.tools)
        closing, tokens = self.vocabulary.encode_after([("", end), (end or self.decode(sampled[-1:]), rest)])
        is_closed = (
            sampled[-1] in self.stop_tokens or sampled[-1:] == closing[-1:]
        )  # a stop string may not close
        return tokens if is_closed else closing + tokens

    def bounded(self, text: str) -> str:
        """Cuts the middle out of an observation, to `agent.max_observation_tokens`."""
        limit = self.agent.max_observation_tokens
        assert limit
        half = min(len(text) // 2, 16 * limit)
        kept = text
        if len(text) > 32 * limit:
            kept = text[:half] + LEFT_OUT + text[-half:]
        while half and (count := len(self.encode(as_characters(kept, self.controls)))) > limit:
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
        """A call with its result, and a turn with the answer of `respond`, as far as the class has them."""
        turn: Message = {"role": "assistant", "content": SAID}
        messages: Messages = []
        if self.tools:
            call = tool_call(tool_name(self.tools[0]), {"x": SAID})
            messages += [turn | {"content": "", "tool_calls": [call]}, {"role": "tool", "content": RESULT}]
        if self.description.respond:
            messages += [turn, {"role": "user", "content": REPLY}]
        return messages

    def _check_template(self) -> None:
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
