import csv
import io
import json
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.common.data.files import read_stream
from clusterctl.errors import BadInput
from tests.common.data.kit import load_prompts

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

ROWS = [{"prompt": 'Add 2, 3; say "é"\nnow', "answer": "5"}, {"prompt": "Half of {x}?", "answer": "0.5"}]
EXPECTED = [(row["prompt"], row["answer"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Add 2, 3; say ""é""\nnow",5\nHalf of {x}?,0.5\n'
SEMICOLONS = 'prompt;answer\n"Add 2, 3; say ""é""\nnow";5\nHalf of {x}?;0.5\n'
CHAT = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def read_rows(path):
    with path.open("rb") as raw:
        yield from read_stream(raw, path.suffix, path.name, "prompt")


def byte_tokenizer(chat=None):
    """A token for each byte, after a start token."""
    alphabet = ["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({text: n for n, text in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>", chat_template=chat)


BASE, INSTRUCT = byte_tokenizer(), byte_tokenizer(CHAT)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, content=None, tokenizer=BASE, needs_answer=False, split=None, **keys):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = {"train": f"./{name}", "train_split": split or "train"} | keys
        return load_prompts(data, tokenizer, needs_answer=needs_answer)

    return run


def pairs(prompts):
    return [(prompt.text, prompt.conversation.answer) for prompt in prompts]


SAVED = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True)),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "joined-utf16.jsonl": b"".join(line.encode("utf-16") for line in JSONL.splitlines(keepends=True)),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "utf32-unmarked.jsonl": JSONL.encode("utf-32-be"),
    "blank.jsonl": "\n" + JSONL.replace("\n", '\n \n{}\n{"prompt": "", "answer": null}\n'),
    "numbers.jsonl": JSONL.replace('"5"', "5.0").replace('"0.5"', "5e-1"),
    "case.JSONL": JSONL.replace("prompt", "Prompt"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "clean.csv": CSV,
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-be"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("3\t", "3;"),
    "title.csv": "Prompt\nMy questions, 2024\n,\n" + CSV,
    "blank.csv": CSV.replace(",5\n", ",5\n\n,\n") + ",,\n",
    "header-again.csv": CSV.replace(",5\n", ",5\nprompt,answer\n"),
    "spaces.csv": CSV.replace("prompt,answer", " PROMPT , Answer ").replace(",5", ", 5 "),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(load, name):
    assert pairs(load(name, SAVED[name])) == EXPECTED


def test_decimal_commas_are_pointed_out(load, capsys):
    load("a.csv", "prompt;answer\na;1,200\nb;2,5\nc;1.234,5\n", needs_answer=True)
    assert capsys.readouterr().out.startswith("warning: a.csv: 2 answers such as '2,5' are read as lists")


def test_a_single_column_keeps_its_commas(load):
    assert pairs(load("one.csv", 'prompt\nHello, you\n"a; b"\n')) == [("Hello, you", None), ("a; b", None)]


CELL = st.text(",;\t|\"'\n a1é", min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(CELL, CELL), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_whatever_csv_writes_is_read_back(tmp_path_factory, cells, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "answer"), *cells])
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    assert [tuple(row.values()) for _, row in read_rows(path)] == cells


VALUE = st.one_of(st.none(), st.booleans(), st.floats(allow_nan=False), st.text('"\\\n ]😀a'))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.fixed_dictionaries({"prompt": VALUE})), st.sampled_from([None, 1]), st.integers(1, 20))
def test_json_reads_the_same_wherever_the_pieces_are_cut(tmp_path_factory, rows, indent, piece):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(rows, indent=indent))
    with mock.patch("clusterctl.common.data.rows.PIECE", piece):
        assert [row for _, row in read_rows(path)] == rows


