import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import data_file, reference, sizes, slow, whitened_error

import gsvgd_jax as gs
from gsvgd_jax._edges.command import main

DOSE = [0.5, 1.25, 2.0, 3.5, 4.0, 6.75]
CURED = [0, 0, 1, 0, 1, 1]
CLEAN = "dose,y\n" + "".join(f"{x},{y}\n" for x, y in zip(DOSE, CURED, strict=True))


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def fit_text(run, tmp_path):
    def fit_text(text, formula="y ~ dose"):
        (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return run("fit", "a.csv", "--formula", formula, "--json")

    return fit_text


def test_the_example_prints_a_table_and_keeps_every_figure(run, tmp_path):
    for name in ("gsvgd-study.png", "gsvgd-study-2.png"):
        status, out, err = run("study", "--sizes", 8, 32, "--replicates", 300)
        assert status == 0 and str(tmp_path / name) in out and "600/600" in err
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    data = gs.study(gs.cosine_example(0.1), gs.Gaussian([0], [[1]]), [8, 32], 300)
    assert f"{float(data.sup_mean[1]):#.4g}" in out
    assert f"{float(data.slope):.3f}" in out


@pytest.mark.slow
@pytest.mark.parametrize(("name", "extra"), [("potential", []), ("plain", ["--dim", 1])])
def test_a_python_file_with_its_own_start(run, tmp_path, name, extra):
    (tmp_path / "model.py").write_text(
        "import gsvgd_jax as gs\n"
        "def plain(x): return (x[0] - 1) ** 2 / 8\n"
        "potential = gs.Quadratic([1.0], [[4.0]])\n"
    )
    start = "--start-mean", -1, "--start-scale", 0.5
    words = (
        "study",
        f"model.py:{name}",
        *extra,
        *start,
        "--sizes",
        8,
        "--replicates",
        9,
        "--out",
        "a",
    )
    assert run(*words)[0] == 0
    expected = gs.study(gs.Quadratic([1], [[4]]), gs.Gaussian([-1], [[0.25]]), [8], 9)
    np.testing.assert_allclose(gs.open_study("a").sup_w2_squared, expected.sup_w2_squared, 1e-3)


@sizes(4, 64)
@pytest.mark.parametrize("formula", ["y ~ dist", slow("y ~ dist + arsenic + assoc + educ")])
def test_a_study_of_raw_data(run, formula, size):
    options = ["--sizes", 16, "--replicates", size] if size < 64 else []
    words = data_file("wells.csv"), "--formula", formula, "--family", "logistic"
    assert run("study", *words, *options, "--out", "a")[0] == 0
    data = gs.open_study("a")
    spectrum = np.linalg.eigvalsh(json.loads(run("fit", *words, "--json")[1])["cov"])
    ratio = data.final_w2_squared / data.shape_error
    # The shape floor (2.20).
    assert (spectrum[0] < ratio).all() and (ratio < spectrum[-1]).all()
    assert (data.completed == size).all()


def test_a_fit_of_raw_data(run):
    found = json.loads(run("fit", data_file("wells.csv"), "--formula", "y ~ .", "--json")[1])
    case = reference("glm_optima")[0]
    assert found["names"] == ["Intercept", "dist", "arsenic", "assoc", "educ"]
    assert whitened_error(found["mean"], found["cov"], case["mean"], case["cov"]) < 1e-6


def test_a_fit_prints_its_table_and_draws_its_intervals(run, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    words = "fit", "a.csv", "--formula", "y ~ dose"
    status, out, _ = run(*words, "--json", "--out", "b")
    found = json.loads(out)
    assert status == 0 and json.loads((tmp_path / "b" / "fit.json").read_text()) == found
    mean, sd = found["mean"][1], np.sqrt(found["cov"][1][1])
    numbers = mean, sd, mean - 1.959964 * sd, mean + 1.959964 * sd
    assert list(found["summary"]["dose"].values()) == pytest.approx(numbers)
    lines = [line.split() for line in run(*words)[1].splitlines()]
    assert ["dose", *(f"{number:#.5g}" for number in numbers)] in lines
    for figure in ("gsvgd-fit.png", "b/intervals.png"):
        assert (tmp_path / figure).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_trials_weights_and_repeated_rows_agree(run, tmp_path):
    (tmp_path / "a.csv").write_text("x,y,n\n1,1,3\n2,2,2\n")
    (tmp_path / "b.csv").write_text("x,y,w\n1,1,1\n1,0,2\n2,1,2\n")
    expected = gs.fit(gs.GLM([[1, 1]] * 3 + [[1, 2]] * 2, [1, 0, 0, 1, 1], "probit")).gaussian
    for words in (("a.csv", "--trials", "n"), ("b.csv", "--weights", "w", "--khat")):
        out = run("fit", *words, "--formula", "y ~ .", "--family", "probit", "--json")[1]
        np.testing.assert_allclose(json.loads(out)["mean"], expected.mean, rtol=1e-7)
    assert json.loads(out)["khat"] > 0


SAVED_AS = {
    "clean": CLEAN,
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.encode("utf-16"),
    "blank rows": CLEAN.replace("\n2.0", "\n\n,\n2.0") + "\n\n",
    "title": "Trial of May\n\n" + CLEAN,
    "capitals": CLEAN.upper(),
    "padding": CLEAN.replace(",", " , "),
    "yes and no": CLEAN.replace(",0\n", ",No\n").replace(",1\n", ",yes\n"),
    "truth values": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
    "an unused column with holes": CLEAN.replace("\n", ",\n").replace("y,", "y,notes"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it(fit_text, form):
    found = json.loads(fit_text(SAVED_AS[form])[1])
    expected = gs.fit(gs.GLM(np.column_stack([np.ones(6), DOSE]), CURED)).gaussian
    assert found["names"] == ["Intercept", "dose"]
    np.testing.assert_allclose(found["mean"], expected.mean, rtol=1e-9)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_accents_survive_in_a_short_file(tmp_path, encoding):
    for name in ("âge", "Größe", "año", "ação", "µg/L", "Preis €", "højde", "patient’s état"):
        (tmp_path / "a.csv").write_bytes(CLEAN.replace("dose", name).encode(encoding))
        assert gs.from_formula("y ~ .", "a.csv").names == ("Intercept", name)


def test_a_name_is_text_and_never_code(fit_text):
    for name in ("dosé (mg)", "exit(7)"):
        found = json.loads(fit_text(CLEAN.replace("dose", name), "y ~ .")[1])
        assert found["names"] == ["Intercept", name]


def test_words_are_categories_and_formulas_transform(fit_text):
    text = "arm,dose,y\na,1,0\nb,2,1\na,4,1\nb,8,0\n"
    found = json.loads(fit_text(text, "y ~ arm + np.log(dose)")[1])
    features = np.column_stack([np.ones(4), [0, 1, 0, 1], np.log([1, 2, 4, 8])])
    np.testing.assert_allclose(found["mean"], gs.fit(gs.GLM(features, [0, 1, 1, 0])).gaussian.mean)


@pytest.mark.parametrize(
    ("text", "formula", "cause"),
    [
        (CLEAN.replace("2.0", ""), "y ~ dose", "row 4, column 'dose': '' is a missing value"),
        (CLEAN.replace("2.0", "two"), "y ~ dose", "row 4, column 'dose': 'two' is not a plain"),
        (CLEAN.replace("2.0,1", "2.0,2"), "y ~ dose", "row 4, column 'y': the response is 2"),
        (CLEAN.replace("2.0,1", "2,0,1"), "y ~ dose", "row 4: 3 cells"),
        ('dose,y\n"1,250",0\n300,1\n', "y ~ dose", "thousands"),
        ("dose;y\n0,5;0\n1.234,5;1\n", "y ~ dose", "row 3, column 'dose': '1.234,5' is not"),
        (CLEAN.replace("dose", "доза").encode("cp1251"), "y ~ доза", "encoding as UTF-8"),
        (CLEAN.replace("dose", "データ").encode("cp932"), "y ~ .", "encoding as UTF-8"),
        ("dose,y\n5%,0\n7%,1\n", "y ~ dose", "'5%' is not a plain number"),
        ("dose,dose,y\n1,2,0\n2,3,1\n", "y ~ dose", "more than one column"),
        (CLEAN, "y ~ does", "no column 'does'"),
        (CLEAN, "y ~ np.log(dose - 1)", "row 2: np.log(dose - 1) is not finite"),
        (CLEAN, "dose", "needs a response"),
        (CLEAN, "y ~ (dose", "Bad formula"),
        ("arm,y\nleft,0\nright,1\nLeft.,1\n", "y ~ arm", "row 4, column 'arm': 'Left.' is another"),
        ("dose,y\n", "y ~ dose", "no rows"),
    ],
)
def test_a_bad_table_is_named(fit_text, text, formula, cause):
    status, out, err = fit_text(text, formula)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["nowhere.csv", "--formula", "y ~ x"], "No such file"),
        (["nowhere.csv"], "needs --formula"),
        (["nowhere.py:V"], "No such file"),
        (["--formula", "y ~ x"], "does not apply"),
        (["--dim", 3, "--sizes", 3], "N >= d + 1"),
        (["--dim", 2, "--start-mean", 1, 2, 3], "takes 1 or d = 2"),
        (["--start-scale", 0], "positive"),
        (["--dim", 65], "limited to d"),
    ],
)
def test_a_mistake_is_one_line(run, words, cause):
    status, _, err = run("study", *words)
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err


def test_help_needs_no_jax():
    program = """
import sys
from gsvgd_jax._edges.command import main
try:
    main(["study", "--help"])
finally:
    assert "jax" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "--replicates" in done.stdout


def test_a_sweep_prints_each_value_and_exports_the_summary(run, tmp_path):
    words = "study", "--sizes", 8, 32, "--replicates", 300, "--csv", "s.csv"
    status, out, _ = run(*words, "--sweep", "start-mean", -1, 2)
    assert status == 0 and "start_mean = -1" in out and "start_mean = 2" in out
    data = gs.study(gs.cosine_example(0.1), gs.Gaussian([2], [[1]]), [8, 32], 300)
    rows = np.genfromtxt(tmp_path / "s.csv", delimiter=",", names=True)
    np.testing.assert_allclose(rows["sup_mean"][2:], data.sup_mean)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sweep", "dim", 1], "cannot vary"),
        (["--sweep", "epsilon"], "its values"),
        (["--sweep", "prior-scale", 1], "prior-scale"),
        (["--csv", "none/s.csv"], "folder that exists"),
        (["--processes", 2], "all of --coordinator"),
        (["--batch-size", 0], "batch_size"),
    ],
)
def test_a_mistake_in_the_flags_of_a_large_study(run, words, message):
    status, _, err = run("study", *words)
    assert status == 1 and message in err and len(err.splitlines()) == 1
