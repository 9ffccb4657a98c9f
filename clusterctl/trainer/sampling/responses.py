"""Builds a response token by token, and decides when it ends. All sampling back ends use this rule."""

from clusterctl.trainer.sampling import Request, Response
from clusterctl.trainer.sampling.stop_strings import StopStrings


class ResponseBuilder:
    """Collects the tokens that an engine samples for one request, until the response ends.

    `finished` is True once a stop token or a stop string has come. `ended` is True then, or once the token
    limit is reached.
    """

    def __init__(
        self, request: Request, max_tokens: int, stop_tokens: list[int], stop_strings: StopStrings | None
    ) -> None:
        self.request = request
        self.stop_tokens = stop_tokens
        self.stop_strings = stop_strings
        self.tokens = list(request.sampled)  # a stop string may have begun in these
        self.logprobs: list[float] = []
        self.room = (request.limit or max_tokens) - len(self.tokens)  # how many tokens it may still get
        self.finished = False
        self.ended = False

    @property
    def context(self) -> list[int]:
        """The token ids that the model has as input: the prompt, and then the response so far."""
        return self.request.prompt + self.tokens

    def temperature(self, default: float) -> float:
        """Returns the request's own sampling temperature, or `default` if the request sets none."""
        return default if self.request.temperature is None else self.request.temperature

    def add(self, token: int, logprob: float) -> None:
        """Appends a sampled token and its log-prob to the response, and checks whether the response ends.

        Does nothing if the response has already ended.
        """
        if self.ended:
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.room -= 1

        if token in self.stop_tokens:
            self.finished = True
        elif self.stop_strings is not None:
            self.finished = self.stop_strings.completed_by_last(self.tokens)
        self.ended = self.finished or not self.room

    def response(self) -> Response:
        """Returns the `Response` so far, without the earlier tokens that the request itself brought along."""
        return Response(self.tokens[len(self.request.sampled) :], self.logprobs, self.finished)
