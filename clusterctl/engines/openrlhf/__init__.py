"""The engine `openrlhf`."""
