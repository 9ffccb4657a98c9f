import zlib


def score(response: str) -> float:
    """A coin toss: nearly every group has a signal, and no trainer learns to write less than the other."""
    return float(zlib.crc32(response.encode()) % 2)
