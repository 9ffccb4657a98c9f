"""`play` and `exec`: playbooks of steps that prepare nodes, and single commands on many nodes."""
