"""Decodes with a model of transformers, a round at a time, so that requests can join and be aborted."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clusterctl.config.ppo import Rollout
from clusterctl.trainer.model import logprobs
from clusterctl.trainer.sampling import PollResult, Request, Response
from clusterctl.trainer.sampling.cpu_cache import SharedPromptCache
from clusterctl.trainer.sampling.cpu_weights import ArrangedWeights
from clusterctl.trainer.sampling.kv_cache import KvCache
from clusterctl.trainer.sampling.responses import ResponseBuilder
from clusterctl.trainer.sampling.stop_strings import StopStrings

COMPACT_BELOW = 0.75  # finished rows leave the batch once no more than this share is still running
GROWTH = 1.5  # a batch is prefilled again, with the waiting requests, if that makes it so much larger


@dataclass
class Decoder:
    model: Any
    rollout: Rollout
    stop_tokens: list[int]
    stop_strings: StopStrings | None

    def __post_init__(self) -> None:
        self.queue: dict[int, ResponseBuilder] = {}  # the requests of `poll`
        self.batch: list[ResponseBuilder] = []  # those of them that are being decoded
        self.rounds: Iterator[int] = iter(())

    def poll(self, added: dict[int, Request], rounds: int | None) -> PollResult:
        start = time.perf_counter()
        self.prefilled = 0
        self.queue |= {key: self._row(request) for key, request in added.items()}
        before = self._sampled()
        done = self._decode_rounds(rounds) if rounds else self._decode_batch()
        tokens = self._sampled() - before
        ended = {key: self.queue.pop(key).response() for key, row in list(self.queue.items()) if row.ended}
        if not self.queue:
            self.abort()  # frees the KV cache
        return PollResult(ended, done, time.perf_counter() - start, tokens, self.prefilled)

    def _decode_rounds(self, rounds: int) -> int:
        done = 0
        while done < rounds and (wanted := self._next_batch(list(self.queue.values()))):
            running = sum(not row.ended for row in self.batch)
            if len(wanted) < GROWTH * running and (more := next(self.rounds, 0)):
                done += more
            else:
                self._begin_batch(wanted, math.ceil(len(wanted) / 2))
        return done

    def _decode_batch(self) -> int:
        """Decodes the next batch to its end. No request joins it, so none is prefilled again."""
        wanted = self._next_batch(list(self.queue.values()))
        if wanted:
            self._begin_batch(wanted, len(wanted))
        return sum(self.rounds)

    def _begin_batch(self, rows: list[ResponseBuilder], enough: int) -> None:
        self.batch = rows
        self.prefilled += sum(map(len, {tuple(row.context) for row in rows}))
        self.rounds = self._decode(rows, rows[0].temperature(self.rollout.temperature), enough)

    def _sampled(self) -> int:
        return sum(len(row.logprobs) for row in self.queue.values())

    def abort(self) -> dict[int, Response]:
        responses = {key: row.response() for key, row in self.queue.items()}
        self.__post_init__()
        return responses

    def _row(self, request: Request) -> ResponseBuilder:
        return ResponseBuilder(request, self.rollout.longest_response, self.stop_tokens, self.stop_strings)

    def _next_batch(self, rows: list[ResponseBuilder]) -> list[ResponseBuilder]:
        rows = [row for row in rows if not row.ended]
        if rows and self.model.forward_pass.alone:  # padding would change a sequence's log-probs
            rows = [row for row in rows if len(row.context) == len(rows[0].context)]
        return rows[: self.rollout.max_sequences]

    def _decode(self, rows: list[ResponseBuilder], temperature: float, enough: int) -> Iterator[int]:
        """Adds tokens to the rows, and yields the number of rounds since it last did."""
        if self.model.forward_pass.packed:
            return _decode_packed(self.model, rows, temperature)
        return _decode_padded(self.model, rows, temperature, enough)


def _uniforms(rows: list[ResponseBuilder], count: int) -> Tensor:
    """Returns the next [rows, count] numbers of each request's seed, so no response depends on its batch."""
    drawn = [
        np.random.default_rng(row.request.seed).random(len(row.tokens) + count, np.float32) for row in rows
    ]
    return torch.from_numpy(np.stack([numbers[-count:] for numbers in drawn]))


def _choose(table: Tensor, uniform: Tensor, greedy: bool) -> tuple[Tensor, Tensor]:
    """Returns a token for each row of log-probs, and its log-prob."""
    if greedy:
        chosen = table.argmax(1, keepdim=True)
    else:
        cumulative = table.exp().cumsum_(1)
        chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        chosen.clamp_(max=table.shape[1] - 1)
    return chosen[:, 0], table.gather(1, chosen)[:, 0]


def _extend(rows: list[ResponseBuilder], chosen: Tensor, found: Tensor) -> None:
    for row, token, logprob in zip(rows, chosen.tolist(), found.tolist(), strict=True):
        row.add(token, logprob)


@torch.no_grad()
def _decode_padded(model: Any, rows: list[ResponseBuilder], temperature: float, enough: int) -> Iterator[int]:
    """Decodes a model that cannot be packed, by transformers' own `generate` and the model's own cache.

    That cannot pause, so it runs until `enough` rows have ended, or one reaches its limit.
    """
    count = min(row.room for row in rows)
    steps = iter(_uniforms(rows, count).to(model.device).T)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Draws a token, and returns scores that make greedy search choose it."""
        table = (logits.float() / (temperature or 1.0)).log_softmax(-1)
        chosen, found = _choose(table, next(steps), greedy=not temperature)
        _extend(rows, chosen, found)
        return torch.full_like(logits, -math.inf).scatter_(1, chosen[:, None], 0.0)

    def done(*_: Any, **__: Any) -> Tensor:
        ended = torch.tensor([row.ended for row in rows])
        return (ended | (ended.sum() >= enough)).to(model.device)

    contexts = [torch.tensor(row.context, device=model.device) for row in rows]
    padded = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    output = model.generate(
        input_ids=padded(contexts),
        attention_mask=padded([torch.ones_like(context) for context in contexts]),
        logits_processor=[draw],
        max_new_tokens=count,
        eos_token_id=sorted(rows[0].stop_tokens) or None,
        stopping_criteria=[done],
        pad_token_id=0,
        do_sample=False,
        use_cache=True,
    )
    yield output.shape[1] - max(map(len, contexts))


@torch.no_grad()
def _decode_packed(model: Any, rows: list[ResponseBuilder], temperature: float) -> Iterator[int]:
    head = model.get_output_embeddings()
    transform = model.forward_pass.logits
    rooms = [row.room for row in rows]
    draws = _uniforms(rows, max(rooms)).to(model.device)
    kind = SharedPromptCache if head.weight.is_cpu and head.weight.dtype == torch.float32 else KvCache
    cache: SharedPromptCache | KvCache = kind(model, [row.context for row in rows], rooms)
    states = cache.prefill()
    weights = ArrangedWeights(model, len(rows), max(rooms))
    for step in range(max(rooms)):
        table = logprobs.distribution(weights.product(head)(states), temperature or 1.0, transform)
        chosen, found = _choose(table, draws[:, step], greedy=not temperature)
        _extend(rows, chosen, found)
        yield 1
        kept = [index for index, row in enumerate(rows) if not row.ended]
        if not kept:
            return
        if len(kept) <= COMPACT_BELOW * len(rows):
            rows = [rows[index] for index in kept]
            chosen = chosen[kept]
            draws = draws[kept]
            cache.keep(kept)
        with weights.in_use():
            states = cache.advance(chosen)
