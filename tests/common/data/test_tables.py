"""Folders, saved data sets, compressed files and long rows."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from clusterctl.common.config.data import Data
from clusterctl.common.data import rows
from clusterctl.common.data.tables import read_table
from clusterctl.errors import BadInput

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def write(tmp_path):
    def make(name, content=None):
        """Writes a file in the folder `set`. By default it has one row, whose prompt is the file's name."""
        if content is None:
            content = f"prompt\n{name}\n" if name.endswith(".csv") else json.dumps({"prompt": name})
        path = tmp_path / "set" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    return make


def table(source="./set", held_out=False, **keys):
    data = Data(**({"train": "./other", "eval": source} if held_out else {"train": source}) | keys)
    return list(read_table(data, source, source[2:], data.eval_split if held_out else data.train_split))


def prompts(*arguments, **keys):
    return [row["prompt"] for _, row in table(*arguments, **keys)]


def zipped(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


@pytest.fixture(params=["saved", "saved test", "rows.jsonl", "train.jsonl", "test.jsonl", "shards"])
def undivided(request, write):
    """One table of the prompts a to d, and the name of its split."""
    lines = [json.dumps({"prompt": letter}) for letter in "abcd"]
    split = "test" if "test" in request.param else "train"
    if request.param.startswith("saved"):
        named = datasets.Split.TEST if split == "test" else None
        datasets.Dataset.from_dict({"prompt": list("abcd")}, split=named).save_to_disk("set")
    elif request.param == "shards":
        for number, line in enumerate(lines):
            write(f"part-{number}.jsonl", line)
    else:
        write(request.param, "\n".join(lines))
    return split


def test_one_table_serves_for_training_or_as_held_out(undivided):
    assert prompts() == prompts(held_out=True) == list("abcd")
    assert prompts(held_out=True, eval={"a": "./set", "b": "lab/data"}, eval_split="dev") == list("abcd")


def test_one_table_does_not_serve_as_both(undivided, tmp_path):
    with pytest.raises(BadInput, match=rf"set has no split .*, only \['{undivided}'\]; name another source"):
        table(eval=f"node:{tmp_path}/set/")  # this is refused if its split is "test", and else the next
        table(held_out=True, train=["./other", f"node:{tmp_path}/set/"])


def test_one_table_can_be_divided(undivided):
    keys = {"train_split": f"{undivided}[:75%]", "eval_split": f"{undivided}[75%:]"}
    assert prompts(eval="./set", **keys) == list("abc")
    assert prompts(held_out=True, train="./set", **keys) == ["d"]


def test_one_table_lacks_a_split_of_another_name(undivided):
    with pytest.raises(BadInput, match=r"no split 'hard', only .*; set data.train_split"):
        table(train_split="hard")


def test_a_split_that_is_lacking_is_refused_with_those_that_there_are(write):
    write("train.jsonl")
    write("dev.jsonl")
    parts = {split: datasets.Dataset.from_dict({"prompt": [split]}) for split in ("train", "validation")}
    datasets.DatasetDict(parts).save_to_disk("saved")
    for source in ("./set", "./saved"):
        with pytest.raises(BadInput, match=r"'test', only \['train', 'validation'\]; set data.eval_split"):
            table(source, held_out=True)
    assert prompts(train_split="validation + train[-1:]") == ["dev.jsonl", "train.jsonl"]
    assert prompts("./saved", train_split="all") == ["train", "validation"]
    with pytest.raises(BadInput, match=r"data.train_split is 'train\[half\]'"):
        table(train_split="train[half]")


@pytest.mark.parametrize(
    "names",
    [
        "problems.jsonl heldout.jsonl",
        "problems.jsonl heldout.csv",
        "problems/data.jsonl heldout/data.jsonl",
        "train.jsonl heldout.jsonl",
        "test.jsonl problems.jsonl",
        "train.jsonl test.jsonl extra.json",
        "train.jsonl train_heldout.jsonl",
        "train.jsonl train.csv",
        "train.jsonl train.jsonl.bak",
        "train_test.jsonl",
        "train/a.jsonl train/b.jsonl train/c.csv",
        "aime2024.jsonl aime2025.jsonl",
        "rows_v1.jsonl rows_v2.jsonl",
        "data/train-00000-of-00001.jsonl heldout.jsonl",
    ],
)
def test_files_that_are_not_clearly_one_split_are_refused(write, names):
    for name in names.split():
        write(name)
    with pytest.raises(BadInput, match="name the files themselves") as caught:
        table()
    assert names.split()[-1] in str(caught.value)


def test_an_archive_hides_no_second_split(write):
    write("all.zip", zipped(dict.fromkeys(["problems.jsonl", "heldout.jsonl"], '{"prompt": "a"}')))
    with pytest.raises(BadInput, match=r"all.zip/heldout.jsonl, all.zip/problems.jsonl are not numbered"):
        table()
    with pytest.raises(BadInput, match="holds 2 data files; unpack it"):
        table("./set/all.zip")


@pytest.mark.parametrize(
    "names",
    [
        "1.csv 2.csv",
        "part-00003.jsonl part-00004.jsonl",
        "gsm8k_0.json gsm8k_1.jsonl",
        "train/algebra.jsonl train/geometry.jsonl",
        "data/train-00000-of-00002-0a1b2c3d4e5f6a7b.jsonl data/train-00001-of-00002-ffeeddccbbaa9988.jsonl",
    ],
)
def test_shards_are_read_in_order_and_notes_are_not(write, names):
    for name in names.split():
        write(name)
    write("README.md", "# Rows")
    write(".ipynb_checkpoints/old.jsonl")
    if ".csv" not in names:
        write("stats.json", '{"rows": 2}')
    assert prompts() == names.split()


def test_a_gpu_says_which_files_make_a_split(write):
    for name in ("a.jsonl", "b.jsonl", "spare.jsonl"):
        write(name)
    write("README.md", "---\nconfigs:\n- config_name: default\n  data_files: [a.jsonl, b.jsonl]\n---\n")
    assert prompts() == ["a.jsonl", "b.jsonl"]


def test_a_gpu_may_say_how_its_files_are_read(write):
    write("a.csv", "Hi,7\n")
    config = {"config_name": "default", "data_files": "a.csv", "column_names": ["prompt", "answer"]}
    write("README.md", f"---\nconfigs: {json.dumps([config])}\n---\n")
    assert prompts() == ["Hi"]


CELLS = ["007", "NA", "null", "12345678901234567890123", "1.10", "2024-01-02", "True"]


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json"])
def test_a_folder_gives_the_same_cells_as_its_file(write, suffix, cell):
    row = {"prompt": "Q", "answer": cell}
    text = {".csv": f"prompt,answer\nQ,{cell}", ".tsv": f"prompt\tanswer\nQ\t{cell}"}
    write(f"train{suffix}", text.get(suffix, json.dumps(row)))
    [(place, alone)] = table(f"./set/train{suffix}")
    assert alone == row and table() == [(f"train{suffix}, {place}", row)]


def test_a_fault_in_a_folder_names_its_file(write):
    write("part-0.jsonl")
    write("part-1.jsonl", '{"prompt": "a"}\n{oops}')
    with pytest.raises(BadInput, match=r"set/part-1.jsonl, line 2: not valid JSON"):
        table()


PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    ".lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
    ".zip": lambda content: zipped({"rows.csv": content, "__MACOSX/._rows.csv": "x", "README": "x"}),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_in_a_folder_and_alone(write, suffix):
    packed = PACKERS[suffix]("prompt,answer\nQ,007\n".encode("utf-16"))
    write(f"train.csv{suffix}", packed)
    for source in ("./set", f"./set/train.csv{suffix}"):
        assert [row for _, row in table(source)] == [{"prompt": "Q", "answer": "007"}]
    write(f"train.csv{suffix}", packed[:-12])
    with pytest.raises(BadInput, match=r"train.csv"):
        table(f"./set/train.csv{suffix}")


def test_a_tar_archive_of_one_file_is_read(write):
    write(".rows/a.csv", "prompt\n007\n")
    with tarfile.open("set/train.csv.tar.gz", "w:gz") as tar:
        tar.add("set/.rows/a.csv", "./a.csv")
    assert prompts() == prompts("./set/train.csv.tar.gz") == ["007"]


def test_a_format_that_only_datasets_reads_still_works(write):
    write("train.txt", "Hi\n")
    assert table(prompt="text") == [("row 1", {"text": "Hi"})]


@pytest.mark.parametrize("form", ["saved", "parquet"])
def test_images_stay_raw_and_uneven_chats_are_parsed(monkeypatch, form):
    image = {"bytes": b"no picture", "path": None}
    chat = [{"role": "user", "content": "Hi"}, {"role": "tool", "content": {"a": 1}}]
    features = {"image": datasets.Image(), "images": datasets.List(datasets.Image())}
    made = datasets.Dataset(pyarrow.table({"image": [image], "images": [[image]]})).cast(
        datasets.Features(features)
    )
    chats = datasets.Features({"prompt": datasets.List(datasets.Json())})
    made = datasets.concatenate_datasets(
        [made, datasets.Dataset.from_dict({"prompt": [chat]}, chats)], axis=1
    )
    if form == "saved":
        made.save_to_disk("set")
    else:
        made.to_parquet("set/train.parquet")
    monkeypatch.setattr(datasets.config, "PIL_AVAILABLE", False)
    assert [row for _, row in table()] == [{"image": image, "images": [image], "prompt": chat}]


def test_a_file_of_several_splits_is_refused(write):
    write("all.json", json.dumps({"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}))
    with pytest.raises(BadInput, match=r"holds the splits \['train', 'test'\]"):
        table("./set/all.json", held_out=True)


LONG = "x" * 300


@pytest.fixture(params=[1, 7, 1 << 16])
def short_rows(request, monkeypatch):
    monkeypatch.setattr(rows, "LONGEST_ROW", 200)
    monkeypatch.setattr(rows, "PIECE", request.param)


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.jsonl", f'{{"prompt": "a"}}\n{{"prompt": "{LONG}"}}', 2),
        ("a.jsonl", f'{{"notes": "{LONG}", "prompt": "a"}}', 1),
        ("a.jsonl", json.dumps({"tests": [0] * 300, "prompt": "a"}), 1),
        ("a.jsonl", json.dumps({"history": [{"prompt": "a"}] * 30, "prompt": "a"}), 1),
        ("a.jsonl", json.dumps({f"key {number}": 1 for number in range(50)}), 1),
        ("a.json", f'[\n{{"prompt": "{LONG}"}}]', 2),
        ("a.json", f'{{"data": [{{"prompt": "a"}},\n{{"prompt": "{LONG}"}}]}}', 2),
        ("a.csv", f"prompt\n{LONG}", 2),
        ("a.csv", "prompt\n" + "a\n" * 40 + LONG, 42),
        ("a.csv", 'prompt\na\n"open\n' + "b\n" * 300, 3),
    ],
)
def test_a_row_beyond_the_limit_is_refused(write, short_rows, name, content, line):
    write(name, content)
    with pytest.raises(BadInput, match=f"{name}, line {line}: the row is longer than the limit of 200 char"):
        table(f"./set/{name}")


@pytest.mark.parametrize("indent", [None, 1])
def test_the_limit_is_not_on_an_object_that_wraps_the_rows(write, short_rows, indent):
    many = [{"prompt": str(number)} for number in range(50)]
    whole = {"version": 1.25e30, "tags": [], "sources": [{"id": 1}] * 50, "data": many, "count": 123456789}
    write("a.json", json.dumps(whole, indent=indent))
    assert table("./set/a.json") == [(f"row {number}", row) for number, row in enumerate(many, 1)]
    write("a.json", json.dumps(whole, indent=indent)[:-1])
    with pytest.raises(BadInput, match="not valid JSON"):
        table("./set/a.json")


CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
from clusterctl.common.config.data import Data
from clusterctl.common.data.tables import read_table
from clusterctl.errors import BadInput
try:
    list(read_table(Data(train="a"), sys.argv[1], "a", "train"))
except BadInput as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl.gz", '{"prompt": "'),
        ("a.json.gz", '{"data": [{"prompt": "😀'),
        ("a.csv.gz", 'prompt\n"😀'),
    ],
)
def test_a_row_of_600_mb_is_refused_within_1_gib(write, name, start):
    write(name, gzip.compress(start.encode()) + gzip.compress(b"x" * 10**6) * 600)
    command = [sys.executable, "-c", CAPPED, f"./set/{name}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "longer than the limit of 50,000,000 characters" in done.stdout, done.stderr
