"""A tool with arguments of every type, and the way back from a template's own call."""

from clusterctl.agents.schemas import tool_schema
from clusterctl.common.chat.calls import CallReader
from clusterctl.common.chat.replies import ReplyReader


def book(
    guests: int, name: str, code: str, price: float, window: bool, diets: list[str], note: str | None = None
) -> str:
    """Books a table.

    Args:
        guests: How many.
        name: For whom.
        code: A voucher.
        price: The most.
        window: Whether by the window.
        diets: Any diets.
        note: A note.
    """


TOOLS = [tool_schema("book", book)]
ARGUMENTS = {
    "guests": 2,
    "name": "Zoë Li",
    "code": "42",
    "price": 7.5,
    "window": True,
    "diets": ["vegan", "7"],
}
QUESTION = {"role": "user", "content": "Book a table."}


def read(renderer, text, prompt=""):
    return CallReader(renderer, TOOLS).read(ReplyReader(renderer.markup).read(prompt, text, text))


def written(renderer, reply):
    """Returns the prompt, and what the template has the model write."""
    context, own, *_ = renderer.example([QUESTION, reply], TOOLS)
    return context.text, renderer.markup.up_to_stop(own.text)


def read_back(renderer, reply):
    prompt, text = written(renderer, reply)
    return read(renderer, text, prompt)
