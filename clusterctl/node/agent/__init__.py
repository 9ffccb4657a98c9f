"""Serves the laptop for the length of one SSH session: calls, tunnels, HTTP and transfers to other nodes."""
