"""Kernels, Euler steps, estimated moments and start designs, beside the paper's own setting.

python benchmarks/variants.py [studies] [flows] [floor] [rates]
"""

import sys

import jax
import numpy as np
from common import gs, heading, ripples, row, standard, timed

KERNELS = {
    "K1": gs.BilinearKernel(),
    "centred": gs.CentredKernel(),
    "Bures-Wasserstein": gs.BuresWassersteinKernel(),
    "regularised": gs.RegularisedKernel(0.5),
}
DESIGNS = {
    "iid": gs.IIDDesign(),
    "antithetic": gs.AntitheticDesign(),
    "moment-matched": gs.MomentMatchedDesign(),
    "Sobol": gs.SobolDesign(),
    "optimal": gs.OptimalDesign(),
}


def studies():
    """Warm replicates a second at N = 256 in d = 1."""
    options = {"default": {}}
    options |= {name: {"kernel": kernel} for name, kernel in list(KERNELS.items())[1:]}
    options |= {name: {"design": design} for name, design in list(DESIGNS.items())[1:]}
    options |= {
        "Euler, h = 0.05": {"step_size": 0.05},
        "gradients": {"estimator": gs.GradientEstimator()},
        "Hessians": {"estimator": gs.HessianEstimator()},
    }
    heading("option", "replicates/s", "first call, s")
    problem = ripples(1, 21), standard(1), [256]
    for name, option in options.items():
        count = 20_480 if option.keys() <= {"kernel", "design"} else 512
        _, cold, warm = timed(lambda o=option, n=count: gs.study(*problem, n, **o).slope.item(), 2)
        row(name, count / warm, cold)


def flows():
    """A warm solve to t = ∞ in d = 10, on a Gaussian target."""
    rng = np.random.default_rng(21)
    turn = np.linalg.qr(rng.normal(size=(10, 10)))[0]
    targets = {"condition 1e6": (1e6, 1), "condition 1e4, mean 100": (1e4, 100)}
    heading("kernel", *(f"{name}: ms (steps)" for name in targets))
    for name, kernel in KERNELS.items():
        cells = []
        for condition, distance in targets.values():
            cov = (turn * np.geomspace(1 / condition, 1, 10)) @ turn.T
            problem = (
                gs.Quadratic(distance * turn.sum(axis=1) / 10**0.5, cov),
                standard(10),
                [np.inf],
            )
            flow, _, warm = timed(lambda p=problem, k=kernel: gs.solve_moments(*p, kernel=k))
            cells.append(f"{1e3 * warm:.0f} ({int(sum(flow.stats.values()))})")
        row(name, *cells)


def shape_error(design, dim, count, clouds):
    """The mean over so many clouds, to 0.5%."""
    matched, law = gs.MomentMatchedDesign(design), standard(dim)
    draws = (matched.draw(law, count, key) for key in jax.random.split(jax.random.key(0), clouds))
    return float(np.mean([gs.w2_squared(points, law, rtol=5e-3).value for points in draws]))


def floor():
    """The shape error at N = 256."""
    heading("d", "iid", "Sobol", "designed", "iid / designed", "design_cloud, warm s")
    for dim in (1, 2, 3, 5):
        iid, sobol = (
            shape_error(DESIGNS[name], dim, 256, 400 // dim**2) for name in ("iid", "Sobol")
        )
        points, _, warm = timed(lambda d=dim: gs.design_cloud(standard(d), 256), 1)
        least = float(gs.w2_squared(points, standard(dim), rtol=5e-3).value)
        row(dim, iid, sobol, least, iid / least, warm)


def rates():
    """E sup W₂² on Example 9.1 at N = 256, and its slope from N = 16."""
    heading("design", *(f"d = {dim}: error, slope" for dim in (1, 2, 3)))
    for name, design in DESIGNS.items():
        cells = []
        for dim in (1, 2, 3):
            count = 2 if name == "optimal" else 2048 if dim == 1 else 64
            problem = gs.cosine_example(0.1, dim), standard(dim), [16, 256]
            data = gs.study(*problem, count, design=design, rtol=5e-3)
            cells.append(f"{float(data.sup_mean[-1]):.3g}, {float(data.slope):.2f}")
        row(name, *cells)


if __name__ == "__main__":
    for part in (studies, flows, floor, rates):
        if not sys.argv[1:] or part.__name__ in sys.argv[1:]:
            part()
