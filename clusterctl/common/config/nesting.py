"""Limits how deeply a user's lists and tables nest, since Python's own limit ends in a traceback."""

MAX_DEPTH = 100
TOO_DEEP = f"nested too deeply; the limit is {MAX_DEPTH} levels"


def is_too_deep(value: object) -> bool:
    """Whether lists and tables nest more than `MAX_DEPTH` levels deep in the value. It does not recurse."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False

        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True
