"""The project as a stranger gets it: installed outside the checkout, with no extras."""

import os
import re
import shlex
import subprocess
import sys
import zipfile

import pytest
from helpers import HERE

pytestmark = pytest.mark.slow

ROOT = HERE.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(folder, *words, status=0):
    done = subprocess.run(words, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def wheel(folder):
    run(folder, "venv/bin/pip", "wheel", "--no-deps", ROOT)
    (built,) = folder.glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        names = archive.namelist()
    assert {"gsvgd_jax/py.typed", "gsvgd_jax/__init__.pyi"} <= set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)
    return built


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    return f"git+{ROOT.as_uri()}@{run(ROOT, 'git', 'rev-parse', 'HEAD').stdout.strip()}"


@pytest.fixture(scope="module", params=[wheel, git_url])
def home(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    run(folder, sys.executable, "-m", "venv", "venv")
    run(folder, "venv/bin/pip", "install", "--no-compile", request.param(folder))
    return folder


def test_a_study_runs_and_draws_its_figure(home):
    found = run(home, "venv/bin/python", "-c", "import gsvgd_jax; print(gsvgd_jax.__file__)")
    assert found.stdout.startswith(str(home))
    words = "study", "--sizes", "8", "32", "--replicates", "50", "--out", "a"
    assert "Slope" in run(home, "venv/bin/gsvgd", *words).stdout
    assert (home / "a" / "rate.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("arviz", ["venv/bin/gsvgd", "fit", "--khat"]),
        ("numpyro", ["venv/bin/python", "-c", "import gsvgd_jax as gs; gs.from_numpyro(print)"]),
    ],
)
def test_a_missing_extra_names_a_command_that_installs_it(home, extra, words):
    run(home, "venv/bin/python", "-c", f"import {extra}", status=1)
    message = run(home, "env", "JAX_ENABLE_X64=1", *words, status=1).stderr.splitlines()[-1]
    program, *arguments = shlex.split(re.findall(r"pip install .*", message)[0])
    run(home, f"venv/bin/{program}", *arguments)
    run(home, "venv/bin/python", "-c", f"import {extra}")
