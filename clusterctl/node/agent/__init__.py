"""Runs on a node for the length of one SSH session, and serves the laptop.

It answers function calls, tunnels connections, relays HTTP and transfers files to other nodes.
"""
