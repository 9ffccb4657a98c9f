"""Runs on a node, and inspects its hardware, health and network links for `init`, `up` and `doctor`."""
