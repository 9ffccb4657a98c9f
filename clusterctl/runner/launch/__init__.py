"""Starts a job's command on the head or on other nodes, and ends its processes afterwards."""
