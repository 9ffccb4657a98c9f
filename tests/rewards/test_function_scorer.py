import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from clusterctl.common.config.reward import Reward
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import function, load_scorer
from tests.rewards.kit import totals

BATCH = (["first", "second"], ["fine", "odd"], ["1", None])


@pytest.fixture
def scorer(tmp_path, monkeypatch):
    """Makes a scorer from the text of reward.py, and checks that it leaves no process."""
    monkeypatch.chdir(tmp_path)
    before, made = set(psutil.Process().children()), []

    def make(source, **keys):
        (tmp_path / "reward.py").write_text(textwrap.dedent(source))
        made.append(load_scorer(Reward(function="./reward.py:score", **keys)))
        return made[-1]

    yield make
    for one in made:
        one.close()
    assert set(psutil.Process().children()) <= before


def on_odd(statement):
    return (
        "import ctypes, os, re, sys, time\n"
        "def score(prompt, response, answer):\n"
        "    if response == 'odd':\n"
        f"        {statement}\n"
        "    return 1\n"
    )


def test_rewards_keep_their_order_across_workers(scorer):
    source = """
        import os, time
        def score(prompt, response, answer):
            time.sleep(int(prompt) % 3 / 100)
            return os.getpid() * 1000 + int(prompt)
    """
    rewards = totals(scorer(source, workers=3), [str(n) for n in range(20)], [""] * 20, [None] * 20)
    assert [reward % 1000 for reward in rewards] == list(range(20))
    assert len({reward // 1000 for reward in rewards}) == 3


def test_the_file_may_print_keep_state_and_import_its_siblings(scorer, tmp_path, capfd):
    (tmp_path / "helpers.py").write_text("STEP = 0.5")
    source = """
        import dataclasses, helpers
        @dataclasses.dataclass
        class Seen:
            count: "int" = 0
        seen = Seen()
        def score(prompt, response, answer):
            print("scoring", prompt)
            seen.count += 1
            return seen.count * helpers.STEP
    """
    made = scorer(source)
    assert totals(made, *BATCH) + totals(made, [], [], []) + totals(made, *BATCH) == [0.5, 1.0, 1.5, 2.0]
    assert "scoring second" in capfd.readouterr().out


def test_booleans_and_numpy_numbers_are_rewards(scorer):
    source = "import numpy\nscore = lambda p, r, a: True if a else numpy.float32(0.5)"
    assert totals(scorer(source), *BATCH) == [1.0, 0.5]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("return 1 / 0", "raised ZeroDivisionError: division by zero\n  at reward.py, line 4: return 1 / 0"),
        ("sys.exit(3)", "raised SystemExit: 3\n  at reward.py, line 4"),
        ("os._exit(3)", "ended its process with status 3"),
        ("ctypes.string_at(0)", "crashed: Segmentation fault\n  at reward.py, line 4"),
        (
            "time.sleep(999)",
            "did not return within 1 s; fix it, or raise reward.timeout\n  at reward.py, line 4",
        ),
        (
            "ctypes.PyDLL(None).sleep(999)",
            "did not return within 1 s; fix it, or raise reward.timeout\n  at rew",
        ),
        ("return float('nan')", "returned nan; it must return one finite number"),
        ("return -1e300", "returned -1e+300;"),
        ("return '1.0'", "returned '1.0';"),
        ("return {'points': 1}", "returned {'points': 1};"),
    ],
)
@pytest.mark.long
def test_a_failure_names_the_function_the_cause_and_the_sample(scorer, statement, expected):
    with pytest.raises(Error) as caught:
        totals(scorer(on_odd(statement), timeout=1 if "sleep" in statement else 60), *BATCH)
    assert str(caught.value).startswith(f"the reward function reward.py:score {expected}")
    assert str(caught.value).endswith("  prompt: 'second'\n  response: 'odd'\n  answer: None")


def test_a_frozen_worker_is_given_up(scorer, monkeypatch):
    monkeypatch.setattr(function, "GRACE_SECONDS", 0.2)
    with pytest.raises(Error, match="did not return within 1 s"):
        totals(scorer(on_odd(f"os.kill(os.getpid(), {signal.SIGSTOP:d})"), timeout=1), *BATCH)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def reward(p, r, a): pass", "does not exist; the file's functions are: reward"),
        ("def score(text): pass", r"takes \(text\), and none .* make it take \(prompt, response, answer\)"),
        ("\ndef score(:", r"raised SyntaxError.*\n  at reward.py, line 2"),
        ("import absent_package", r"No module named 'absent_package'\n  at reward.py, line 1"),
    ],
)
def test_a_bad_file_is_refused_before_any_sample(scorer, source, expected):
    with pytest.raises(BadInput, match=expected):
        scorer(source)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BadInput, match=f"there is no file {tmp_path}/gone.py"):
        load_scorer(Reward(function=f"node:{tmp_path}/gone.py:score"))


def test_workers_leave_when_the_trainer_is_killed(tmp_path):
    (tmp_path / "reward.py").write_text("import os\nscore = lambda *_: os.getpid()")
    program = (
        "import os; from clusterctl.rewards.function import FunctionScorer as S\n"
        "scorer = S('./reward.py:score', 60, 1)\n"
        "from clusterctl.rewards.base import Completion\n"
        "print(scorer.grade([Completion('', '', None)])[0].total != os.getpid(), flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    # The worker shares the output pipe, so this returns only once it has gone.
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"True\n", b"")


def test_the_rule_scores_and_outlives_its_worker(capsys):
    rule = load_scorer(Reward(rule="math"))
    try:
        assert totals(rule, ["", ""], ["#### 4", "#### 5"], ["4", "4"]) == [1.0, 0.0]
        os.kill(rule.workers[0].process.pid, signal.SIGKILL)
        assert totals(rule, ["lost", ""], ["#### 4", "#### 4"], ["4", "4"]) == [0.0, 1.0]
    finally:
        rule.close()
    assert "warning: the rule math gave up on this answer" in capsys.readouterr().out


@pytest.mark.parametrize("expression", ["1" + "+1" * 100_000, "-" * 100_000 + "1"], ids=["sum", "signs"])
def test_a_file_that_is_too_deep_for_python(scorer, expression):
    with pytest.raises(BadInput, match="is nested too deeply"):
        scorer(f"def score(prompt, response, answer): return {expression}")
