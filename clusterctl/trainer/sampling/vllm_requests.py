"""Tracks the requests that a vLLM engine is decoding, and collects their tokens.

Requests go straight to vLLM's EngineCore, and bypass its output processor. That processor builds several
objects for each token, and would take as much CPU time as the scheduler does.
"""

import itertools
import time
from typing import Any

from clusterctl.trainer import private
from clusterctl.trainer.sampling import PollResult, Response
from clusterctl.trainer.sampling.responses import ResponseBuilder

OUTPUT_FIELDS = ("request_id", "new_token_ids", "new_logprobs", "finish_reason")


class RunningRequests:
    """The requests in progress in one vLLM engine, with methods to add, decode and abort them."""

    def __init__(self, llm: Any) -> None:
        def engine_attribute(path: str) -> Any:
            return private.require("vllm", f"llm_engine.{path}", llm)

        self.process = engine_attribute("input_processor.process_inputs")
        self.tasks = engine_attribute("get_supported_tasks")()
        self.add_to_core = engine_attribute("engine_core.add_request")
        self.abort_in_core = engine_attribute("engine_core.abort_requests")
        self.step_core = engine_attribute("engine_core.get_output")
        # This is None without async scheduling.
        self.scheduled_ahead = engine_attribute("engine_core.engine_core.batch_queue")
        for field in OUTPUT_FIELDS:
            private.require("vllm", f"v1.engine.EngineCoreOutput.{field}")
        self.rows: dict[str, ResponseBuilder] = {}  # by vLLM's id
        self.keys: dict[str, int] = {}  # the caller's key for each of vLLM's ids
        # Ids are never reused. A caller's key may be, while a scheduled batch still names the old request.
        self.ids = map(str, itertools.count())
        self.tokens = 0  # sampled in this poll
        self.prefilled = 0  # tokens of context that were prefilled in this poll

    def add(self, key: int, row: ResponseBuilder, temperature: float, adapter: Any) -> None:
        """Submits one request to vLLM under the caller's `key`. `adapter` is a `LoRARequest`, or None."""
        from vllm.inputs import tokens_input
        from vllm.sampling_params import SamplingParams

        settings = SamplingParams(
            temperature=temperature,
            seed=row.request.seed,
            max_tokens=row.room,
            stop_token_ids=list(row.stop_tokens),
            ignore_eos=True,  # the stop tokens alone end a response
            logprobs=0,  # of the sampled token only
            detokenize=False,
            skip_clone=True,  # no other request has this object
        )
        name = next(self.ids)
        request = self.process(name, tokens_input(row.context), settings, self.tasks, lora_request=adapter)
        self.add_to_core(request)
        self.rows[name] = row
        self.keys[name] = key

    def decode(self, rounds: int, start: float) -> PollResult:
        """Decodes for `rounds` rounds or until no request is left, and returns the responses that ended.

        `start` is the `time.perf_counter()` at which the poll began.
        """
        ended: dict[int, Response] = {}
        done = 0
        self.tokens = 0
        self.prefilled = 0
        while self.rows and done < rounds:
            ended |= self._step()
            done += 1
        if not self.rows:
            self._drain()
        return PollResult(ended, done, time.perf_counter() - start, self.tokens, self.prefilled)

    def abort(self) -> dict[int, Response]:
        """Ends all requests in vLLM, and returns each one's partial response by the caller's key."""
        self.abort_in_core(list(self.rows))
        partial = self._remove(list(self.rows))
        self._drain()
        return partial

    def _step(self) -> dict[int, Response]:
        """Decodes one more token for the running requests, and returns the responses that end with it.

        Stop strings are found here, and not by vLLM's own `stop`, which sees a different text than the reward
        does: its decoder starts within the prompt, and holds back a token that ends in part of a character.
        """
        rows = self.rows
        ended = []
        outputs = self.step_core().outputs
        for output in outputs:  # this runs for every token, so it must stay cheap
            row = rows[output.request_id]
            tokens = output.new_token_ids
            if len(tokens) != 1:
                raise RuntimeError(
                    f"vLLM gave {len(tokens)} tokens for a request in one round, instead of one; "
                    f"its finish reason is {output.finish_reason!r}"
                )
            if not row.logprobs:
                self._check_first(row, output)
            row.add(tokens[0], output.new_logprobs.logprobs.item(0))
            if row.ended:
                ended.append(output.request_id)
            elif output.finish_reason is not None:
                raise RuntimeError(
                    f"vLLM ended a response early, with finish reason {output.finish_reason!r}"
                )
        self.tokens += len(outputs)
        self.abort_in_core(ended)  # vLLM skips the requests that it has ended itself
        return self._remove(ended)

    def _check_first(self, row: ResponseBuilder, output: Any) -> None:
        """Counts a request's prefill, and checks that its first log-prob is that of the sampled token."""
        self.prefilled += len(row.request.prompt) + len(row.tokens)
        if output.new_logprobs.logprob_token_ids.item(0) != output.new_token_ids[0]:
            raise RuntimeError("vLLM gave the log-prob of another token than the one that it sampled")

    def _remove(self, names: list[str]) -> dict[int, Response]:
        """Forgets the requests with these vLLM ids, and returns their responses by the caller's keys."""
        return {self.keys.pop(name): self.rows.pop(name).response() for name in names}

    def _drain(self) -> None:
        """Waits for the batches that vLLM has scheduled ahead, once no request is running.

        Those batches read the weights, so they must end before a weight sync changes the weights.
        """
        self.step_core()  # the workers learn which requests have ended
        while self.scheduled_ahead:
            self.step_core()
