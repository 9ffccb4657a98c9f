"""Files with passwords and private keys stay on the laptop, whichever folder of a job holds them."""

import json

import pytest

from clusterctl.control.jobs import load
from tests.control.engines.kit import JOB
from tests.lab.lab import merged

KEY = "-----BEGIN RSA PRIVATE KEY-----\nAAAA\n-----END RSA PRIVATE KEY-----\n"
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
PRIVATE = {".env": "", "a/.env.local": "", "a/prod.env": "", "a/id_ed25519": "", "a/.aws/config": ""}
PRIVATE |= {"a/deploy": KEY, "a/tls.pem": CERTIFICATE + KEY, "a/gcp.json": json.dumps({"private_key": KEY})}
PUBLIC = {"a/.env.example": "", "a/id_ed25519.pub": "", "a/ca.pem": CERTIFICATE, "a/env.py": f"{KEY!r}"}
REWARD = 'FILES = "a/", ".env"\ndef score(prompt, response, answer): ...'


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("working_dir", {"working_dir": "mine"}),
        ("model.path", {"model": {"path": "mine"}}),
        ("data.train", {"data": {"train": "mine"}}),
        ("reward.function", {"reward": {"rule": None, "function": "mine/r.py:score"}}),
    ],
)
def test_they_are_left_out_and_named(tmp_path, key, changes):
    for name, text in (PRIVATE | PUBLIC | {"r.py": REWARD}).items():
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).write_text(text)
    job_files = load.make(merged(JOB, changes), (), tmp_path, "job.toml").job_files
    shipped = {str(file).partition("/mine/")[2] for file in job_files.files.values()}
    assert shipped - {""} == {*PUBLIC, "r.py"}
    [note] = [note for note in job_files.notes if "passwords" in note]
    assert note.startswith(f"{key}: left out") and all(name in note for name in PRIVATE)


@pytest.mark.parametrize(
    ("listed", "shipped"),
    [("keys.yaml", {"main.py"}), ("/src/keys.yaml", {"main.py"}), ("src/", {"main.py", "keys.yaml"})],
)
def test_a_working_dir_obeys_its_repositorys_list_and_keeps_no_variant_of_env(tmp_path, listed, shipped):
    for name in (".git/HEAD", "src/main.py", "src/keys.yaml", "src/.env~", "src/.env-prod", "src/.env_local"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text(listed)
    job = {"engine": "command", "command": "true", "working_dir": "."}
    files = load.make(job, (), tmp_path / "src", "job.toml").job_files.files
    assert {name for name in files if not name.startswith("clusterctl")} == shipped
