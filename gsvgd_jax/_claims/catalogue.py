"""The claims, by name."""

from collections.abc import Callable
from typing import NamedTuple

from . import dynamics, endpoint, examples, oracle, rates, shapes
from .lab import Lab
from .paper import Paper
from .verdicts import Finding


class Claim(NamedTuple):
    """Where the paper makes a claim, what it says, and the experiment that tests it."""

    source: str
    statement: str
    experiment: Callable[[Lab, Paper], Finding]
    uses_target: bool = True


CLAIMS = {
    "oracle": Claim(
        "Theorem 2.1",
        "For any cloud with both starts in K_R, sup_t W₂²(particles, mean field) is at most "
        "2 S_R² ‖moment mismatch‖² + 2 b_R² (shape error).",
        oracle.oracle,
    ),
    "rate": Claim(
        "Theorem 2.2 and Proposition 2.3",
        "For iid Gaussian clouds of N ≥ d + 1 points, E sup_t W₂² lies between two constant "
        "multiples of r_d(N).",
        rates.expected_rate,
    ),
    "tail": Claim(
        "Theorem 2.4",
        "The sup exceeds C (r_d(N) + x/N) with a probability that falls exponentially in x.",
        rates.tail,
    ),
    "last-iterate": Claim(
        "Corollary 2.5",
        "At every time, E W₂²(particles, ρ*) ≤ C (r_d(N) + exp(−2ct)).",
        rates.last_iterate,
    ),
    "limit": Claim(
        "Proposition 2.6",
        "A cloud converges exponentially to an affine image of itself with the moments of ρ*. Its "
        "error stays between λ_min(Σ*) and λ_max(Σ*) times its shape error.",
        shapes.limit_cloud,
    ),
    "non-gaussian": Claim(
        "Corollary 2.7",
        "A start whose standardised law is D₀ from N(0, I) keeps that error however large N is: "
        "σ*²D₀² if Σ* = σ*²I.",
        shapes.non_gaussian_starts,
    ),
    "decay": Claim(
        "Proposition 4.3",
        "On K_R the mobility is at least p_R, so the energy gap falls at least at the rate 2αp_R, "
        "and the distance to q* at αp_R.",
        dynamics.decay,
    ),
    "stability": Claim(
        "Lemma 5.1",
        "Two flows from K_R never separate by more than a factor S_R, and after T_R they converge.",
        dynamics.stability,
    ),
    "endpoint": Claim(
        "Proposition 7.3 and Remark 7.4",
        "N = d + 1 points are necessary and sufficient. There the inverse covariance has no mean, "
        "but its log determinant has a second moment.",
        endpoint.endpoint,
    ),
    "no-global-constant": Claim(
        "Proposition 8.1",
        "No one Lipschitz constant serves every start: the flow magnifies a change in a small "
        "starting sd r₀ like 1/r₀.",
        examples.no_global_constant,
        uses_target=False,
    ),
    "example": Claim(
        "Example 9.1",
        "For V(x) = x²/2 + ε(1 + cos x), the moments, flow, energy, mobility, Hessian and optimum "
        "are (9.2) to (9.8).",
        examples.cosine_perturbation,
        uses_target=False,
    ),
}
