"""Every notebook runs, at its small size if it has one."""

import json

import jax
import matplotlib.pyplot as plt
import pytest
from helpers import HERE

NOTEBOOKS = sorted((HERE.parent / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs(notebook, monkeypatch, tmp_path):
    monkeypatch.setenv("GSVGD_NOTEBOOK_SIZE", "small")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    text = notebook.read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert any("image/png" in out.get("data", {}) for cell in cells for out in cell["outputs"])
    names = {}
    with jax.numpy_rank_promotion("allow"):
        exec("\n".join("".join(cell["source"]) for cell in cells), names)
    assert names.get("SMALL", True)
    plt.close("all")
