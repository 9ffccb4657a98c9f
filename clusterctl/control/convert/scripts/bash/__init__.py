"""The parts of bash that `shell.Shell` and `words.Expander` are built from. None of them runs anything."""
