"""A response while an engine decodes it. Every back end ends a response by this one rule."""

from clusterctl.trainer.sampling import Request, Response
from clusterctl.trainer.sampling.stop_strings import StopStrings


class ResponseBuilder:
    def __init__(
        self, request: Request, max_tokens: int, stop_tokens: list[int], stop_strings: StopStrings | None
    ) -> None:
        self.request = request
        self.stop_tokens = stop_tokens
        self.stop_strings = stop_strings
        self.tokens = list(request.sampled)  # a stop string may have begun in these
        self.logprobs: list[float] = []
        self.room = (request.limit or max_tokens) - len(self.tokens)  # how many tokens it may still get
        self.finished = self.ended = False

    @property
    def context(self) -> list[int]:
        return self.request.prompt + self.tokens

    def temperature(self, default: float) -> float:
        return default if self.request.temperature is None else self.request.temperature

    def add(self, token: int, logprob: float) -> None:
        """Tokens that come after its end are ignored."""
        if self.ended:
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.room -= 1
        strings = self.stop_strings
        self.finished = token in self.stop_tokens or (
            strings is not None and strings.completed_by_last(self.tokens)
        )
        self.ended = self.finished or not self.room

    def response(self) -> Response:
        return Response(self.tokens[len(self.request.sampled) :], self.logprobs, self.finished)
