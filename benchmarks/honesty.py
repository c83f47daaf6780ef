"""How often the sampled W₂² misses the truth by more than its `.error`, for each kind of cloud.

Up to d = 3 the truth is from exact cells. Above that a product's is the sum of its factors', and
any other cloud's is from a solve at a tenth of the tolerance, whose own error is allowed for.

python benchmarks/honesty.py [d,N,clouds ...]
"""

import itertools
import sys

import jax
import numpy as np
from common import gs, heading, rms, row
from scipy.special import ndtri

TOLERANCES = 1e-2, 3e-3, 1e-3
KINDS = "iid", "condition 1e6", "mismatched", "clusters", "heavy tails", "sphere"
PRODUCTS = "grid", "line", "plane", "product"


def unstructured(kind, rng, dim, count):
    """A cloud, and the sds of its Gaussian."""
    x, sds = rng.normal(size=(count, dim)), np.sqrt(rng.uniform(0.5, 2, dim))
    if kind == "condition 1e6":
        sds = 10 ** rng.uniform(-3, 0, dim)
    elif kind == "mismatched":
        x = x * 10 ** rng.uniform(-1, 0.5, dim) @ np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    elif kind == "clusters":
        x = rng.normal(size=(4, dim))[rng.integers(4, size=count)] + 10 ** rng.uniform(-5, -0.5) * x
    elif kind == "heavy tails":
        x = x / np.sqrt(rng.chisquare(2, size=(count, 1)) / 2)
    elif kind == "sphere":
        x = x * np.sqrt(dim) / np.linalg.norm(x, axis=1, keepdims=True)
    return x * sds, sds


def factors(kind, rng, dim, count):
    """Clouds of at most three dimensions, each with its sds, whose product is of this kind."""
    doublings = int(np.log2(count))
    if kind == "grid":
        counts = 2 ** rng.multinomial(doublings, np.ones(dim) / dim)
        sds = 10 ** rng.uniform(-1, 0, (dim, 1))
        return [
            (ndtri((np.arange(n)[:, None] + 0.5) / n) * s, s)
            for n, s in zip(counts, sds, strict=True)
        ]
    if kind == "product":
        dims = [min(3, dim - k) for k in range(0, dim, 3)]
        counts = [2 ** len(share) for share in np.array_split(range(doublings), len(dims))]
        return [unstructured("iid", rng, d, n) for d, n in zip(dims, counts, strict=True)]
    own = 1 if kind == "line" else 2
    return [unstructured("iid", rng, own, count)] + [(np.zeros((1, 1)), [0.05])] * (dim - own)


def law(sds, turn=None):
    root = np.diag(sds) if turn is None else turn * sds
    return gs.Gaussian(np.zeros(len(sds)), root @ root.T)


def problem(kind, rng, dim, count):
    """A rotated cloud and Gaussian, their W₂², and how far off that may be."""
    parts = (factors if kind in PRODUCTS else lambda *a: [unstructured(*a)])(kind, rng, dim, count)
    truths = [gs.w2_squared(x, law(sds), rtol=1e-9 if len(sds) <= 3 else 1e-4) for x, sds in parts]
    points = np.array([np.hstack(x) for x in itertools.product(*(x for x, _ in parts))])
    turn = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    rho = law(np.hstack([sds for _, sds in parts]), turn)
    return points @ turn.T, rho, sum(t.value for t in truths), np.sum([t.error for t in truths]) / 3


def main(cases):
    heading(
        "d",
        "N",
        "Cloud",
        *(f"misses at {rtol:g} (rms of error over .error)" for rtol in TOLERANCES),
    )
    for (dim, count, clouds), kind in itertools.product(cases, KINDS + PRODUCTS):
        rng, scores = np.random.default_rng(dim * count), []
        # A reference that is not exact costs fifty solves, so each is used for ten keys.
        keys = 1 if dim <= 3 or kind in PRODUCTS else 10
        for _ in range(clouds // keys):
            points, rho, truth, doubt = problem(kind, rng, dim, count)
            for seed, rtol in itertools.product(rng.integers(2**31, size=keys), TOLERANCES):
                key = jax.random.key(seed)
                found = gs.w2_squared(points, rho, key=key, rtol=rtol, method="sampled")
                scores.append((found.value - truth) / np.hypot(found.error, doubt))
        columns = np.reshape(scores, (-1, len(TOLERANCES))).T
        row(
            dim, count, kind, *(f"{np.sum(abs(z) > 1)} of {len(z)} ({rms(z):.2f})" for z in columns)
        )


if __name__ == "__main__":
    asked = [tuple(map(int, word.split(","))) for word in sys.argv[1:]]
    main(asked or [(dim, 64, 400) for dim in (2, 3, 5, 10)])
