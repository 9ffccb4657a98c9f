"""Samples with a model of transformers: inside a learner, on the policy itself, or as an engine."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from clusterctl.config.ppo import PpoJob, Rollout
from clusterctl.trainer.model import attention, cpu, loading, logprobs, lora, networks
from clusterctl.trainer.model.weights import ModuleWeights
from clusterctl.trainer.sampling import EngineSpec, Request, Response, Sampler, WeightForm, checksums
from clusterctl.trainer.sampling.plain import sender
from clusterctl.trainer.sampling.stop_strings import StopStrings, stop_strings_of

__all__ = ["ENGINE", "generate", "sender", "unusable"]

COMPACT_BELOW = 0.75  # finished rows leave the batch once no more than this share is still running


def unusable(job: PpoJob) -> str | None:
    return "only vLLM can split a model over GPUs" if job.placement.tensor_parallel > 1 else None


class TransformersEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.device = torch.device(spec.job.placement.device or "cpu")
        if self.device.type == "cpu":
            cpu.tune()
        job = spec.job
        self.model = networks.load(job.model.path, getattr(torch, spec.dtype), self.device, length=job.length)
        if job.train.lora_rank:
            lora.add(self.model, job.train)
        self.stop_strings = stop_strings_of(job)

    def form(self) -> WeightForm:
        return "module"

    def generate(self, requests: list[Request], temperature: float) -> list[Response]:
        rollout, stop_tokens = self.spec.job.rollout, self.spec.stop_tokens
        return generate(self.model, requests, temperature, rollout, stop_tokens, self.stop_strings)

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
        """There is nothing to drop, since no cache outlives a call of `generate`."""

    def checksums(self) -> list[dict[str, int]]:
        return [checksums.of(ModuleWeights(self.model))]


ENGINE: type[Sampler] = TransformersEngine


class _Stop(NamedTuple):
    tokens: set[int]
    strings: StopStrings | None

    def ends(self, response: list[int]) -> bool:
        return response[-1] in self.tokens or bool(self.strings and self.strings.completed_by_last(response))


@torch.no_grad()
def generate(
    model: Any,
    requests: list[Request],
    temperature: float,
    rollout: Rollout,
    stop_tokens: list[int],
    stop_strings: StopStrings | None = None,
) -> list[Response]:
    stop = _Stop(set(stop_tokens), stop_strings)
    decode = _decode_packed if model.forward_pass.packed else _decode_padded
    batches: dict[tuple[int, int], list[int]] = {}
    for index, request in enumerate(requests):
        # Where padding would change a sequence's log-probs, a batch holds prompts of one length.
        length = len(request.prompt) if model.forward_pass.alone else 0
        batches.setdefault((index // rollout.max_sequences, length), []).append(index)
    responses: dict[int, Response] = {}
    for batch in batches.values():
        own = [requests[index] for index in batch]
        decoded = decode(model, own, temperature, rollout.max_new_tokens, stop)
        responses.update(zip(batch, decoded, strict=True))
    return [responses[index] for index in range(len(requests))]


def _uniforms(requests: list[Request], count: int) -> Tensor:
    """Returns [requests, count] numbers from each request's seed, so no response depends on its batch."""
    rows = [np.random.default_rng(request.seed).random(count, np.float32) for request in requests]
    return torch.from_numpy(np.stack(rows))


def _choose(table: Tensor, uniform: Tensor, greedy: bool) -> tuple[Tensor, Tensor]:
    """Returns a token for each row of log-probs, and its log-prob."""
    if greedy:
        chosen = table.argmax(1, keepdim=True)
    else:
        cumulative = table.exp().cumsum_(1)
        chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        chosen.clamp_(max=table.shape[1] - 1)
    return chosen[:, 0], table.gather(1, chosen)[:, 0]


