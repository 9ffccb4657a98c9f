"""An inventory, a job and a playbook, as editors save them."""

import pytest

from clusterctl.config.inventory import load_inventory
from clusterctl.config.playbook import load_playbook
from clusterctl.jobs import submit

TEXT = "café ☕\nsecond line"
FILES = {  # each with the way to read TEXT back
    "inventory": ('[nodes.a]\n[env]\nA = """{}"""\n', lambda path: load_inventory(path).env["A"]),
    "job": ('engine = "command"\ncommand = """{}"""\n', lambda path: submit.read(path).shipment.job.command),
    "playbook": ('[[steps]]\nrun = """{}"""\n', lambda path: load_playbook(path).steps[0].run),
}
SAVES = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 from Notepad": lambda text: ("\ufeff" + text).replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "blank lines, no last newline": lambda text: f"\n \t\n{text.strip()}".encode(),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("kind", FILES)
def test_it_reads_as_the_clean_one(kind, save, tmp_path):
    template, read = FILES[kind]
    path = tmp_path / "my é file.TOML"
    path.write_bytes(SAVES[save](template.format(TEXT)))
    assert read(path) == TEXT
