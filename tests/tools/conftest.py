"""Settings for the tests of the `cleanrl` command."""

import functools

import pytest


@functools.cache
def one_table_of_operators():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry, staticmethod(functools.cache(ONNXRegistry.from_torchlib))


@pytest.fixture
def quick_exports(monkeypatch):
    """A short check. And torch builds its table of ONNX operators once, which is otherwise half of each export."""
    registry, build_once = one_table_of_operators()
    monkeypatch.setattr(registry, "from_torchlib", build_once)
    monkeypatch.setattr("cleanrl.tools.export.command.CHECKED_STEPS", 60)
