"""Polls a sampler in the test's own process until its responses are complete."""

from dataclasses import replace

from clusterctl.trainer.sampling.decoding import Decoder


def generate(sampler, requests, temperature):
    """Returns the sampler's response to each request, in the order of the requests."""
    added = {key: replace(request, temperature=temperature) for key, request in enumerate(requests)}
    ended = sampler.poll(added, None).ended
    while len(ended) < len(added):
        ended |= sampler.poll({}, None).ended
    return [ended[key] for key in added]


def generate_with_model(model, requests, temperature, rollout, stop_tokens, stop_strings=None):
    """Like `generate`, with a new `Decoder` of a transformers model as the sampler."""
    decoder = Decoder(model, rollout, stop_tokens, stop_strings)
    return generate(decoder, requests, temperature)
