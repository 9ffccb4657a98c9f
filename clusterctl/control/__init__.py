"""The code that runs on the laptop, behind the verbs and the Python API. It is never shipped to a node."""
