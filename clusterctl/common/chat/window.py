"""Renders a part of a conversation without having to render all the messages before it."""

from dataclasses import dataclass

from clusterctl.common.chat import check
from clusterctl.common.chat.messages import Message, Messages, Tools
from clusterctl.common.chat.tags import shared_length
from clusterctl.common.chat.template import SAID, ChatTemplate
from clusterctl.errors import BadRow


@dataclass(frozen=True)
class Window:
    """A conversation's messages since its last reply, with dummy messages in place of the earlier ones."""

    template: ChatTemplate
    stand_ins: Messages
    messages: Messages
    tools: Tools
    first: int = 0  # the index of the first of `messages` in the conversation
    closing: str = ""  # what the last stand-in reply has between its words and its stop token

    def text(self, *reply: Message, add_generation_prompt: bool = False) -> str:
        """Renders the window's messages, and `reply` if given, and returns the text after the dummy messages.

        If `add_generation_prompt` is True, the text ends with the generation prompt.
        """
        text = self.template.apply(
            [*self.stand_ins, *self.messages, *reply], self.tools, add_generation_prompt
        )
        if not self.stand_ins:
            return text

        _, found, text = text.partition(SAID)
        if not found:
            raise BadRow(f"the model's chat template would drop message {self.first}; use another model")
        return text[shared_length(self.closing, text) :] if self.closing else text

    def check(self, text: str) -> None:
        """Raises BadRow unless the rendered text contains all the window's messages.

        A window at the start of the conversation must also list the tools.
        """
        check.check_messages(text, self.messages, self.first)
        if not self.stand_ins:
            check.check_tools(text, self.tools)
