"""Every claim holds as the paper states it, and fails when an error is planted in it."""

import base64
import io
import re
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from helpers import approx, slow, w2_on_line
from PIL import Image

import gsvgd_jax as gs
from gsvgd_jax._claims import paper
from gsvgd_jax._claims.catalogue import CLAIMS
from gsvgd_jax._claims.lab import Lab
from gsvgd_jax._claims.paper import Paper
from gsvgd_jax._claims.report import render
from gsvgd_jax._claims.verdicts import Check, Finding, at_most, exponent, within
from gsvgd_jax._edges.command import main

TRUE = Paper()
PLANTED = {
    "oracle": Paper(oracle=lambda c, mismatch, _, **how: TRUE.oracle(c, mismatch, 0.0, **how)),
    "rate": Paper(rate=lambda n, dim: 1.0 / n),
    "tail": Paper(tail=lambda x, n: 0 * x),
    "last-iterate": Paper(last_iterate_rate=lambda slowest: 4 * slowest),
    "limit": Paper(floor=lambda V, shape: TRUE.floor(V, 1.02 * shape)),
    "non-gaussian": Paper(limit_error=lambda variance, squared: variance * squared / 2),
    "decay": Paper(energy_decay=lambda c, ts, gap: gap * np.exp(-3 * float(c.slowest_rate) * ts)),
    "stability": Paper(log_stability=lambda constants: 0.0),
    "endpoint": Paper(least_size=lambda dim: dim + 2),
    "no-global-constant": Paper(scalar_derivative=lambda g, start, end: end / start),
    "example": Paper(example=lambda epsilon, mean, s: TRUE.example(1.001 * epsilon, mean, s)),
}


@pytest.fixture(scope="module")
def lab():
    return Lab()


@pytest.mark.parametrize("name", [name if name == "example" else slow(name) for name in CLAIMS])
def test_the_claim_holds_and_a_planted_error_fails(lab, name):
    finding = CLAIMS[name].experiment(lab, TRUE)
    assert finding.verdict == "holds", finding.checks
    assert CLAIMS[name].experiment(lab, PLANTED[name]).verdict == "fails"


@pytest.mark.slow
def test_a_rate_that_is_too_slow_fails_and_close_rates_are_named(lab):
    slower = CLAIMS["rate"].experiment(lab, Paper(rate=lambda n, dim: n**-0.5))
    assert [check.verdict for check in slower.checks[:2]] == ["holds", "fails"]
    assert "cannot tell the stated rate from 1/N" in CLAIMS["rate"].experiment(lab, TRUE).notes[0]


def test_the_rules_of_a_verdict():
    verdicts = [within("", estimate, 0.01, -0.2, 0.2).verdict for estimate in (0.1, 0.21, -0.3)]
    assert verdicts == ["holds", "undecided", "fails"]
    assert within("", np.nan, 0.01, -0.2, 0.2).verdict != "holds"
    verdicts = [at_most("", values, 1.0).verdict for values in ([1.0], [], [0.5, 1.01], [np.nan])]
    assert verdicts == ["holds", "undecided", "fails", "fails"]
    assert exponent([1, np.e**2], [3, 3 / np.e], [0.3, 0]) == (approx(-0.5), approx(0.05))


def test_text_stays_text_in_the_report():
    text, seen = "<i>a & b</i>", []
    parser = HTMLParser()
    parser.handle_data = seen.append
    parser.feed(render({"rate": Finding(text, [Check(text, text, "fails")], None, (text,))}, text))
    assert seen.count(text) == 5 and seen.count("fails") == 3


def test_the_command(tmp_path, capsys, monkeypatch):
    report = tmp_path / "report.html"
    words = ["reproduce", "--claims", "example", "--report", str(report)]
    assert main(words) == 0
    (source,) = re.findall(r'src="([^"]*)"', report.read_text(encoding="utf-8"))
    image = base64.b64decode(source.removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(image)).width > 600

    monkeypatch.setattr(paper, "Paper", lambda: PLANTED["example"])
    assert main(words) == 3
    assert 'class="fails"' in report.read_text(encoding="utf-8")
    assert main(["reproduce", "--list"]) == 0
    assert set(CLAIMS) <= set(capsys.readouterr().out.split())
    assert main(["reproduce", "--claims", "rates"]) == 1
    assert main(["reproduce", "--report", str(tmp_path / "absent" / "a.html")]) == 1
    errors = capsys.readouterr().err
    assert "Unknown claim 'rates'" in errors and "a folder that exists" in errors


@pytest.fixture(scope="module")
def study(lab):
    return lab.bench(1).V, lab.bench(1).start, lab.bench(1).study


@pytest.mark.slow
@pytest.mark.parametrize(("error", "extrapolated"), [(0.02, False), (1e-3, True)])
def test_a_plan_meets_its_error_without_much_waste(study, error, extrapolated):
    V, rho0, data = study
    plan, best = gs.size_and_time_for(V, data, error, 0.9), gs.fit(V).gaussian
    assert plan.extrapolated == extrapolated

    def share_met(n, time):
        def met(key):
            x = gs.solve_particles(V, rho0.sample(key, n), [time]).points[0, :, 0]
            return w2_on_line(np.asarray(x), 0.0, float(best.root[0, 0])) <= error

        return np.mean([met(key) for key in jax.random.split(jax.random.key(1), 200)])

    assert share_met(plan.n, plan.time) >= 0.9
    assert share_met(plan.n // 2, plan.time) < 0.9
    assert share_met(plan.n, plan.time / 2) < 0.9


@pytest.mark.slow
def test_a_plan_for_all_time_and_its_refusals(study):
    V, _, data = study
    error = float(data.sup_quantile.sel(N=256, level=0.95))
    plan = gs.size_and_time_for(V, data, error, against="mean_field")
    assert 256 <= plan.n < 280 and plan.time == 0
    for arguments, message in [
        ((gs.cosine_example(0.2), data, 0.1), "different potential"),
        ((V, data, 0.1, 0.99999), "at least 332,858 replicates"),
        ((V, data, 0.0), "must be positive"),
        ((V, data, 0.1, 95), "between 0 and 1"),
        ((V, data, 1e-20), "more than 1e\\+15 particles"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            gs.size_and_time_for(*arguments)
