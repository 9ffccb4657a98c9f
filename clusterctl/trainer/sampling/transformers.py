"""Samples with a model of transformers: inside a learner, on the policy itself, or as an engine."""

from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from clusterctl.config.ppo import PpoJob, Rollout
from clusterctl.trainer import attention, cpu, logprobs, models
from clusterctl.trainer.sampling import EngineSpec, Request, Response
from clusterctl.trainer.sampling.plain import sender

__all__ = ["Engine", "generate", "sender", "unusable"]

COMPACT_BELOW = 0.75  # finished rows leave the batch once no more than this share is still running


def unusable(job: PpoJob) -> str | None:
    return "only vLLM can split a model over GPUs" if job.placement.tensor_parallel > 1 else None


class Engine:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.device = torch.device(spec.job.placement.device or "cpu")
        if self.device.type == "cpu":
            cpu.tune()
        self.model = models.load(spec.job.model.path, getattr(torch, spec.dtype), self.device)

    def generate(self, requests: list[Request], temperature: float) -> list[Response]:
        return generate(self.model, requests, temperature, self.spec.job.rollout, self.spec.stop_tokens)

    def sleep(self) -> None:
        self.model.to("cpu")
        torch.cuda.empty_cache()

    def begin_update(self) -> None:
        self.model.to(self.device)

    def load_weights(self, bucket: bytes) -> None:
        own = self.model.state_dict()
        for name, tensor in safetensors.torch.load(bucket).items():
            own[name].copy_(tensor)

    def end_update(self) -> None:
        """Nothing outlives a call of `generate`."""


@torch.no_grad()
def generate(
    model: Any, requests: list[Request], temperature: float, rollout: Rollout, stop_tokens: list[int]
) -> list[Response]:
    responses = []
    for start in range(0, len(requests), rollout.max_sequences):
        batch = requests[start : start + rollout.max_sequences]
        responses += _decode(model, batch, temperature, rollout.max_new_tokens, set(stop_tokens))
    return responses


def _decode(
    model: Any, requests: list[Request], temperature: float, most: int, stop: set[int]
) -> list[Response]:
    head = model.get_output_embeddings()
    # Each request draws its own numbers, so its response does not depend on the others in the batch.
    draws = np.stack([np.random.default_rng(request.seed).random(most, np.float32) for request in requests])
    draws = torch.from_numpy(draws).to(model.device)
    tokens: list[list[int]] = [[] for _ in requests]
    chances: list[list[float]] = [[] for _ in requests]
    cache = _Cache(model, [request.prompt for request in requests], most)
    rows = list(range(len(requests)))  # the request in each row of the cache
    running = set(rows)
    states = cache.prefill()
    for step in range(most):
        table = logprobs.distribution(states, head.weight, head.bias, temperature or 1.0)
        chosen = _draw(table, draws[rows, step]) if temperature else table.argmax(1)
        found = table.gather(1, chosen[:, None])[:, 0]
        for row, token, chance in zip(rows, chosen.tolist(), found.tolist(), strict=True):
            if row in running:
                tokens[row].append(token)
                chances[row].append(chance)
                if token in stop:
                    running.remove(row)
        if not running or step == most - 1:
            break
        if len(running) <= COMPACT_BELOW * len(rows):
            kept = [index for index, row in enumerate(rows) if row in running]
            rows, chosen = [rows[index] for index in kept], chosen[kept]
            cache.keep(kept)
        states = cache.advance(chosen)
    return [Response(tokens[row], chances[row], row not in running) for row in range(len(requests))]


def _draw(table: Tensor, uniform: Tensor) -> Tensor:
    cumulative = table.exp().cumsum_(1)
    chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=table.shape[1] - 1)


class _Cache:
    """Keys and values as [rows, heads, places, head size], made once. Equal prompts are read once."""

    def __init__(self, model: Any, prompts: list[list[int]], new_tokens: int) -> None:
        self.backbone, self.device = model.base_model, model.device
        self.prompts = prompts
        self.ends = torch.tensor([len(prompt) for prompt in prompts], device=self.device)
        self.used = max(map(len, prompts))
        self.places = self.used + new_tokens
        self.layers: dict[nn.Module, list[Tensor]] = {}

    def prefill(self) -> Tensor:
        """The state after each prompt."""
        unique = list(dict.fromkeys(map(tuple, self.prompts)))
        lengths = [len(prompt) for prompt in unique]
        packed = attention.Packed(lengths, self.device)
        starts = packed.bounds[[unique.index(tuple(prompt)) for prompt in self.prompts]].long()
        # Places after a prompt's end repeat its last token. They are masked until they are overwritten.
        offsets = torch.arange(self.used, device=self.device).minimum(self.ends[:, None] - 1)
        sources = starts[:, None] + offsets

        def attend(
            layer: nn.Module,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            scale: float | None,
            window: int | None,
        ) -> Tensor:
            self.layers[layer] = []
            for part in (key, value):
                store = part.new_zeros(len(self.prompts), part.shape[1], self.places, part.shape[2])
                store[:, :, : self.used] = part[sources].transpose(1, 2)
                self.layers[layer].append(store)
            return packed(layer, query, key, value, scale, window)

        tokens = torch.tensor([token for prompt in unique for token in prompt], device=self.device)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(self.device)
        return models.hidden_states(self.backbone, tokens, positions, attend)[sources[:, -1]]

    def advance(self, tokens: Tensor) -> Tensor:
        """The state after one more token in each row."""
        self.used += 1
        rows = torch.arange(len(tokens), device=self.device)
        ages = (self.ends[:, None] - torch.arange(self.used, device=self.device))[:, None, None]
        visible = ages >= 0

        def attend(
            layer: nn.Module,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            scale: float | None,
            window: int | None,
        ) -> Tensor:
            keys, values = self.layers[layer]
            keys[rows, :, self.ends], values[rows, :, self.ends] = key, value
            # The query heads that share a key head stand in for as many tokens, so no key is copied.
            grouped = query.reshape(len(rows), key.shape[1], -1, query.shape[2])
            mask = visible & (ages < window) if window else visible
            output = nn.functional.scaled_dot_product_attention(
                grouped, keys[:, :, : self.used], values[:, :, : self.used], mask, scale=scale
            )
            return output.flatten(1, 2)

        states = models.hidden_states(self.backbone, tokens, self.ends, attend)
        self.ends = self.ends + 1
        return states

    def keep(self, rows: list[int]) -> None:
        self.ends = self.ends[rows]
        for stores in self.layers.values():
            stores[:] = [store[rows] for store in stores]
