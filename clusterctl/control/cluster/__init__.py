"""Starts, checks and stops a cluster from the laptop: `init`, `up`, `status`, `down` and `doctor`."""
