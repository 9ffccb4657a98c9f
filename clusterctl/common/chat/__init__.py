"""Converts between conversations and a model's tokens: chat templates, loss masks, thinking, tool calls."""
