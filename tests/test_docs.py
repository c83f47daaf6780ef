"""Every example in a docstring, the README and docs/ runs, and every function has a benchmark."""

import doctest
import re
import subprocess
import sys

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
    "variants.md",
    "designs.md",
    "GradientEstimator",
    "HessianEstimator",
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


def test_every_public_function_has_a_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import cases

    assert cases.uncovered() == []
    monkeypatch.delitem(cases.CASES, "energy")
    assert cases.uncovered() == ["energy"]


@pytest.mark.slow
def test_the_site_has_every_public_name(tmp_path):
    pytest.importorskip("mkdocs")
    build = "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path
    subprocess.run([sys.executable, *build], cwd=ROOT, check=True)
    page = (tmp_path / "api.html").read_text(encoding="utf-8")
    assert [name for name in gs.__all__ if f'id="gsvgd_jax.{name}"' not in page] == []
