"""Implements `du`, `rm` and `prune` on the laptop: they measure and free disk space on the nodes."""
