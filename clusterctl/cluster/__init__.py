"""Stage 1: up, status, down and doctor."""
