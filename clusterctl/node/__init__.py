"""The code that runs on a node's own Python (3.8 or later), with the standard library alone.

The control side sends this package over SSH's stdin under another name, so imports inside it are relative.
Ray sends it by value, so it has no `functools.cache`, whose functions are pickled by name.
"""


class Refusal(Exception):
    """An expected failure. The user sees its message after the node's name."""
