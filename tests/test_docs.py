"""Every example in a docstring, the README, docs/ and the notebooks runs."""

import doctest
import json
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import HERE, slow

import gsvgd_jax as gs

ROOT = HERE.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COSTLY = {
    "stability_constants",
    "oracle_bound",
    "energy_decay_bound",
    "distance_decay_bound",
    "size_and_time_for",
    "plot_cloud",
    "animate_cloud",
    "plot_curve",
    "plot_tail",
    "plot_constants",
    "plot_phase_portrait",
    "constants.md",
    "claims.md",
    "expected_sup_gradient",
    "replicate_sup",
    "w2_curve",
    "open_study",
    "sup_w2_squared",
    "derivatives.md",
    "flows.md",
    "models.md",
    "wasserstein.md",
}


@pytest.fixture(autouse=True)
def _as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("name", [slow(name) if name in COSTLY else name for name in gs.__all__])
def test_docstrings(name):
    text = getattr(gs, name).__doc__
    assert text
    test = doctest.DocTestParser().get_doctest(
        text, {"gs": gs, "jax": jax, "jnp": jnp}, name, "", 0
    )
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize(
    "page", [slow(p) if p.name in COSTLY else p for p in PAGES], ids=lambda page: page.name
)
def test_pages(page):
    text, names = page.read_text(), {"gs": gs, "jax": jax, "jnp": jnp}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    assert set(re.findall(r"\bgs\.(\w+)", text)) <= set(gs.__all__)


@pytest.mark.parametrize(
    "notebook", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name
)
@pytest.mark.slow
def test_notebooks(notebook, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    cells = [
        cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"
    ]
    assert any("image/png" in out.get("data", {}) for cell in cells for out in cell["outputs"])
    exec("\n".join("".join(cell["source"]) for cell in cells), {})