def _decode_padded(
    model: Any, requests: list[Request], temperature: float, max_tokens: int, stop: _Stop
) -> list[Response]:
    """Decodes a model that cannot be packed, by transformers' own `generate` and the model's own cache."""
    draws = _uniforms(requests, max_tokens).to(model.device)
    tokens: list[list[int]] = [[] for _ in requests]
    sampled_logprobs: list[list[float]] = [[] for _ in requests]
    finished = [False] * len(requests)
    steps = iter(draws.T)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Draws a token, and returns scores that make greedy search choose it."""
        table = (logits.float() / (temperature or 1.0)).log_softmax(-1)
        chosen, found = _choose(table, next(steps), greedy=not temperature)
        for row, (token, logprob) in enumerate(zip(chosen.tolist(), found.tolist(), strict=True)):
            if not finished[row]:
                tokens[row].append(token)
                sampled_logprobs[row].append(logprob)
                finished[row] = stop.ends(tokens[row])
        return torch.full_like(logits, -math.inf).scatter_(1, chosen[:, None], 0.0)

    prompts = [torch.tensor(request.prompt, device=model.device) for request in requests]
    padded = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    model.generate(
        input_ids=padded(prompts),
        attention_mask=padded([torch.ones_like(prompt) for prompt in prompts]),
        logits_processor=[draw],
        max_new_tokens=max_tokens,
        eos_token_id=sorted(stop.tokens) or None,
        stopping_criteria=[lambda *_, **__: torch.tensor(finished, device=model.device)],
        pad_token_id=0,
        do_sample=False,
        use_cache=True,
    )
    return [*map(Response, tokens, sampled_logprobs, finished)]


def _decode_packed(
    model: Any, requests: list[Request], temperature: float, max_tokens: int, stop: _Stop
) -> list[Response]:
    head, transform = model.get_output_embeddings(), model.forward_pass.logits
    draws = _uniforms(requests, max_tokens).to(model.device)
    tokens: list[list[int]] = [[] for _ in requests]
    sampled_logprobs: list[list[float]] = [[] for _ in requests]
    cache = _KvCache(model, [request.prompt for request in requests], max_tokens)
    rows = list(range(len(requests)))  # the request in each row of the cache
    running = set(rows)
    states = cache.prefill()
    for step in range(max_tokens):
        table = logprobs.distribution(states, head.weight, head.bias, temperature or 1.0, transform)
        chosen, found = _choose(table, draws[rows, step], greedy=not temperature)
        for row, token, logprob in zip(rows, chosen.tolist(), found.tolist(), strict=True):
            if row in running:
                tokens[row].append(token)
                sampled_logprobs[row].append(logprob)
                if stop.ends(tokens[row]):
                    running.remove(row)
        if not running or step == max_tokens - 1:
            break
        if len(running) <= COMPACT_BELOW * len(rows):
            kept = [index for index, row in enumerate(rows) if row in running]
            rows, chosen = [rows[index] for index in kept], chosen[kept]
            cache.keep(kept)
        states = cache.advance(chosen)
    return [Response(tokens[row], sampled_logprobs[row], row not in running) for row in range(len(requests))]


class _KvCache:
    """Holds keys and values as [rows, heads, places, head size], allocated once."""

    def __init__(self, model: Any, prompts: list[list[int]], new_tokens: int) -> None:
        self.backbone, self.device = loading.backbone(model), model.device
        self.prompts = prompts
        self.ends = torch.tensor([len(prompt) for prompt in prompts], device=self.device)
        self.used = max(map(len, prompts))
        self.places = self.used + new_tokens
        self.layers: dict[nn.Module, list[Tensor]] = {}

    def prefill(self) -> Tensor:
        """Returns the hidden state after each prompt. Equal prompts are computed once."""
        unique = list(dict.fromkeys(map(tuple, self.prompts)))
        lengths = [len(prompt) for prompt in unique]
        packed = attention.PackedAttention(lengths, self.device)
        starts = packed.bounds[[unique.index(tuple(prompt)) for prompt in self.prompts]].long()
        # Places after a prompt's end repeat its last token. They are masked until they are overwritten.
        offsets = torch.arange(self.used, device=self.device).minimum(self.ends[:, None] - 1)
        sources = starts[:, None] + offsets

        def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
            self.layers[layer] = []
            for part in (k, v):
                store = part.new_zeros(len(self.prompts), part.shape[1], self.places, part.shape[2])
                store[:, :, : self.used] = part[sources].transpose(1, 2)
                self.layers[layer].append(store)
            return packed(layer, q, k, v, *options)

        tokens = torch.tensor([token for prompt in unique for token in prompt], device=self.device)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(self.device)
        return networks.hidden_states(self.backbone, tokens, positions, attend)[sources[:, -1]]

    def advance(self, tokens: Tensor) -> Tensor:
        """Returns the hidden state after one more token in each row."""
        self.used += 1
        rows = torch.arange(len(tokens), device=self.device)
        ages = (self.ends[:, None] - torch.arange(self.used, device=self.device))[:, None, None]
        visible = ages >= 0

        def attend(
            layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            keys, values = self.layers[layer]
            keys[rows, :, self.ends], values[rows, :, self.ends] = k, v
            keys, values = keys[:, :, : self.used], values[:, :, : self.used]
            # The query heads that share a key head stand in for as many tokens, so no key is copied.
            grouped = q.reshape(len(rows), k.shape[1], -1, q.shape[2])
            mask = visible & (ages < window) if window else visible
            return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)

        states = networks.hidden_states(self.backbone, tokens, self.ends, attend)
        self.ends = self.ends + 1
        return states

    def keep(self, rows: list[int]) -> None:
        self.ends = self.ends[rows]
        for stores in self.layers.values():
            stores[:] = [store[rows] for store in stores]