def test_a_zero_width_space_stays_where_a_piece_begins(load, monkeypatch):
    monkeypatch.setattr("clusterctl.common.data.rows.PIECE", len('{"prompt": "a'))
    assert pairs(load("a.jsonl", '{"prompt": "a\ufeffb"}')) == [("a\ufeffb", None)]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    rows = [json.dumps({"prompt": "x" * 5000})] * 2000
    lines = {"a.json": ["[" + ",".join(rows) + "]"], "a.jsonl": rows, "a.csv": ["prompt", *rows]}[name]
    (tmp_path / name).write_text("\n".join(lines))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(tmp_path / name)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_parquet_with_messages_and_a_nested_answer(load):
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    row = {"prompt": [{"role": "user", "content": "Hi"}], "reward_model": {"ground_truth": 7}}
    parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    assert pairs(load("a.parquet", answer="reward_model.ground_truth")) == [("Hi", "7")]


def test_a_data_set_has_subsets_and_splits(load, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    for name in ("easy-train", "easy-test", "hard-train", "hard-test"):
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    configs = [
        {
            "config_name": name,
            "data_files": [{"split": s, "path": f"{name}-{s}.jsonl"} for s in ("train", "test")],
        }
        for name in ("easy", "hard")
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    assert pairs(load("set", subset="hard")) == [("hard-train", None)]
    assert pairs(load("set", subset="easy", split="test")) == [("easy-test", None)]
    with pytest.raises(BadInput, match=r"(?s)\['easy', 'hard'\].*data\.subset"):
        load("set")
    with pytest.raises(BadInput, match=r"(?s)split 'dev'.*\['train', 'test'\]"):
        load("set", subset="easy", split="dev")

    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert pairs(load("saved")) == EXPECTED


def test_a_datasets_that_may_report_its_use_is_refused(load, tmp_path, monkeypatch):
    monkeypatch.delattr(pytest.importorskip("datasets").config, "HF_UPDATE_DOWNLOAD_COUNTS")
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: pytest.fail("it went on"))
    (tmp_path / "set").mkdir()
    with pytest.raises(BadInput, match="install the tested datasets 5"):
        load("set")


MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("prompt", "tokenizer", "template", "expected"),
    [
        ("Hi", BASE, None, "<s>Hi"),
        ("Hi", INSTRUCT, None, "[user]Hi[assistant]"),
        ("Hi", INSTRUCT, "{prompt}", "<s>Hi"),
        ("Hi", BASE, "<s>{prompt}", "<s>Hi"),
        ("{a} {prompt}", BASE, r"{prompt} in \boxed{} {0}", r"<s>{a} {prompt} in \boxed{} {0}"),
        (MESSAGES, INSTRUCT, "chat", "[system]Be brief.[user]Hi[assistant]"),
        (json.dumps(MESSAGES), INSTRUCT, None, "[system]Be brief.[user]Hi[assistant]"),
        (MESSAGES[1:], BASE, "Q: {prompt}", "<s>Q: Hi"),
    ],
)
def test_the_model_reads_the_template_and_one_start_token(load, prompt, tokenizer, template, expected):
    (loaded,) = load("a.jsonl", [{"prompt": prompt}], tokenizer, template=template)
    assert tokenizer.decode(list(loaded.tokens)) == expected


def test_overlong_prompts_are_counted_and_never_cut(load, capsys):
    rows = [{"prompt": "x" * length} for length in (3, 9, 4, 5)]
    assert [len(prompt.tokens) for prompt in load("a.jsonl", rows, max_prompt_tokens=5)] == [4, 5]
    report = "a.jsonl: 2 of 4 prompts are longer than data.max_prompt_tokens = 5 (the longest, line 2, has 10"
    assert capsys.readouterr().out.startswith(f"warning: {report}")
    with pytest.raises(BadInput, match="2 of 4 prompts are longer"):
        load("a.jsonl", max_prompt_tokens=5, overlong="error")
    with pytest.raises(BadInput, match="4 of 4 prompts are longer"):
        load("a.jsonl", max_prompt_tokens=2)


