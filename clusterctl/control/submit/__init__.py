"""Starts runs: `submit` with its sweeps, `eval`, `serve` and `shell`."""
