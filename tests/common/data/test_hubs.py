"""The hubs' real clients, against a small server that speaks both protocols."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from clusterctl.common.data.hub import model_folder
from clusterctl.errors import BadInput

pytest.importorskip("huggingface_hub")

SHARDS = ["model-1.safetensors", "model-2.safetensors"]
NEEDED = {
    "config.json": "{}",
    "tokenizer.json": "{}",
    "chat_template.jinja": "chat",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}),
    **dict.fromkeys(SHARDS, "weights"),
}
SPARE = ["pytorch_model.bin", "consolidated.safetensors", "tf_model.h5", "onnx/config.json", "README.md"]
REPOS = {
    "lab/model": {**NEEDED, **dict.fromkeys(SPARE, "spare")},
    "lab/gated": NEEDED,
    "lab/data": {"train.jsonl": '{"prompt": "to train"}', "test.jsonl": '{"prompt": "to test"}'},
    "lab/cells": {"train.csv": "prompt,answer\nNA,007\n"},
}
COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests += 1
        repo = next((name for name in REPOS if f"/{name}" in url.path), None)
        body = self.body(repo, url.path.partition(repo)[2], parse_qs(url.query)) if repo else None
        data = (body if isinstance(body, str) else json.dumps({} if body is None else body)).encode()
        if (
            repo == "lab/gated"
            and "/resolve/" in url.path
            and self.headers["Authorization"] != "Bearer hf_ok"
        ):
            return self.send_error(401)
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if repo else "RepoNotFound")
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def body(self, repo, rest, query):
        files = REPOS[repo]
        if rest == "/repo":
            return files.get(query["FilePath"][0])
        if rest.startswith("/repo/"):
            listing = [{"Path": name, "Type": "blob", "Size": len(text)} for name, text in files.items()]
            return {"Code": 200, "Data": {"Files": listing}}
        if rest.startswith("/resolve/"):
            return files.get(rest.split("/", 3)[3])
        if rest.startswith("/tree/"):
            oids = {name: hashlib.sha1(text.encode()).hexdigest() for name, text in files.items()}
            return [
                {"type": "file", "path": name, "size": len(files[name]), "oid": oids[name]} for name in files
            ]
        return {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    """`hub.run(code)` prints `code` in a new process, since the clients read their settings once."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(sys.path)}
        env |= {"HF_ENDPOINT": address, "MODELSCOPE_ENDPOINT": address}

        def run(code, **more):
            program = (
                "from clusterctl.common.config.data import Data\n"
                "from clusterctl.errors import Error\n"
                "from clusterctl.common.data.hub import model_folder\n"
                "from clusterctl.common.data.tables import read_table\n"
                f"try: print({code})\n"
                "except Error as error: print(type(error).__name__, error)"
            )
            command = [sys.executable, "-c", program]
            done = subprocess.run(command, env=env | more, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stderr
            return done.stdout.strip()

        server.run, server.requests = run, 0
        yield server
        server.shutdown()


def state(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("prefix", ["", "modelscope:"])
@pytest.mark.long
def test_a_model_is_downloaded_once_and_only_what_is_needed(hub, tmp_path, prefix):
    call = f"model_folder('{prefix}lab/model')"
    folder = tmp_path / hub.run(call)
    assert {path.name: path.read_text() for path in folder.glob("[!.]*")} == NEEDED

    before = (hub.requests, state(tmp_path))
    assert hub.run(call) == str(folder)
    assert (hub.requests, state(tmp_path)) == before  # so it needs no network, and no right to write

    (folder / SHARDS[1]).unlink()
    assert hub.run(call) == str(folder)
    assert (folder / SHARDS[1]).read_text() == "weights"


@pytest.mark.parametrize("prefix", ["", "modelscope:"])
def test_a_misspelt_model_is_bad_input(hub, prefix):
    said = hub.run(f"model_folder('{prefix}lab/modle')")
    assert said.startswith(f"BadInput the model {prefix}lab/modle is not on the hub, or is private (404)")


def test_a_hub_out_of_reach_is_worth_another_try(hub):
    expected = "NotDownloaded the model lab/model is not in this node's cache and cannot be downloaded"
    assert hub.run("model_folder('lab/model')", HF_HUB_OFFLINE="1").startswith(expected)
    hub.shutdown()
    hub.server_close()
    assert hub.run("model_folder('lab/model')").startswith(expected)


@pytest.mark.parametrize("prefix", ["", "modelscope:"])
@pytest.mark.long
def test_a_data_set_is_read_by_split(hub, prefix):
    rows = f"[*read_table(Data(train='x'), '{prefix}lab/data', 'x', 'test')]"
    assert hub.run(rows) == "[('test.jsonl, line 1', {'prompt': 'to test'})]"
    assert "has no split 'dev', only ['train', 'test']" in hub.run(rows.replace("'test'", "'dev'"))


@pytest.mark.long
def test_a_hubs_cells_are_read_as_written_with_or_without_the_hub(hub):
    rows = "[*read_table(Data(train='x'), 'lab/cells', 'x', 'train')]"
    expected = "[('train.csv, line 2', {'prompt': 'NA', 'answer': '007'})]"
    said = hub.run(rows, HF_HUB_OFFLINE="1")
    assert said.startswith("NotDownloaded the data set lab/cells is not in this node's")
    assert hub.run(rows) == expected
    assert hub.run(rows, HF_HUB_OFFLINE="1") == expected


@pytest.mark.parametrize("missing", ["config.json", "tokenizer.json", SHARDS[1]])
def test_a_folder_that_lacks_a_part_is_refused(tmp_path, missing):
    for name, text in NEEDED.items():
        (tmp_path / name).write_text(text)
    assert model_folder(f"node:{tmp_path}") == tmp_path
    (tmp_path / missing).unlink()
    with pytest.raises(BadInput, match=f"has no {missing.removesuffix('.json')}"):
        model_folder(f"node:{tmp_path}")


def test_a_commit_is_loaded_and_no_other_in_its_place(hub):
    folder = hub.run(f"model_folder('lab/model@{COMMIT}')")
    assert (
        folder.endswith(COMMIT)
        and hub.run(f"model_folder('lab/model@{COMMIT}')", HF_HUB_OFFLINE="1") == folder
    )
    assert "is not in this node's cache" in hub.run(
        f"model_folder('lab/model@{'b' * 40}')", HF_HUB_OFFLINE="1"
    )


@pytest.mark.slow
def test_a_data_sets_commit_is_read_and_no_other_in_its_place(hub):
    rows = f"[*read_table(Data(train='x'), 'lab/cells@{COMMIT}', 'x', 'train')]"
    assert "'007'" in hub.run(rows) and "'007'" in hub.run(rows, HF_HUB_OFFLINE="1")
    assert "is not in this node's cache" in hub.run(rows.replace(COMMIT, "b" * 40), HF_HUB_OFFLINE="1")
