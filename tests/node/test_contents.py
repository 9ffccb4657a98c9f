"""An input is known by what a job reads of it, on the laptop and on a node alike."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.node.files import contents, digests

WEIGHTS = ["model-1.safetensors", "model-2.safetensors", "adapter/adapter_model.safetensors"]
SETTINGS = ["config.json", "tokenizer.json", "chat_template.jinja", "adapter/adapter_config.json"]
SPARE = ["README.md", "pytorch_model.bin", "score.json", ".cache/download.json", "onnx/config.json"]
MODELS = st.fixed_dictionaries(dict.fromkeys(WEIGHTS + SETTINGS + SPARE, st.binary(max_size=4)))


def measured(files, kind=contents.MODEL, name=""):
    with tempfile.TemporaryDirectory() as folder:
        for inner, data in files.items():
            Path(folder, inner).parent.mkdir(exist_ok=True)
            Path(folder, inner).write_bytes(data)
        found = contents.measure(folder, {"key": [name, kind]})["key"]
        if not name:  # as the laptop finds it, from the files that it ships
            shipped = {inner: digests.sha256(Path(folder, inner)) for inner in files}
            assert found == contents.of_digests(shipped, kind)
        return found


@settings(max_examples=40)
@given(MODELS, st.sampled_from(WEIGHTS + SETTINGS + SPARE))
def test_a_models_digests_change_with_the_files_that_are_loaded_and_no_others(files, changed):
    before, after = measured(files), measured(files | {changed: files[changed] + b"!"})
    assert (before["weights"] != after["weights"]) == (changed in WEIGHTS)
    assert (before["digest"] != after["digest"]) == (changed not in SPARE)


def test_code_on_a_node_is_the_file_and_what_it_imports():
    files = {
        "reward.py": b"import helper",
        "helper.py": b"from deep import a",
        "deep/a.py": b"",
        "other.py": b"",
    }
    before = measured(files, contents.CODE, "reward.py")
    changes = {
        name: measured(files | {name: data + b" "}, contents.CODE, "reward.py")
        for name, data in files.items()
    }
    assert [name for name, after in changes.items() if after == before] == ["other.py"]


def test_what_is_missing_is_left_out(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    assert contents.measure(str(tmp_path), {"a": ["~no-such-user", "data"], "b": ["", "data"]}) == {}
