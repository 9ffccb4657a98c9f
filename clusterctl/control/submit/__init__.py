"""Starts runs on a cluster: `submit` with its sweeps, `eval`, `serve` and `shell`. It runs on the laptop."""
