"""An inventory, a job and a playbook, as editors save them."""

import pytest

from clusterctl.common.config.inventory import load_inventory
from clusterctl.common.config.load import read_text
from clusterctl.common.config.playbook import load_playbook
from clusterctl.control.submit import submit
from clusterctl.errors import BadInput

TEXT = "café ☕\nsecond line"
FILES = {  # each with the way to read TEXT back
    "inventory": ('[nodes.a]\n[env]\nA = """{}"""\n', lambda path: load_inventory(path).env["A"]),
    "job": ('engine = "command"\ncommand = """{}"""\n', lambda path: submit.read(path).job.command),
    "playbook": ('[[steps]]\nrun = """{}"""\n', lambda path: load_playbook(path).steps[0].run),
}
SAVES = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 from Notepad": lambda text: ("\ufeff" + text).replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "two BOMs": lambda text: ("\ufeff" + text).encode("utf-8-sig"),
    "blank lines, no last newline": lambda text: f"\n \t\n{text.strip()}".encode(),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("kind", FILES)
def test_it_reads_as_the_clean_one(kind, save, tmp_path):
    template, read = FILES[kind]
    path = tmp_path / "my é file.TOML"
    path.write_bytes(SAVES[save](template.format(TEXT)))
    assert read(path) == TEXT


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        ("a\nb\ncafé".encode("cp1252"), "line 3 is not UTF-8"),
        ("a\nДля".encode("cp1251"), "line 2 is not UTF-8"),
        (b"\xef\xbb\xbfa\n\xe9\n", "line 2 is not UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "line 2 is not UTF-8"),
        ("你好 = 1".encode("utf-16-le"), "holds NUL bytes"),
    ],
)
def test_an_encoding_is_never_guessed(raw, words, tmp_path):
    (tmp_path / "a.toml").write_bytes(raw)
    with pytest.raises(BadInput, match=words):
        read_text(tmp_path / "a.toml")
