"""Loads, plans and submits jobs. It needs only Ray's address, a token and access to the run folders."""
