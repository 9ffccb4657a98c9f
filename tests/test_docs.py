"""The manual's examples parse, its links lead somewhere, and its reference names every key and verb."""

import re
import tomllib
from typing import get_args

import click
import pytest
from pydantic import BaseModel

from clusterctl.cli import cli
from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.load import validate
from clusterctl.common.config.playbook import Playbook
from clusterctl.control.engines import ENGINES, engine_of
from docs import generate
from tests.lab.lab import REPO, merged

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/**/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
FILES = [
    *REPO.glob("examples/**/*.toml"),
    *REPO.glob("playbooks/*.toml"),
    REPO / "ppo.toml",
    REPO / "inventory.toml",
]
EXAMPLES = {str(file.relative_to(REPO)): file.read_text() for file in FILES} | {
    f"{page.relative_to(REPO)} {number}": text
    for page in PAGES
    for number, text in enumerate(re.findall(r"```toml\n(.*?)```", page.read_text(), re.S))
}
SMALLEST_JOB = {"model": {"path": "a/b"}, "data": {"train": "a/b"}}


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_every_example_parses(name):
    """An example in a page may show only some tables."""
    document = tomllib.loads(EXAMPLES[name])
    if document.keys() & {"step", "steps"}:
        model = Playbook
    elif document.keys() & {"nodes", "cluster", "runtime", "ssh"}:
        model = Inventory
        document = document if document.keys() & {"nodes", "cluster"} else document | {"nodes": {"a": {}}}
    else:
        document = ({"engine": "verl"} if "extra" in document else {}) | document  # either outside engine
        model = engine_of(document, name).model
        if ".md" in name and "model" in model.model_fields and document.get("task") != "sft":
            document = {"reward": {"rule": "math"}} | merged(SMALLEST_JOB, document)
    assert validate(model, document, name)


def keys(kind):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield field.alias or name
            yield from keys(field.annotation)
    for inner in get_args(kind):
        yield from keys(inner)


@pytest.mark.parametrize("model", [Inventory, Playbook, *(engine.model for engine in ENGINES.values())])
def test_every_key_is_in_the_manual(model):
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", MANUAL, re.S))
    assert set(keys(model)) - set(re.findall(r"\w+", code)) == set()


def test_the_generated_reference_follows_the_code():
    stale = [file.name for file, text in generate.generated_files().items() if file.read_text() != text]
    assert stale == [], "run `make docs`"


def test_a_key_without_a_description_is_refused(monkeypatch):
    document = generate.schema("inventory")
    del document["$defs"]["Node"]["properties"]["ip"]["description"]
    monkeypatch.setattr(generate, "schema", lambda kind: document)
    with pytest.raises(ValueError, match=r"nodes\.NAME\.ip has no description"):
        generate.file_keys("inventory")


def test_an_option_without_help_is_refused(monkeypatch):
    bare = click.Command("bare", help="Does nothing.", params=[click.Option(["--quiet"])])
    monkeypatch.setitem(cli.commands, "bare", bare)
    with pytest.raises(ValueError, match="--quiet of bare has no help"):
        generate.commands_section()


def test_the_reference_says_which_jobs_take_a_key():
    used_by = {key.path: key.used_by for key in generate.job_keys()}
    assert used_by["name"] == ["all"]
    assert used_by["agent.class"] == ["ppo", "eval"]
    assert used_by["data.max_tokens"] == ["sft", "openrlhf-sft"]
    assert used_by["placement.critics"] == ["ppo", "openrlhf", "verl (only `0`)"]
    assert used_by["train.tile_mlp"] == ["ppo", "sft"]


def test_every_verb_and_option_is_in_the_manual_and_the_reverse():
    for name, command in cli.commands.items():
        assert re.search(rf"(`|clusterctl ){name}\b", MANUAL), name
        for option in (
            option for parameter in command.params for option in parameter.opts if option[0] == "-"
        ):
            assert option in MANUAL or any(
                other in MANUAL for p in command.params if option in p.opts for other in p.opts
            ), option
    for verb, rest in re.findall(
        r"^(?:\$ )?clusterctl (\w+)([^#\n]*)", "\n".join(re.findall(r"```.*?```", MANUAL, re.S)), re.M
    ):
        known = {option for parameter in cli.commands[verb].params for option in parameter.opts}
        assert set(re.findall(r"(?<= )--?[a-z][\w-]*", re.split(r" -- |\|", rest)[0])) <= known, (verb, rest)


@pytest.mark.parametrize(
    "page", [*PAGES, REPO / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(REPO))
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in {
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
        }, anchor


def test_the_contents_list_every_page():
    contents = REPO / "docs/README.md"
    links = re.findall(r"]\(([^)#]+)", contents.read_text())
    listed = {(contents.parent / link).resolve() for link in links}
    pages = {page.resolve() for page in REPO.glob("docs/**/*.md") if page != contents}
    assert pages - listed == set()


def test_every_page_that_the_source_names_exists():
    patterns = [
        "clusterctl/**/*.py",
        "tests/**/*.py",
        "benchmarks/*.py",
        "examples/**/*.py",
        "mk/*",
        "Makefile",
    ]
    sources = list(FILES)
    for pattern in patterns:
        sources.extend(REPO.glob(pattern))

    missing = []
    for source in sources:
        for page in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text()):
            if not (REPO / page).exists():
                missing.append(f"{source.relative_to(REPO)}: {page}")
    assert missing == []


def test_every_path_in_the_architecture_exists():
    page = (REPO / "docs/architecture.md").read_text()
    rooms = "|".join(folder.name for folder in (REPO / "clusterctl").iterdir() if folder.is_dir())
    paths = re.findall(rf"`((?:{rooms})/[\w/.]*)`", page)
    assert len(paths) > 100
    assert [path for path in paths if not (REPO / "clusterctl" / path).exists()] == []
