"""Keeps files with passwords and private keys out of the folders that are shipped with a job.

A shipped file ends up on every node, in the run folder and in its backups, and any Ray client can read it.
"""

import re
from collections.abc import Iterable
from pathlib import Path

MOST_KEY_BYTES = 64 << 10  # a larger file is not searched for a private key
MOST_NAMED = 8  # the note lists at most this many files
_FOLDERS = {".ssh", ".gnupg", ".aws", ".azure", ".kube", ".huggingface"}
_NAMES = re.compile(
    r".*\.env~?|\.env[._-](?!(.*\.)?(example|sample|template|dist)$).*|\.envrc"
    r"|[._]netrc|\.pgpass|\.pypirc|\.npmrc|\.git-credentials|kaggle\.json"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(ppk|p12|pfx|jks)",
    re.IGNORECASE,
)
_KEY = rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY"
_KEY_FILE = re.compile(rb"\A\s*(?=-----BEGIN |Bag Attributes).*?" + _KEY, re.DOTALL)
_SERVICE_ACCOUNT = re.compile(rb'"private_key"\s*:\s*"' + _KEY)  # Google's, in JSON


def without(files: Iterable[Path], root: Path, key: str, notes: list[str]) -> list[Path]:
    """Returns the files that hold no credentials, and adds a line to `notes` that names the others.

    `root` is the folder that holds the files, and `key` is the job's key that named it.
    """
    kept = []
    left_out = []
    for file in files:
        name = file.relative_to(root)
        if _FOLDERS.intersection(name.parts[:-1]) or _is_credential(file):
            left_out.append(name.as_posix())
        else:
            kept.append(file)
    if left_out:
        more = f" and {len(left_out) - MOST_NAMED} more" if len(left_out) > MOST_NAMED else ""
        notes.append(
            f"{key}: left out, since they may hold passwords or keys: {', '.join(left_out[:MOST_NAMED])}"
            f"{more}; pass a value with `secrets`, or put the file on the nodes"
        )
    return kept


def _is_credential(file: Path) -> bool:
    """Whether a file's name, or a private key in its content, marks it as a credential."""
    if _NAMES.fullmatch(file.name) or (file.is_symlink() and _NAMES.fullmatch(file.resolve().name)):
        return True
    if file.stat().st_size > MOST_KEY_BYTES:
        return False
    content = file.read_bytes()
    return bool(_KEY_FILE.match(content) or (file.suffix == ".json" and _SERVICE_ACCOUNT.search(content)))
