"""Runs on a node's own python3 (3.8 or later), with the standard library alone.

The control side sends this package over SSH's stdin under another name, so imports inside it are relative.
"""


class Refusal(Exception):
    """Reaches the user as a message, behind the node's name."""
