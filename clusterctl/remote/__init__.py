"""Reaches nodes: the connection, the agent on it, fan-out, and HTTP through it."""
