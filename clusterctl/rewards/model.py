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
    """Scores with a reward model in this process."""

    def __init__(self, source: str, gpu: bool) -> None:
        """Loads the model: onto a GPU if `gpu` allows that and there is one, and else onto the CPU."""
        self.source = source
        folder = model_folder(source)
        on_gpu = gpu and torch.cuda.is_available()
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.bfloat16 if on_gpu else torch.float32, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise BadInput(f"reward.model: {source} does not load as a classifier: {error}") from None
        _require_reward_model(source, sorted(loading["missing_keys"]), model.config.num_labels)
        self.model = model.to("cuda" if on_gpu else "cpu").eval()

        chat_tokenizer = from_transformers(self.tokenizer, ModelReader(source, folder, online=False))
        self.vocabulary = chat_tokenizer.vocabulary
        self.renderer = Renderer(chat_tokenizer, {}) if chat_tokenizer.chat_template else None

        config = model.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or self.tokenizer.model_max_length
        # A decoder finds its last token by the config's padding id; without one, it takes a text at a time.
        pad_id = getattr(config, "pad_token_id", None)
        self.can_pad = pad_id is not None and pad_id == self.tokenizer.pad_token_id

    @torch.inference_mode()
    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        encoded = [self._encode(completion) for completion in completions]
        lengths = [len(inputs["input_ids"]) for inputs in encoded]

        rewards = [0.0] * len(completions)
        for batch in self._batches(lengths):
            values = self._forward([encoded[index] for index in batch])
            for index, value in zip(batch, values, strict=True):
                if as_reward(value) is None:
                    sample = completions[index].sample
                    raise Error(f"the reward model {self.source} returned {value}\n{sample}")
                rewards[index] = value

        torch.cuda.empty_cache()  # other processes may share the GPU
        return [Grade(reward) for reward in rewards]

    def _forward(self, encoded: list[dict[str, list[int]]]) -> list[float]:
        """Returns the model's output for each of the encoded texts, from one pass."""
        inputs = self.tokenizer.pad(
            encoded, padding=len(encoded) > 1, padding_side="right", return_tensors="pt"
        )
        output = self.model(**inputs.to(self.model.device))
        return output.logits[:, 0].tolist()

    def close(self) -> None:
        self.model = None
        torch.cuda.empty_cache()

    def _encode(self, completion: Completion) -> dict[str, list[int]]:
        """Returns the model's inputs: a chat if it has a chat template, and else a pair of texts."""
        sample = completion.sample
        if self.renderer:
            chat = self._as_chat(self.renderer, completion)
            [tokens] = self.vocabulary.encode_after([("", chat)])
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
        """Renders the prompt and the response. An agent's tool calls stay the text that it wrote."""
        prompt = completion.conversation or [{"role": "user", "content": completion.prompt}]
        turns = [{"role": turn["role"], "content": turn["content"]} for turn in completion.turns]
        if not turns:
            turns = [{"role": "assistant", "content": completion.response}]
        try:
            return renderer.for_reward_model(prompt, turns)
        except BadRow as problem:
            raise Error(f"the reward model {self.source}: {problem}\n{completion.sample}") from None

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Yields batches of indices of texts of similar length, longest first."""
        remaining = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while remaining:
            size = 1
            if self.can_pad:
                longest = max(1, lengths[remaining[0]])
                size = max(1, BATCH_TOKENS // longest)
            yield remaining[:size]
            remaining = remaining[size:]


def _require_reward_model(source: str, missing_weights: list[str], outputs: int) -> None:
    """Raises BadInput unless the classifier has all of its weights, and exactly one output."""
    if missing_weights:
        raise BadInput(
            f"reward.model: {source} has no weights for {', '.join(missing_weights[:3])}, so its rewards "
            "would be random; name a model that was trained as a reward model"
        )
    if outputs != 1:
        raise BadInput(
            f"reward.model: {source} has {outputs} outputs, but a reward model has one; "
            "to choose among them, call it from a reward.function"
        )
