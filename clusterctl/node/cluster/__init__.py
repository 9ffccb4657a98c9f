"""The supervisor, which keeps a node's Ray running from `up` to `down`, and the head's record of other nodes.

This code runs on each node, in the node's own Python. Only ray_entry.py runs in the runtime's Python.
"""
