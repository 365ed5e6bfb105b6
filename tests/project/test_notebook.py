"""docs/notebook.ipynb runs from top to bottom in a real kernel."""

import base64
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from catalog import ROOT, case
from videos import read_mp4

NOTEBOOK = ROOT / "docs" / "notebook.ipynb"
ALL_SEEDS = "[1, 2, 3, 4, 5]"


def test_it_is_shipped_without_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.parametrize("seeds", [case("[1]", is_quick=True), case(ALL_SEEDS, is_quick=False)])
@pytest.mark.integration
def test_it_trains_plots_edits_and_compares(seeds, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    notebook = nbformat.reads(NOTEBOOK.read_text().replace(ALL_SEEDS, seeds), as_version=4)
    NotebookClient(notebook, timeout=600, startup_timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    returns, curve, video, longer, curves, tables, scores = [output.data for output in outputs if "data" in output]

    assert returns["text/plain"] == str([-7.0] * 10)
    assert longer["text/plain"] == "[-19.0]"
    assert all(base64.b64decode(figure["image/png"]).startswith(b"\x89PNG") for figure in [curve, curves])
    Path("shown.mp4").write_bytes(base64.b64decode(re.search(r'base64,([^"]+)', video["text/html"])[1]))
    assert len(read_mp4("shown.mp4")[0]) == 7
    assert re.search(r"\| unclipped +\| ppo +\|", tables["text/markdown"])
    assert "unclipped" in scores["text/html"]
    assert "class Corridor(gym.Env):" in next(Path("runs").glob("*/environment.txt")).read_text()
