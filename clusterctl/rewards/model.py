"""Scores with a reward model: a sequence classifier that has one output."""

from collections.abc import Iterator, Sequence

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from clusterctl.common.chat.renderer import Renderer
from clusterctl.common.data.hub import model_folder
from clusterctl.common.data.model_files import ModelReader
from clusterctl.common.data.tokenizer import from_transformers
from clusterctl.errors import BadInput, BadRow, Error
from clusterctl.rewards.base import Completion, Grade, as_reward

BATCH_TOKENS = 8192  # in one forward pass, padding included


class ModelScorer:
    def __init__(self, source: str, gpu: bool) -> None:
        self.source = source
        folder = model_folder(source)
        cuda = gpu and torch.cuda.is_available()
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.bfloat16 if cuda else torch.float32, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise BadInput(f"reward.model: {source} does not load as a classifier: {error}") from None
        missing = sorted(loading["missing_keys"])
        if missing:
            raise BadInput(
                f"reward.model: {source} has no weights for {', '.join(missing[:3])}, so its rewards would "
                "be random; name a model that was trained as a reward model"
            )
        if model.config.num_labels != 1:
            raise BadInput(
                f"reward.model: {source} has {model.config.num_labels} outputs, but a reward model has one; "
                "to choose among them, call it from a reward.function"
            )
        self.model = model.to("cuda" if cuda else "cpu").eval()
        own = from_transformers(self.tokenizer, ModelReader(source, folder, online=False))
        self.vocabulary = own.vocabulary
        self.renderer = Renderer(own, {}) if own.chat_template else None
        config = model.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or self.tokenizer.model_max_length
        # A decoder finds its last token by the config's padding id; without one, it takes a text at a time.
        pad = getattr(config, "pad_token_id", None)
        self.pads = pad is not None and pad == self.tokenizer.pad_token_id

    @torch.inference_mode()
    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        encoded = [*map(self._encode, completions)]
        rewards = [0.0] * len(completions)
        for batch in self._batches([len(inputs["input_ids"]) for inputs in encoded]):
            inputs = self.tokenizer.pad(
                [encoded[index] for index in batch], len(batch) > 1, padding_side="right", return_tensors="pt"
            )
            values = self.model(**inputs.to(self.model.device)).logits[:, 0].tolist()
            for index, value in zip(batch, values, strict=True):
                if as_reward(value) is None:
                    raise Error(
                        f"the reward model {self.source} returned {value}\n{completions[index].sample}"
                    )
                rewards[index] = value
        torch.cuda.empty_cache()  # others may share the GPU
        return [*map(Grade, rewards)]

    def close(self) -> None:
        self.model = None
        torch.cuda.empty_cache()

    def _encode(self, completion: Completion) -> dict[str, list[int]]:
        sample = completion.sample
        if self.renderer:
            [tokens] = self.vocabulary.encode_after([("", self._as_chat(self.renderer, completion))])
            inputs = {"input_ids": tokens, "attention_mask": [1] * len(tokens)}
        else:
            inputs = self.tokenizer(sample.prompt, sample.response)
        length = len(inputs["input_ids"])
        if length > self.context:
            raise Error(
                f"the reward model {self.source} reads {self.context} tokens, but a sample has "
                f"{length}; lower rollout.max_new_tokens or data.max_prompt_tokens\n{sample}"
            )
        return dict(inputs)

    def _as_chat(self, renderer: Renderer, completion: Completion) -> str:
        """An agent's turns hold their calls as the text that it wrote."""
        asked = completion.conversation or [{"role": "user", "content": completion.prompt}]
        turns = [{"role": turn["role"], "content": turn["content"]} for turn in completion.turns]
        try:
            return renderer.judged(asked, turns or [{"role": "assistant", "content": completion.response}])
        except BadRow as problem:
            raise Error(f"the reward model {self.source}: {problem}\n{completion.sample}") from None

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Yield batches of indices of texts of similar length, longest first."""
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while order:
            size = max(1, BATCH_TOKENS // max(1, lengths[order[0]])) if self.pads else 1
            yield order[:size]
            order = order[size:]
