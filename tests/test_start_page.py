"""Runs the commands of docs/start.md in the lab, on the files that the page shows."""

import json
import re
import tomllib

import tomlkit
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.lab.lab import CONTROL, REPO
from tests.lab.machine import PATH
from tests.trainer import tiny

PAGE = (REPO / "docs/start.md").read_text()

# The lab's laptop has this install already, and no route to a package index.
INSTALL = "pip install ."
HOSTS = ("gpu[01-02]", "n[1-2]")
MODEL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "../tiny-model")
STEPS = ("steps = 40", "steps = 2")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def substitute(text, *pairs):
    for old, new in pairs:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def type_command(lab, command):
    """Runs a line of the page in the folder where the line before it ended, and returns its output."""
    script = f'cd "$(cat ~/.folder)" && {command} && pwd > ~/.folder'
    return lab.laptop.sh(script, env={"PATH": f"{CONTROL}/bin:{PATH}"}).stdout


def write_tiny_model(lab):
    """Writes a random model whose words are the numbers up to 20, so that some of its answers are right."""
    folder = tiny.save_model(lab.home / "lab/tiny-model", max_position_embeddings=256)
    words = ["<end>", "<unknown>", *map(str, range(21))]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.chat_template = "{% for message in messages %}{{ message.content }} 0 {% endfor %}"
    wrapped.save_pretrained(folder)
    for file in folder.iterdir():
        file.chmod(0o644)


def check_the_page_shows_what_init_wrote(folder):
    shown_inventory, shown_job = blocks("toml")
    assert (folder / "grpo/job.toml").read_text() == shown_job
    assert [(folder / "grpo/reward.py").read_text()] == blocks("python")
    [shown_rows] = blocks("jsonl")
    assert (folder / "grpo/train.jsonl").read_text().startswith(shown_rows)

    written = tomllib.loads((folder / "inventory.toml").read_text())
    shown = tomllib.loads(shown_inventory)
    assert (written["cluster"], written["runtime"]) == (shown["cluster"], shown["runtime"])


def fit_the_files_to_the_lab(lab):
    """Names the lab's runtime, gives each node its share of this one machine, and makes the job small."""
    inventory = tomlkit.parse((lab.home / "lab/inventory.toml").read_text())
    inventory["runtime"] = {"python": f"{lab.runtime}/bin/python"}
    for node in inventory["nodes"].values():
        node.update(cpus=1, object_store_memory="200MiB")
    lab.write("lab/inventory.toml", tomlkit.dumps(inventory))

    write_tiny_model(lab)
    lab.write("lab/grpo/job.toml", substitute(blocks("toml")[1], MODEL, STEPS))


def test_a_reader_follows_the_page_from_bare_hosts_to_a_trained_model(make_lab):
    lab = make_lab(2)
    (lab.home / "inventory.toml").unlink()
    lab.write(".folder", ".")
    folder = lab.home / "lab"

    install, *commands = substitute("".join(blocks("sh")), HOSTS).splitlines()
    assert install == INSTALL
    said = {}
    for command in commands:
        verb = command.split()[1]
        said[verb] = type_command(lab, command)
        if verb == "init":
            check_the_page_shows_what_init_wrote(folder)
            fit_the_files_to_the_lab(lab)

    assert said["try"].count("reward    1.1, correct 1") == 3
    assert re.search(r"step 2/2  reward \d\.\d+", said["submit"])
    assert "After (step 2)" in said["submit"]
    assert "SUCCEEDED" in said["jobs"]
    assert "reward/parts/correct" in (folder / "report.html").read_text()

    [metrics_file] = lab.run_dir("").glob("*/metrics.jsonl")
    steps = [json.loads(line) for line in metrics_file.read_text().splitlines()]
    assert all(step["policy/grad_norm"] > 0 for step in steps)
    assert "initial/reward" in steps[0]
    assert "eval/reward" in steps[-1]

    before = transformers.AutoModelForCausalLM.from_pretrained(folder / "tiny-model")
    after = transformers.AutoModelForCausalLM.from_pretrained(folder / "out/model")
    assert not after.lm_head.weight.equal(before.lm_head.weight)
    assert [node.leftovers() for node in lab.hosts.values()] == [{}, {}]
