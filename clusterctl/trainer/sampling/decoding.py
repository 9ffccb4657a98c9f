"""The decoding loop of the `transformers` back end.

It works in rounds, each of which gives every running request one token. Between rounds, new requests can join
and running ones can be aborted.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clusterctl.common.config.training import Rollout
from clusterctl.trainer.model import logprobs
from clusterctl.trainer.sampling import PollResult, Request, Response
from clusterctl.trainer.sampling.cpu_cache import SharedPromptCache
from clusterctl.trainer.sampling.cpu_weights import PrepackedWeights
from clusterctl.trainer.sampling.kv_cache import KvCache
from clusterctl.trainer.sampling.responses import ResponseBuilder
from clusterctl.trainer.sampling.stop_strings import StopStrings

COMPACT_BELOW = 0.75  # finished rows leave the batch once no more than this share is still running
# Waiting requests join a running batch only if that makes it this many times larger, since the whole batch
# must then be prefilled again.
GROWTH = 1.5


@dataclass
class Decoder:
    """Queues sampling requests, and decodes them in batches with a transformers model."""

    model: Any
    rollout: Rollout
    stop_tokens: list[int]
    stop_strings: StopStrings | None

    def __post_init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        """Forgets all requests, which also frees the KV cache."""
        self.queue: dict[int, ResponseBuilder] = {}  # all requests not yet returned, by key
        self.batch: list[ResponseBuilder] = []  # those of them that are being decoded
        self.rounds: Iterator[int] = iter(())  # decodes the batch further each time it is advanced

    def poll(self, added: dict[int, Request], rounds: int | None) -> PollResult:
        """Queues the `added` requests, decodes, and returns the responses that have ended.

        It decodes for about `rounds` tokens of each request, or with None one whole batch to its end.
        """
        start = time.perf_counter()
        self.prefilled = 0
        self.queue |= {key: self._row(request) for key, request in added.items()}

        sampled_before = self._sampled()
        rounds_done = self._decode_rounds(rounds) if rounds else self._decode_batch()
        tokens = self._sampled() - sampled_before

        ended_keys = [key for key, row in self.queue.items() if row.ended]
        ended = {key: self.queue.pop(key).response() for key in ended_keys}
        if not self.queue:
            self.abort()  # frees the KV cache
        return PollResult(ended, rounds_done, time.perf_counter() - start, tokens, self.prefilled)

    def _decode_rounds(self, rounds: int) -> int:
        """Decodes until `rounds` rounds are done or no request is left, and returns the rounds done."""
        done = 0
        while done < rounds:
            wanted = self._next_batch(list(self.queue.values()))
            if not wanted:
                break

            running = sum(not row.ended for row in self.batch)
            keeps_batch = len(wanted) < GROWTH * running
            advanced = next(self.rounds, 0) if keeps_batch else 0
            if advanced:
                done += advanced
            else:
                self._begin_batch(wanted, math.ceil(len(wanted) / 2))
        return done

    def _decode_batch(self) -> int:
        """Decodes the next batch of requests to its end, and returns the number of rounds.

        No request joins the batch meanwhile, so nothing is prefilled twice.
        """
        wanted = self._next_batch(list(self.queue.values()))
        if wanted:
            self._begin_batch(wanted, len(wanted))
        return sum(self.rounds)

    def _begin_batch(self, rows: list[ResponseBuilder], enough: int) -> None:
        """Replaces the running batch with `rows`, and counts the tokens that must be prefilled for it.

        A model that cannot pause between rounds will decode until `enough` of the rows have ended.
        """
        self.batch = rows
        distinct_contexts = {tuple(row.context) for row in rows}
        self.prefilled += sum(map(len, distinct_contexts))
        temperature = rows[0].temperature(self.rollout.temperature)
        self.rounds = self._decode(rows, temperature, enough)

    def _sampled(self) -> int:
        """Returns how many tokens have been sampled for the requests that are in the queue."""
        return sum(len(row.logprobs) for row in self.queue.values())

    def abort(self) -> dict[int, Response]:
        """Ends all requests, and returns each one's partial response by the request's key."""
        responses = {key: row.response() for key, row in self.queue.items()}
        self._reset()
        return responses

    def _row(self, request: Request) -> ResponseBuilder:
        return ResponseBuilder(request, self.rollout.longest_response, self.stop_tokens, self.stop_strings)

    def _next_batch(self, rows: list[ResponseBuilder]) -> list[ResponseBuilder]:
        """Returns the oldest unfinished requests that can be decoded together in one batch."""
        rows = [row for row in rows if not row.ended]
        if rows and self.model.forward_pass.alone:  # padding would change a sequence's log-probs
            rows = [row for row in rows if len(row.context) == len(rows[0].context)]
        return rows[: self.rollout.max_sequences]

    def _decode(self, rows: list[ResponseBuilder], temperature: float, enough: int) -> Iterator[int]:
        """Returns an iterator that samples more tokens for the rows each time it is advanced.

        It yields the number of decoding rounds since its previous yield.
        """
        if self.model.forward_pass.packed:
            return _decode_packed(self.model, rows, temperature)
        return _decode_padded(self.model, rows, temperature, enough)


def _uniforms(rows: list[ResponseBuilder], count: int) -> Tensor:
    """Returns the uniform random numbers for each row's next `count` tokens, as [rows, count].

    Each row draws from its own request's seed, so a response does not depend on the rest of its batch.
    """
    drawn = []
    for row in rows:
        generator = np.random.default_rng(row.request.seed)
        numbers = generator.random(len(row.tokens) + count, np.float32)
        drawn.append(numbers[-count:])  # the earlier ones belong to the tokens already sampled
    return torch.from_numpy(np.stack(drawn))


def _choose(table: Tensor, uniform: Tensor, greedy: bool) -> tuple[Tensor, Tensor]:
    """Samples one token for each row, and returns the tokens and their log-probs, both as [rows].

    `table` holds log-probs as [rows, vocabulary]. `uniform` holds one random number in [0, 1) for each row.
    """
    if greedy:
        chosen = table.argmax(1, keepdim=True)
    else:
        cumulative = table.exp().cumsum_(1)
        chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        chosen.clamp_(max=table.shape[1] - 1)
    return chosen[:, 0], table.gather(1, chosen)[:, 0]


def _extend(rows: list[ResponseBuilder], chosen: Tensor, chosen_logprobs: Tensor) -> None:
    """Appends one sampled token and its log-prob to each row's response. Both tensors are [rows]."""
    for row, token, logprob in zip(rows, chosen.tolist(), chosen_logprobs.tolist(), strict=True):
        row.add(token, logprob)


