"""What an experiment finds, and the rules that turn numbers into verdicts."""

from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Verdict = Literal["holds", "undecided", "fails"]

# Intervals are this many standard errors wide, so that chance alone all but never fails a claim.
SIGMAS = 3.0
# How far a ratio's exponent in N may be from 0, at finite sizes, and still count as bounded.
DRIFT = 0.2


class Check(NamedTuple):
    """One statement, what was measured, and the verdict."""

    statement: str
    measured: str
    verdict: Verdict


class Finding(NamedTuple):
    """The checks of one claim, its figure, and how it was run."""

    method: str
    checks: list[Check]
    figure: "Figure | None"
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The worst of the checks'."""
        return max(self.checks, key=lambda check: get_args(Verdict).index(check.verdict)).verdict


def holds_if(statement: str, measured: str, condition: object) -> Check:
    """A check that is either true or false."""
    return Check(statement, measured, "holds" if condition else "fails")


def at_most(statement: str, values: object, bounds: object, slack: float = 0.0) -> Check:
    """Each of `values` is within its bound, but for a relative numerical error `slack`."""
    ratios = np.asarray(values) / np.asarray(bounds)
    if ratios.size == 0:
        return Check(statement, "no case to test", "undecided")
    measured = f"at most {ratios.max():.4g} of the bound, in {ratios.size:,} cases"
    return holds_if(statement, measured, ratios.max() <= 1 + slack)


def agrees(statement: str, found: object, expected: object, tolerance: float) -> Check:
    """`found` equals `expected`, relative to the larger of that and 1."""
    expected = np.asarray(expected)
    error = np.max(abs(np.asarray(found) - expected) / np.maximum(abs(expected), 1))
    return holds_if(statement, f"error {error:.1e}; allowed {tolerance:.0e}", error <= tolerance)


def within(statement: str, estimate: float, error: float, low: float, high: float) -> Check:
    """An estimate with a standard `error` lies in [low, high]; undecided if it straddles an end."""
    first, last = estimate - SIGMAS * error, estimate + SIGMAS * error
    allowed = f"{low:.3g} to {high:.3g}"
    allowed = f"up to {high:.3g}" if low == -np.inf else allowed
    allowed = f"{low:.3g} or more" if high == np.inf else allowed
    measured = f"{estimate:.3f}" + (f" ± {SIGMAS * error:.3f}" if error else "")
    inside, touches = low <= first and last <= high, first <= high and low <= last
    verdict = "holds" if inside else "undecided" if touches else "fails"
    return Check(statement, f"{measured}; allowed {allowed}", verdict)


def exponent(x: object, y: object, errors: object = 0.0) -> tuple[float, float]:
    """The slope of log y on log x, and its standard error if the y have independent `errors`."""
    centred = np.log(np.asarray(x, float))
    centred = centred - centred.mean()
    weights, values = centred / (centred @ centred), np.asarray(y)
    spread = np.linalg.norm(weights * np.asarray(errors) / values)
    return float(weights @ np.log(values)), float(spread)


def late_rate(ts: np.ndarray, distances: np.ndarray) -> float:
    """The rate of exponential decay over the last two decades that the solver resolves."""
    resolved = np.flatnonzero(distances > 1e-6 * distances.max())
    late = resolved[distances[resolved] < 100 * distances[resolved[-1]]]
    late = late if len(late) > 1 else resolved[-2:]
    return float(-np.polyfit(ts[late], np.log(distances[late]), 1)[0])
