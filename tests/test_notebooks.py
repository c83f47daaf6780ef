"""The notebooks run at their small size. Each asserts what its text says."""

import json

import jax
import matplotlib.pyplot as plt
import pytest
from helpers import HERE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quick_start", "rates", "constants", "shape_floor"])
def test_at_a_small_size(name, monkeypatch, tmp_path):
    monkeypatch.setenv("GSVGD_NOTEBOOK_SIZE", "small")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    text = (HERE.parent / "notebooks" / f"{name}.ipynb").read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert any("image/png" in out.get("data", {}) for cell in cells for out in cell["outputs"])
    names = {}
    with jax.numpy_rank_promotion("allow"):
        exec("\n".join("".join(cell["source"]) for cell in cells), names)
    assert names["SMALL"]
    plt.close("all")
