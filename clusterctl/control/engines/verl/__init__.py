"""The engine `verl`."""
