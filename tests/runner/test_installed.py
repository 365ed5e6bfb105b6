"""A package is the same wherever pip has put it."""

import importlib
import sys
from pathlib import Path

import pytest

from onefile_runner.base.installed import is_installed
from onefile_runner.jit.allowed import is_in_a_package
from onefile_runner.run.consent import may_be_called
from onefile_runner.state.inventory import is_own_class

SOURCE = "class Thing:\n    pass\n\n\ndef function():\n    pass\n"


@pytest.fixture
def modules(monkeypatch):
    """One as `pip install --target .` leaves it, and the user's own beside it, in a project that was once built."""
    files = {"theirs.py": SOURCE, "theirs-1.0.dist-info/RECORD": "theirs.py,,\n"}
    files |= {"mine.py": SOURCE, "mine.egg-info/SOURCES.txt": "mine.py\n"}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    yield [importlib.import_module(name) for name in ["theirs", "mine"]]
    del sys.modules["theirs"], sys.modules["mine"]


def test_only_what_pip_has_recorded_is_installed(modules):
    assert [is_installed(module.__file__) for module in modules] == [True, False]
    assert [is_in_a_package(module.__file__) for module in modules] == [True, False]
    assert [is_own_class(module.Thing) for module in modules] == [False, True]
    assert [may_be_called(module.function) for module in modules] == [False, True]
