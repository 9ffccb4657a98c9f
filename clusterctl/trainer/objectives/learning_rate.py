"""The schedule of the learning rate."""

import math

from clusterctl.common.config.training import Train


def rate_factor(train: Train, done: int, total: int) -> float:
    """Returns the share of the full learning rate for a model that has taken `done` of its `total` steps."""
    if done < train.warmup_steps:
        return (done + 1) / train.warmup_steps

    progress = (done - train.warmup_steps) / (total - train.warmup_steps)
    if train.schedule == "linear":
        return 1 - progress
    if train.schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0
