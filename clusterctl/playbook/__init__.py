"""Steps that prepare nodes."""
