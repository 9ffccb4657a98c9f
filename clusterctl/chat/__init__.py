"""Conversations as a model reads and writes them: its chat template, token ids, loss mask and tool calls."""
