"""The ranks' parts make the file that a gather makes, for every way to split a state."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch

from clusterctl.trainer import byte_ranges
from clusterctl.trainer.tensor_stream import FileLayout
from tests.trainer import tiny
from tests.trainer.workers import part_ranks, test_zero_stages
from tests.trainer.workers.zero_rank import ROLES

CASES = {
    f"stage {stage}, {precision}{label}": {"zero_stage": stage, "precision": precision} | more
    for label, more in {"": {}, ", offload": {"offload": True}, ", LoRA": {"lora_rank": 3}}.items()
    for stage in range(4)
    for precision in ("fp32", "bf16")
    if stage or "offload" not in more
}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("ranks", part_ranks.COUNTS),
    pytest.mark.parametrize("case", CASES),
]


def other(case):
    """The case whose file, written by one learner, this one loads at last."""
    return "stage 0, fp32" + ", LoRA" * ("lora_rank" in CASES[case])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    settings = tiny.save_task(folder)
    tiny.save_model(folder / "model", intermediate_size=37, num_hidden_layers=1)
    packs = [[test_zero_stages.pack([rank, rank + 3])] for rank in range(3)]
    cases = {
        case: {"job": test_zero_stages.job(settings, train), "packs": packs, "other": other(case)}
        for case, train in CASES.items()
    }
    torch.save(cases, folder / "cases.pt")
    command = [sys.executable, "-m", part_ranks.__name__, str(folder)]
    alone = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[3], env=alone, check=True, timeout=900)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return {
        ranks: [
            torch.load(folder / f"results {ranks} {rank}.pt", weights_only=False) for rank in range(ranks)
        ]
        for ranks in part_ranks.COUNTS
    }


def canonical(file):
    """The file's tensors in safetensors' own order, as `part_ranks.gathered` gives them."""
    return safetensors.torch.save(safetensors.torch.load_file(file))


def test_the_parts_are_the_gathered_state_and_each_byte_is_written_once(folder, results, case, ranks):
    for role in ROLES:
        file = folder / f"{case} {ranks} {role}"
        assert all(canonical(file) == rank[case]["gathered"][role] for rank in results[ranks])
        receipts, size = (
            [one for rank in results[ranks] for one in rank[case]["written"][role]],
            file.stat().st_size,
        )
        assert sum(receipt.size for receipt in receipts) == size
        assert byte_ranges.file_crc32(receipts, size) == zlib.crc32(file.read_bytes())


def test_a_restore_reads_only_a_ranks_part_and_goes_on_bit_for_bit(folder, results, case, ranks):
    for found in (rank[case] for rank in results[ranks]):
        assert torch.equal(found["outputs again"], found["outputs"])
        assert found["second again"] == found["second"] != found["gathered"]
        for role in ROLES:
            layout = FileLayout.read(folder / f"{case} {ranks} {role}")
            share = sum(receipt.size for receipt in found["read"][role]) / (layout.size - len(layout.header))
            assert share == pytest.approx(1 / ranks if CASES[case]["zero_stage"] else 1, abs=0.03)
            assert found["other"][role] == canonical(folder / f"{other(case)} 1 {role}")
