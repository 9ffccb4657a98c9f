"""Renders a reply's thinking in the markup of the model's chat template, with each tag exactly once."""

from clusterctl.common.chat.markup import THINK_TAGS, Markup
from clusterctl.common.chat.messages import (
    END_THINK,
    REASONING,
    THINK,
    InlineThinking,
    Message,
    inline_thinking,
)
from clusterctl.common.chat.window import Window


def has_thinking(markup: Markup, reply: Message) -> bool:
    """Returns True if the model supports thinking and the reply has some, in its own field or inline."""
    if not markup.thinking:
        return False
    return REASONING in reply or inline_thinking(reply["content"]) is not None


def write_reply(markup: Markup, window: Window, asking: str, reply: Message) -> tuple[str, str]:
    """Renders a reply after the messages of `window`, and splits the text where the reply starts.

    Returns the text before the reply, and the text from there on. `asking` is the window's text without the
    reply, and ends with the generation prompt.
    """
    if has_thinking(markup, reply):
        return _with_thinking(markup, window, asking, reply)
    context, written = markup.divide(asking, window.text(reply))
    tags = markup.thinking
    if tags and context.rstrip().endswith(tags.opening) and tags.closing not in written:
        written = tags.closing + written  # Nemotron Nano 2 takes a last reply for the start of its thinking
    return context, written


def _with_thinking(markup: Markup, window: Window, asking: str, reply: Message) -> tuple[str, str]:
    """Renders a reply that has thinking, and returns the text before the reply and the text from there on.

    The chat template is tried first. If it drops the thinking or opens it twice, the reply is rendered
    without its thinking, which is then inserted.
    """
    inline = None if REASONING in reply else inline_thinking(reply["content"])
    if inline and markup.thinking == THINK_TAGS:
        parts = inline
        given = reply | {"content": f"{THINK}{parts.thought}{END_THINK}{parts.gap}{parts.answer}"}
    else:
        thought = (inline.thought if inline else reply[REASONING]).strip()
        answer = inline.answer if inline else reply["content"]
        before, after, gap = markup.thinking_spaces
        parts = InlineThinking(before + thought + after, gap, answer)
        given = reply | {"content": answer, REASONING: thought}

    context, written = markup.divide(asking, window.text(given))
    tags_in_context = context[len(markup.without_last_thinking_tags(context)) :]
    turn = tags_in_context + written
    tagged_once = markup.thinking != THINK_TAGS or turn.count(THINK) == turn.count(END_THINK) == 1
    if tagged_once and parts.thought.strip() in written:
        return context, written

    bare = {key: value for key, value in reply.items() if key != REASONING}
    bare["content"] = parts.answer
    return _inserted(markup, asking, window.text(bare), parts)


def _inserted(markup: Markup, asking: str, answered: str, parts: InlineThinking) -> tuple[str, str]:
    """Inserts thinking into `answered`, a conversation whose last reply was rendered without its thinking.

    Returns the text before that reply, and the text from there on.
    """
    assert markup.thinking
    context, written = markup.divide(asking, answered)
    rest = markup.thinking.closing + parts.gap + markup.without_first_thinking_tags(written)
    if asking.rstrip().endswith(markup.thinking.opening):
        return asking, parts.thought.lstrip() + rest
    context = markup.without_last_thinking_tags(context)
    return context, markup.thinking.opening + parts.thought + rest
