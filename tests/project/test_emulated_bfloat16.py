"""Emulated bfloat16 computes what torch's own does, and its runs say that they were emulated."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from catalog import ROOT


@pytest.fixture(autouse=True)
def with_the_measuring_programs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark" / "measure")


def test_emulated_bfloat16_products_are_those_of_torchs_own_kernels():
    torch.manual_seed(0)
    left, right, added = torch.randn(3, 2, 64, 64).bfloat16()

    def products():
        flat = [left[0] @ right[0].T, torch.addmm(added[0, 0], left[0], right[0], beta=2)]
        return torch.cat([torch.stack(flat), left @ right, torch.baddbmm(added, left, right)])

    native, in_float32 = products(), left.float() @ right.float()
    library = importlib.import_module("emulate_bfloat16").replace_products()
    emulated = products()
    assert torch.equal(left.float() @ right.float(), in_float32)
    del library
    assert emulated.dtype == torch.bfloat16
    assert (emulated == native).float().mean() > 0.99  # the order of a sum decides a few roundings
    torch.testing.assert_close(emulated, native)


def test_a_run_with_emulated_bfloat16_says_so_in_its_command(monkeypatch):
    short = ["--total-timesteps", "16", "--num-steps", "4", "--eval-episodes", "1"]
    monkeypatch.setattr("sys.argv", ["benchmark/measure/emulate_bfloat16.py"])
    assert importlib.import_module("emulate_bfloat16").main(["ppo", *short, "--run-dir", "run"]) == 0
    words = importlib.import_module("keep_results").summarize([Path("run")])["command"].split()
    assert words[1:] == [*sys.argv, "ppo", "--env-id", "CartPole-v1", *short, "--bf16", "true", "--no-compile"]
