"""Inspects a node for `init`, `up` and `doctor`: its hardware, its health and its links."""
