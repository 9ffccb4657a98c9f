"""A fast path is taken only if it gives what the plain one does, and the log says which runs."""

import pytest
import torch

from clusterctl.trainer import fast_paths

PLAIN = [torch.arange(6.0), torch.zeros(3)]


def broken():
    raise RuntimeError("no kernel image is available\nCUDA kernel errors might be reported later")


def test_a_path_that_agrees_is_taken_and_draws_no_random_numbers_from_the_run(capsys, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    before = torch.get_rng_state()
    assert fast_paths.verify("sum", lambda: [PLAIN[0] + 1e-6 * torch.rand(6), PLAIN[1]], lambda: PLAIN, 1e-4)
    assert torch.equal(torch.get_rng_state(), before)
    assert "fast path on: sum, within " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fast", "reason"),
    [
        (lambda: [PLAIN[0] * 1.01, PLAIN[1]], "differs from the plain path by 0.01, above 0.0001"),
        (lambda: [PLAIN[0], PLAIN[1] + 1e-9], "differs from the plain path"),
        (lambda: [PLAIN[0], PLAIN[1] * torch.nan], "differs from the plain path by nan"),
        (lambda: [PLAIN[0][None], PLAIN[1]], "has the shape [1, 6], and not [6]"),
        (lambda: PLAIN[:1], "fails with ValueError"),
        (broken, "fails with RuntimeError: no kernel image is available; the run takes the plain path"),
    ],
)
def test_a_path_that_differs_or_fails_is_turned_off_with_the_reason(fast, reason, capsys):
    assert not fast_paths.verify("sum", fast, lambda: PLAIN, 1e-4)
    log = capsys.readouterr().out
    assert "fast path off: sum, since it " in log and reason in log
