"""Seeded conversations in which every part has a word of its own."""

import itertools

from clusterctl.common.chat.messages import tool_call

FRAMES = ["{}", " {} ", "{}\n", "\n\n{}", 'Say "{}" \\ é', "a < b > {}\n\n- c", "{{{}}} [1]", "{} <|eos|> z"]
_TEXT = {"type": "string", "description": "A text."}
_PARAMETERS = {"type": "object", "properties": {"text": _TEXT}, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in ("look_up", "note_down")
]


def random_conversation(rng):
    """Returns the messages, the tools, and each word with whether it belongs in the loss."""
    numbers = itertools.count(100)
    words = {}

    def text(trained=False):
        word = f"w{next(numbers)}w"
        words[word] = trained
        return rng.choice(FRAMES).format(word)

    def reply(is_last=False, calls=0):
        trained = is_last or rng.random() < 0.8
        message = {"role": "assistant", "content": text(trained) if not calls or rng.random() < 0.2 else ""}
        thinking = rng.choice(["field", "inline", None]) if thinks else None
        if thinking == "field":
            message["reasoning_content"] = text(trained)
        if thinking == "inline":
            message["content"] = f"<think>{text(trained)}</think>{message['content']}"
        if calls:
            names = rng.choices(["look_up", "note_down"], k=calls)
            message["tool_calls"] = [tool_call(name, {"text": text(trained)}) for name in names]
        return message if trained else message | {"weight": 0}

    thinks = rng.random() < 0.4
    has_tools = rng.random() < 0.4
    messages = [{"role": "system", "content": text()}] if rng.random() < 0.4 else []
    turns = rng.randint(1, 4)
    for turn in range(1, turns + 1):
        messages.append({"role": "user", "content": text()})
        if rng.random() < 0.03:
            messages.append({"role": rng.choice(["critic", "user", "system"]), "content": text()})
        for _ in range(rng.randint(0, 2) if has_tools else 0):
            calls = rng.choice([1, 1, 1, 2])
            messages.append(reply(calls=calls))
            messages += [{"role": "tool", "content": text()} for _ in range(calls)]
        messages.append(reply(is_last=turn == turns))
    return messages, TOOLS if has_tools else None, words


def faults(pieces, words):
    """Names each word that is not in the example once, on its own side of the loss mask."""
    trained = " ".join(text for text, is_trained in pieces if is_trained)
    context = " ".join(text for text, is_trained in pieces if not is_trained)
    counts = {word: (context.count(word), trained.count(word)) for word in words}
    return [word for word, in_loss in words.items() if counts[word] != ((0, 1) if in_loss else (1, 0))]
