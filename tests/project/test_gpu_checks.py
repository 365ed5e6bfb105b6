"""The check of every script on a device, tried on the CPU, and what the manual says of its kept output."""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch

from catalog import BY_NAME, ROOT, needs_compiler
from onefile_runner.jit.fast_update import FastUpdate
from onefile_runner.run import checkpoints

KEPT = ROOT / "benchmark" / "results" / "gpu"


@pytest.fixture
def checker(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark" / "measure")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # so that it is put back
    return importlib.import_module("check_scripts")


@needs_compiler
def test_wrong_compiled_gradients_and_an_inexact_resume_are_found(checker, monkeypatch):
    assert checker.complaints(checker.check_script("dqn", "cpu")) == []

    def negated(update, *inputs, **options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "backward", lambda loss: torch.autograd.backward(-loss))
            return update.function(*inputs, **options)

    monkeypatch.setattr(FastUpdate, "__call__", negated)
    monkeypatch.setattr(checkpoints, "set_random_state", lambda _state: None)
    found = " ".join(checker.complaints(checker.check_script("ppo", "cpu")))
    assert "compiled: cosine" in found
    assert "eager: a resumed run ends with other weights" in found


def test_the_manual_gives_the_kept_figures(checker):
    results, speed = (Path(ROOT, "docs", name).read_text(encoding="utf-8") for name in ["results.md", "speed.md"])
    scripts, kills = (json.loads((KEPT / name).read_text()) for name in ["scripts.json", "kills.json"])
    assert set(scripts) <= set(BY_NAME)
    assert not any(map(checker.complaints, scripts.values()))
    assert f"**All {len(scripts)} scripts**" in results
    assert f"The {sum('graphs' in findings for findings in scripts.values())} that compile" in results
    assert kills["failures"] == 0
    assert f"**{kills['kills']} kills in {len(kills['trials'])} runs" in results
    timings = re.findall(r"SB3 ([\d,]+); ours ([\d,]+); .* ([\d,]+)", (KEPT / "checks.txt").read_text())
    assert len(timings) == 2
    for baseline, ours, with_graphs in timings:
        assert re.search(rf"\| {baseline} \| {ours} \(.*\| {with_graphs} \(", speed)
