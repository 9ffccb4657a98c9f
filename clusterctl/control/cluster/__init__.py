"""Starts, checks and stops a cluster: `init`, `up`, `status`, `down` and `doctor`."""
