"""Holds the renderer against real chat templates: transformers' text, TRL's masks, and each one's own calls.

Arguments: folders of .jinja files. Each gets a token for every byte, and its own control tokens.
"""

import contextlib
import sys
from collections import defaultdict
from pathlib import Path

import transformers
from trl.chat_template_utils import get_training_chat_template

from clusterctl.common.chat.messages import tool_call
from clusterctl.common.config.sft import ChatData
from clusterctl.common.data.conversations import conversation_of
from clusterctl.common.data.prompts import Prompt, PromptBuilder
from clusterctl.errors import BadRow
from tests.common.chat import calls
from tests.common.chat.families import BOS, EOS, byte_backend, tokenizer_for

DATA = ChatData(train="rows")
QUESTION = {"role": "user", "content": "Name a fruit."}
ANSWER = {"role": "assistant", "content": "A pear."}
THOUGHT = "<think>\nIt should be ripe.\n</think>\n\nA pear."


class Comparison:
    """Each method returns its verdict on one template."""

    def __init__(self, template: str) -> None:
        backend = byte_backend()
        self.builder = PromptBuilder(DATA, tokenizer_for(template, backend=backend))
        self.theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=template
        )
        self.example = self._example({"messages": [QUESTION, ANSWER]})
        self.tokens = list(self.example.tokens)
        self.loss = [self.tokens[place] for span in self.example.trained for place in span]

    def two_columns_and_a_chat(self) -> str:
        for answer in (ANSWER["content"], THOUGHT):
            columns = self._example({"prompt": QUESTION["content"], "answer": answer})
            chat = self._example({"messages": [QUESTION, ANSWER | {"content": answer}]})
            if (columns.tokens, columns.trained) != (chat.tokens, chat.trained):
                return "DIFFER"
        return "one example"

    def the_templates_own_text(self) -> str:
        own = self.theirs.apply_chat_template(self._messages(), tokenize=False, **self._no_tools())
        if self.example.rendered == own:
            return "equal"
        if self.example.rendered == own + self.builder.end_of_reply:
            return "equal, and then the stop token that the template leaves out"
        return "DIFFERS"

    def trls_mask_of_a_completion(self) -> str:
        """As SFTTrainer makes it: all that follows the prompt's tokens."""
        ids = {"return_dict": False, **self._no_tools()}
        prompt = self.theirs.apply_chat_template(self._messages()[:1], add_generation_prompt=True, **ids)
        whole = self.theirs.apply_chat_template(self._messages(), **ids)
        if whole[: len(prompt)] != prompt:
            return "TRL warns that its prompt does not begin its example"
        return self._against(whole[len(prompt) :])

    def trls_mask_of_the_assistant(self) -> str:
        """As SFTTrainer makes it with assistant_only_loss, from TRL's own rewrite of the template."""
        template = None
        with contextlib.suppress(Exception):
            template = get_training_chat_template(self.theirs) or self.theirs.chat_template
        if not template or "endgeneration" not in template:
            return "TRL makes none"
        found = self.theirs.apply_chat_template(
            self._messages(), chat_template=template, return_assistant_tokens_mask=True
        )
        masked = zip(found["input_ids"], found["assistant_masks"], strict=True)
        return self._against([token for token, counts in masked if counts])

    def tools(self) -> str:
        renderer = self.builder.renderer()
        if not renderer.template.call_form:
            return "the template writes no calls"
        called = {"role": "assistant", "content": "", "tool_calls": [tool_call("book", calls.ARGUMENTS)]}
        read = calls.read_back(renderer, called)
        if [(call.name, call.arguments) for call in read] != [("book", calls.ARGUMENTS)]:
            return "NOT READ BACK"
        renderer.after_reply([QUESTION, called, {"role": "tool", "content": "Booked."}], calls.TOOLS)
        return "a call is read back with its types, and its result is shown"

    def _against(self, theirs: list[int]) -> str:
        if theirs == self.loss:
            return "equal"
        if theirs[: len(self.loss)] == self.loss:
            return "equal up to the stop token; TRL also trains on what follows it"
        if self.loss[:-1] == theirs:
            return "equal, and we also train on the stop token, which TRL lacks"
        ours = self.theirs.decode(self.loss)
        before, found, _ = self.theirs.decode(theirs).partition(ours)
        if found and self.example.pieces[0].text.endswith(before):
            return "TRL also trains on the end of the generation prompt"
        return f"DIFFERS: ours is {ours!r}, and TRL's {self.theirs.decode(theirs)!r}"

    def _example(self, row: dict) -> Prompt:
        conversation = conversation_of(row, DATA, True, ())
        return self.builder.encode([(conversation, self.builder.render(conversation))])[0]

    def _messages(self) -> list[dict]:
        if self.builder.renderer().template.content_as_parts:
            return [
                one | {"content": [{"type": "text", "text": one["content"]}]} for one in (QUESTION, ANSWER)
            ]
        return [QUESTION, ANSWER]

    def _no_tools(self) -> dict:
        return {"tools": self.builder.renderer().template.no_tools}


CHECKS = [
    Comparison.two_columns_and_a_chat,
    Comparison.the_templates_own_text,
    Comparison.trls_mask_of_a_completion,
    Comparison.trls_mask_of_the_assistant,
    Comparison.tools,
]


def main(folders: list[str]) -> None:
    files = [file for folder in folders for file in sorted(Path(folder).glob("*.jinja"))]
    templates = {file.read_text(): file.stem for file in files if not file.stem.endswith("_training")}
    verdicts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for template, name in templates.items():
        try:
            comparison = Comparison(template)
        except BadRow as problem:
            verdicts["a question and an answer"][f"REFUSED: {problem}"].append(name)
            continue
        for check in CHECKS:
            try:
                verdict = check(comparison)
            except BadRow as problem:
                verdict = f"REFUSED: {problem}"
            verdicts[check.__name__.replace("_", " ")][verdict].append(name)
    print(f"{len(templates)} different templates")
    for check_name, found in verdicts.items():
        print(f"\n{check_name}")
        for verdict, names in sorted(found.items(), key=lambda item: -len(item[1])):
            print(f"{len(names):5}  {verdict}" + (f" ({', '.join(names)})" if len(names) <= 15 else ""))


if __name__ == "__main__":
    main(sys.argv[1:])
