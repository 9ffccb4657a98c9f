"""Runs around OpenRLHF and verl, in their environments: data goes in, metrics and a model come out."""