@pytest.mark.parametrize(
    ("name", "content", "keys", "expected"),
    [
        ("a.jsonl", None, {}, "a.jsonl: there is no /"),
        ("a.jsonl", "\n", {}, "a.jsonl has no rows"),
        ("a.csv", "prompt,answer\n", {}, "a.csv has no rows"),
        ("a.xlsx", "", {}, "a.xlsx: .xlsx is not a format that is read"),
        ("a.csv", b"PK\x03\x04", {}, "a.csv is a spreadsheet"),
        ("a.parquet", "text", {}, "a.parquet cannot be read as Parquet"),
        ("a.csv", CSV.encode("cp1252"), {}, "a.csv, line 2: the byte 0xe9 is not UTF-8"),
        ("a.csv", CSV.encode("utf-16")[:-1], {}, "a.csv is not whole utf-16"),
        ("a.jsonl", JSONL + '{"prompt": "cut', {}, "a.jsonl, line 3: not valid JSON"),
        ("a.json", '\n[\n{"prompt": "a"},\n{"prompt" 1}]', {}, "a.json, line 4: not valid JSON"),
        ("a.json", '[{"prompt": "a"}\n', {}, "a.json, line 2: not valid JSON (Expecting ',' or ']')"),
        ("a.jsonl", '{"prompt": "a"\n' + JSONL, {}, "a.jsonl, lines 1 to 2: not valid JSON"),
        ("a.json", '["Hi"]', {}, "a.json, row 1: 'Hi' is not an object"),
        ("a.jsonl", [{"question": "?"}], {}, "line 1: there is no column 'prompt', only 'question'"),
        (
            "a.jsonl",
            JSONL,
            {"answer": "label"},
            "line 1: there is no column 'label', only 'prompt', 'answer'",
        ),
        ("a.jsonl", [{"prompt": "?"}], {"needs_answer": True}, "line 1: there is no column 'answer'"),
        ("a.csv", CSV + "Why?,\n", {"needs_answer": True}, "line 5: the answer in column 'answer' is empty"),
        ("a.csv", CSV + ",7\n", {}, "a.csv, line 5: the prompt in column 'prompt' is empty"),
        ("a.csv", "question,answer\n", {}, "no header with a column 'prompt': it begins 'question,answer'"),
        ("a.csv", "prompt,prompt\n", {}, "a.csv, line 1: two columns are called 'prompt'"),
        ("a.csv", CSV + "Add 1, 2,3\n", {}, "a.csv, line 5: '3' is beyond the header's 2 columns"),
        ("a.csv", CSV + '"Open,1\nNext,2\n', {}, "a.csv, line 5: a quote is out of place"),
        ("a.jsonl", [{"Prompt": "a", "PROMPT": "b"}], {}, "both 'Prompt' and 'PROMPT' could be"),
        ("a.jsonl", [{"prompt": "\ud83d"}], {}, "half of a character"),
        ("a.jsonl", JSONL, {"template": "chat"}, "the model has no chat template"),
        ("a.jsonl", [{"prompt": MESSAGES}], {}, "line 1: the prompt is a chat of 2 messages"),
        ("a.jsonl", [{"prompt": [{"from": "human"}]}], {}, "line 1: the prompt holds {'from': 'human'}"),
        ("a.jsonl", [{"prompt": [{"role": "assistant", "content": ""}]}], {}, "is the assistant's"),
        ("a.jsonl", [{"prompt": [{"role": "tool", "content": ""}]}], {"tokenizer": INSTRUCT}, "(no tools)"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 80 else "",
)
def test_bad_data_is_refused_with_its_place_and_cause(load, name, content, keys, expected):
    with pytest.raises(BadInput) as caught:
        load(name, content, **keys)
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    "row", ["@", '{"prompt": @}', '{"prompt": "a", "answer": @}', '{"prompt": "a", "answer": {"b": @}}']
)
def test_no_depth_of_nesting_gives_a_traceback(load, row):
    for depth in [101, *range(850, 1000), 100_000]:
        with pytest.raises(BadInput, match=r"nested too deeply|is not an object"):
            load("a.jsonl", row.replace("@", "[" * depth + "]" * depth))
