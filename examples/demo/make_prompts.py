"""Write train.jsonl and eval.jsonl: the beginnings of sentences, put together from three lists."""

import json
import random
from itertools import product
from pathlib import Path

WHO = [
    "The cook",
    "My aunt",
    "A pirate",
    "The old man",
    "Our teacher",
    "The queen",
    "A farmer",
    "The children",
]
DID = ["bought", "found", "wanted", "painted", "brought", "dreamed of", "wrote about", "looked at"]
WHAT = ["a", "the", "two", "many"]
HELD_OUT = 16

if __name__ == "__main__":
    lines = [json.dumps({"prompt": " ".join(words)}) + "\n" for words in product(WHO, DID, WHAT)]
    random.Random(0).shuffle(lines)
    Path(__file__).with_name("eval.jsonl").write_text("".join(lines[:HELD_OUT]))
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[HELD_OUT:]))
