"""`report` and `watch` on run folders alone, with Ray down."""

import json
import re

import pytest

from tests.cli.folders import HOSTILE, lines, place, ppo_metrics

ODD_METRICS = (
    '{"loss": 2, "<script>x</script>": 1, "time/<b>\\u0000": 1, "note": "text", "flag": true}\n'
    '{"loss": NaN, "kl": null}\n[1]\nnot JSON\n{"loss": 1e999}\n{"loss": 0.5, "step": "x"}\n{"loss": 9'
)


@pytest.fixture(scope="module")
def past(make_module_lab):
    lab = make_module_lab(1)
    samples = [
        {"step": 0, "split": "eval", "prompt": "2 + 2?", "response": "five", "reward": 0.0},
        {"step": 7, "split": "train", "prompt": "3 + 3?", "response": "six", "reward": 1.0},
        {"step": 20, "split": "eval", "prompt": "2 + 2?", "response": HOSTILE, "reward": 1.0},
    ]
    for name, lr, gain in (("slow", 1e-6, 0.25), ("fast", 3e-6, 0.75)):
        job = {"train": {"lr": lr, "seed": 0}, "env": {"KEY": f"password-{name}"}}
        job |= {"reward": {"url": "http://ada:password@scorer/score?key=password"}}
        place(lab, f"{name}-1", job, lines(ppo_metrics(20, gain)), lines(samples), started=1e9 + gain)
    place(lab, "odd-1", metrics=ODD_METRICS, samples='{"response": 3, "reward": "x"}\n{}\n', started=1)
    place(lab, "empty-1", started=2)
    return lab


def open_report(lab, browser, *ids):
    file = lab.json("report", *ids, "-o", "~/the report.html")["file"]
    page = browser.new_page()
    page.requests = []
    page.on("request", lambda request: page.requests.append(request.url))
    page.goto((lab.home / file.removeprefix("/home/ada/")).as_uri())
    return page


def cells(page, table):
    return [row.locator("td").all_text_contents() for row in page.locator(f"{table} tr:has(td)").all()]


def test_the_report_compares_runs(past, browser):
    page = open_report(past, browser, "slow", "last")
    assert [[cell.strip() for cell in row] for row in cells(page, "#runs")] == [
        ["slow-1", "SUCCEEDED", "20/20", "1m30s", "0.25", "0.25", "0.2", "120", "5"],
        ["fast-1", "SUCCEEDED", "20/20", "1m30s", "0.75", "0.75", "0.2", "120", "5"],
    ]
    for title in ("Reward", "Held-out reward", "KL", "Response length"):
        curves = page.get_by_label(title, exact=True).locator(".series path")
        assert len({curve.evaluate("e => getComputedStyle(e).stroke") for curve in curves.all()}) == 2
    slow, fast = (
        one.bounding_box() for one in page.get_by_label("Reward", exact=True).locator(".series path").all()
    )
    assert fast["height"] / slow["height"] == pytest.approx(3, rel=0.2)
    assert page.get_by_label("Time per phase").locator(".series .rect").count() == 4
    assert cells(page, "#different") == [
        ["name", '"slow"', '"fast"'],
        ["train.lr", "1e-06", "3e-06"],
        ["env.KEY", "hidden value 1", "hidden value 2"],
    ]
    assert ["train.seed", "0"] in cells(page, "#shared")
    assert "password" not in page.content()


def test_every_figure_of_a_training_run_is_in_view(past, browser):
    shares = dict.fromkeys(("idle/learners", "idle/samplers", "reward/no_signal"), 1)
    rows = [row | shares | {"speed/tokens": 1234} for row in ppo_metrics(30, 0.7708)]
    place(past, "demo-grpo-1231-0940-8b11", metrics=lines(rows), started=3)
    page = open_report(past, browser, "demo-grpo-1231-0940-8b11")
    past.run("rm", "demo-grpo-1231-0940-8b11")
    page.set_viewport_size({"width": 1180, "height": 800})
    assert page.locator("#runs th").count() == 13
    assert page.locator("#runs").bounding_box()["width"] <= page.locator("h1").bounding_box()["width"]


def test_a_sample_stays_text_and_the_page_loads_nothing(past, browser):
    page = open_report(past, browser, "fast")
    assert cells(page, ".samples") == [["2 + 2?", "0", "five", "1", HOSTILE.replace("\ud800", "?")]]
    assert page.title() == "fast-1"
    assert page.locator("script, img").count() == 0
    assert page.requests == [page.url]


def test_the_report_takes_whatever_a_command_wrote(past, browser):
    page = open_report(past, browser, "odd", "empty")
    assert page.get_by_label("loss").locator(".dot").count() == 2
    assert page.get_by_label("<script>x</script>").is_visible()
    assert page.locator("script, b").count() == 0


def test_the_report_refuses_what_it_cannot_do(past):
    assert "there is no run 'nope'" in past.run("report", "fast", "nope", code=2).stderr
    assert not (past.home / "report.html").exists()
    assert (
        "no/such.html: cannot be written" in past.run("report", "fast", "-o", "no/such.html", code=2).stderr
    )


def test_watch_prints_one_plain_frame_without_a_terminal(past):
    frame = past.run("watch").stdout
    assert max(map(len, frame.splitlines())) <= 80
    assert not re.search("[\x00-\x09\x0b-\x1f]", frame)
    for expected in (
        "not up",
        "fast-1  SUCCEEDED  step 20/20",
        "reward 0.75",
        "KL 0.2",
        "length 120",
        "█",
        "<script>",
    ):
        assert expected in frame
    assert "slow-1" not in frame
    assert "loss 0.5" in past.run("watch", "odd", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_watch_gives_the_curves_as_json(past):
    (job,) = json.loads(past.run("watch", "slow", "--json").stdout)["jobs"]
    assert job["curves"]["eval/reward"][:2] == [[0, 0.05], [5, 0.25]]
    assert [sample["response"] for sample in job["samples"]] == [HOSTILE]


def test_the_dashboard_needs_the_cluster(past):
    assert "clusterctl up" in past.run("dashboard", code=1).stderr
