"""The one place where the bytes of a user's settings or data become text."""

import io
import json
from typing import BinaryIO

BOM = "\ufeff"  # files that were joined or saved twice hold more than the one that the codec removes


def open_text(file: BinaryIO, errors: str = "strict") -> io.TextIOWrapper:
    """Opens a file in UTF-8, UTF-16 or UTF-32 as text, with every line ending read as \\n.

    The byte order mark or the zeros among the first four bytes tell these apart. Legacy code pages are not
    guessed, since a wrong guess would change the text in silence.
    """
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors)