@torch.no_grad()
def _decode_padded(model: Any, rows: list[ResponseBuilder], temperature: float, enough: int) -> Iterator[int]:
    """Decodes a left-padded batch with transformers' own `generate`, and yields the number of rounds once.

    This is for models that do not support packed sequences. `generate` cannot pause, so it runs until
    `enough` rows have ended, or until one row reaches its token limit.
    """
    count = min(row.room for row in rows)
    steps = iter(_uniforms(rows, count).to(model.device).T)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Samples each row's next token, and returns scores that force greedy search to pick that token."""
        table = (logits.float() / (temperature or 1.0)).log_softmax(-1)
        chosen, chosen_logprobs = _choose(table, next(steps), greedy=not temperature)
        _extend(rows, chosen, chosen_logprobs)
        return torch.full_like(logits, -math.inf).scatter_(1, chosen[:, None], 0.0)

    def done(*_: Any, **__: Any) -> Tensor:
        """Tells `generate` which rows to stop, as [rows]: the ended ones, or all once `enough` have ended."""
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
    """Decodes a batch with this package's own KV cache, and yields 1 after each round of one token a row."""
    head = model.get_output_embeddings()
    transform = model.forward_pass.logits
    tokens_left = [row.room for row in rows]
    draws = _uniforms(rows, max(tokens_left)).to(model.device)

    is_fp32_on_cpu = head.weight.is_cpu and head.weight.dtype == torch.float32
    cache_class = SharedPromptCache if is_fp32_on_cpu else KvCache
    cache: SharedPromptCache | KvCache = cache_class(model, [row.context for row in rows], tokens_left)
    states = cache.prefill()
    weights = PrepackedWeights(model, len(rows), max(tokens_left))

    for step in range(max(tokens_left)):
        table = logprobs.distribution(weights.product(head)(states), temperature or 1.0, transform)
        chosen, chosen_logprobs = _choose(table, draws[:, step], greedy=not temperature)
        _extend(rows, chosen, chosen_logprobs)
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
