"""Wraps OpenRLHF and verl in their runtimes: converts the data, and records the metrics and the model."""
