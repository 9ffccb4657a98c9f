"""`du`, `rm` and `prune`: what takes room on the nodes, and ways to free it."""
