"""A mistake on the command line gives one line that names it, and a status that is not 0."""

import os
import shlex
import sys

import pytest
from helpers import slow

from gsvgd_jax._edges.command import main

MODEL = """\
import jax, numpy as np, gsvgd_jax as gs
def vector(x): return x
def divides(x): return 1 / 0
def with_numpy(x): return np.asarray(x).sum()
def branches(x): return x[0] if x[0] > 0 else -x[0]
def loops(x): return jax.lax.while_loop(lambda s: s < 9, lambda s: 2 * s + 1, x @ x)
class Broken(gs.AbstractPotential):
    dim = 1
    def __call__(self, x): return x @ x
    def expectations(self, mean, root): raise KeyError("oops")
broken, number = Broken(), 3
"""
FILES = {
    "a.csv": "dose,y\n1,0\n2,1\n3,0\n4,1\n",
    "empty.csv": "",
    "model.py": MODEL,
    "raises.py": "x = 1\nraise ValueError('no\\ndata')",
    "syntax.py": "def f(:",
    "exits.py": "import sys\nsys.exit(0)",
}


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def refused(line, cause, expected=1):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        err = capsys.readouterr().err
        assert (status, err.count("\n")) == (expected, 1) and cause in err and len(err) < 300
        assert sorted(os.listdir()) == sorted(FILES)

    return refused


@pytest.mark.parametrize("command", ["study", "fit", "constants", "reproduce"])
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nowhere.csv --formula y~dose", "nowhere.csv"),
        ("empty.csv --formula y~dose", "empty.csv is empty"),
        (". --formula y~dose", "Is a directory"),
        ("a.csv --formula y~age", "no column 'age'"),
        ("a.csv --formula y~dose --weights w", "no column 'w'"),
        ("a.csv --formula y~dose --dim 2", "--dim does not apply"),
        ("a.csv --formula y~dose --prior-scale inf", "--prior-scale must be finite"),
        ("a.csv --formula y~dose --family linear --noise-scale 0", "--noise-scale must be pos"),
        ("--epsilon nan", "--epsilon must be finite"),
        ("--dim 0", "--dim must be positive"),
        ("--dim 1000000", "limited to --dim"),
        (f"--dim {10**30}", "limited to --dim"),
        ("nowhere.py:V", "nowhere.py"),
        ("model.py", "as in model.py:potential"),
        ("model.py:", "as in model.py:potential"),
        ("raises.py:V", "raises.py, line 2: ValueError: no data"),
        ("syntax.py:V", "SyntaxError"),
        ("exits.py:V", "exits.py, line 2: SystemExit"),
        ("model.py:number", "no potential or function named 'number'"),
        ("model.py:Broken", "Broken is a class"),
        ("model.py:broken", "line 10: KeyError: 'oops'"),
        ("model.py:vector", "give its dimension"),
        ("model.py:vector --dim 2", "to a scalar"),
        ("model.py:vector --dim 1001", "at most 1000 dimensions"),
        ("model.py:divides --dim 1", "line 3: ZeroDivisionError"),
        ("model.py:with_numpy --dim 1", "use jax.numpy"),
        ("model.py:branches --dim 1", "line 5"),
        ("model.py:loops --dim 1", "Reverse-mode differentiation"),
    ],
)
def test_a_bad_target(refused, command, words, cause):
    refused(f"{command} {words}", cause)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: command"),
        ("sample", "invalid choice"),
        ("study --size-of 3", "unrecognized"),
        ("study --sizes few", "--sizes"),
        ("fit a.csv --family gamma", "--family"),
        ("constants --R", "--R"),
        ("reproduce --size huge", "--size"),
    ],
)
def test_a_bad_flag(refused, line, cause):
    refused(line, cause, expected=2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("study --sizes 0", "sizes"),
        ("study --sizes 8 8", "repeats"),
        (f"study --sizes {10**30}", "limited to N"),
        (f"study --replicates {10**30}", "limited to 50,000,000"),
        ("study --batch-size 70000", "limited to 65,536"),
        ("study --seed -1", "seed"),
        ("study --rtol 0", "rtol"),
        ("study --rtol nan", "--rtol must be finite"),
        ("study --start-mean nan", "--start-mean must be finite"),
        ("study --start-scale 1e200", "--start-scale must be positive"),
        ("study --start-scale 1e-200", "--start-scale must be positive"),
        ("study --sweep epsilon nan", "--epsilon must be finite"),
        ("study --out a.csv/runs", "a.csv/runs"),
        ("study --csv .", "--csv must name a file"),
        slow("study --dim 2 --sizes 1000000", "limited to N"),
        slow("study --dim 4 --method exact", "d <= 3"),
        ("fit --out a.csv", "--out must name a folder"),
        ("fit --out a.csv/runs", "--out must name a folder"),
        ("constants --R -1", "energy gap"),
        ("constants --R inf", "--R must be finite"),
        ("constants --alpha nan", "--alpha must be finite"),
        ("constants --beta -1", "--beta must be positive"),
        ("constants --R 1 --start-mean 1", "not both"),
        slow("constants --dim 17", "d <= 16"),
        ("reproduce --claims nothing", "Unknown claim"),
        ("reproduce --seed -1", "seed"),
        ("reproduce --report none/a.html", "--report must name a file"),
        slow("reproduce --epsilon 5", "assumption (2.1)"),
    ],
)
def test_a_bad_value(refused, line, cause):
    refused(line, cause)


@pytest.mark.parametrize("command", ["fit", "study"])
def test_a_figure_with_nowhere_to_go_is_refused_before_any_work(refused, command, monkeypatch):
    def read_only(**_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", read_only)
    refused(command, "Without --out, the figure")


def test_a_missing_extra(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    refused("fit --khat", "pip install 'gsvgd_jax[arviz]'")
