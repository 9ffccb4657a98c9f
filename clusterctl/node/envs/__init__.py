"""Builds Python environments on a node, and finds models in its hub caches."""
