"""The target and sizes of a run, with the studies, constants and solvers that its claims share."""

import functools
import math
import warnings
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from .._flow.api import solve_moments
from .._gaussian import Gaussian
from .._operators import flow_jacobian
from .._potentials.base import AbstractPotential
from .._potentials.cosine import cosine_example
from .._results import code
from .._stability.api import energy_radius, optimum_of, stability_constants
from .._stability.constants import Constants
from .._studies.draws import as_seed
from .._studies.run import FailedReplicatesWarning, study
from .._studies.summary import with_summary
from .._sup.api import Sup, sup_w2_squared
from .._wasserstein.api import w2_squared

if TYPE_CHECKING:
    import xarray as xr

# Every flow has this many times, and every small cloud one size, so that each compiles once.
TIMES = 96
W2_RTOL = 1e-3
SUP_RTOL = 3e-3
FLOW_RTOL = 1e-10


class Track(NamedTuple):
    """A flow's means (T, d), covariances (T, d, d), and the matrices L_t that move its cloud."""

    mean: np.ndarray
    cov: np.ndarray
    transport: np.ndarray

    @property
    def q(self) -> np.ndarray:
        """(μ, A) as rows whose Euclidean norm is the paper's."""
        return np.concatenate(
            [self.mean, matrix_power(self.cov, 0.5).reshape(len(self.cov), -1)], 1
        )

    def carry(self, points: np.ndarray) -> np.ndarray:
        """The particles (T, N, d) of the cloud whose moments these are (6.2)."""
        return self.mean[:, None] + (points - self.mean[0]) @ self.transport.mT


def matrix_power(cov: object, power: float) -> np.ndarray:
    """A power of symmetric positive definite matrices."""
    values, vectors = np.linalg.eigh(np.asarray(cov))
    return (vectors * values[..., None, :] ** power) @ vectors.mT


def cloud_moments(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(2.4)."""
    return points.mean(axis=0), np.atleast_2d(np.cov(points.T, bias=True))


def w2(points: np.ndarray, rho: Gaussian) -> float:
    """W₂² to `W2_RTOL`."""
    return float(w2_squared(points, rho, rtol=W2_RTOL).value)


def shape_error(points: np.ndarray) -> float:
    """W₂²(η_N, N(0, I))."""
    (mean, cov), dim = cloud_moments(points), points.shape[1]
    return w2((points - mean) @ matrix_power(cov, -0.5), Gaussian(np.zeros(dim), np.eye(dim)))


class Bench:
    """One potential, with a start near its optimum. Whatever is costly is computed once."""

    def __init__(self, V: AbstractPotential, full: bool, seed: int):
        self.V, self.dim, self.full, self.seed = V, V.dim, full, seed
        self.cloud_size = 2 * (self.dim + 1) * max(4, math.ceil(16 / (self.dim + 1)))

    @functools.cached_property
    def optimum(self) -> Gaussian:
        return optimum_of(self.V).gaussian

    @functools.cached_property
    def centre(self) -> np.ndarray:
        """q*, as a row of `Track.q`."""
        return np.append(self.optimum.mean, matrix_power(self.optimum.cov, 0.5))

    @functools.cached_property
    def start(self) -> Gaussian:
        """ρ* shifted by 0.8 sds and narrowed, so that the energy gap is about 0.4 on any target."""
        root = np.asarray(self.optimum.root)
        scales = np.exp(-0.4 * np.arange(1, self.dim + 1) / self.dim**1.5)
        shift = root.sum(axis=1) * 0.8 / math.sqrt(self.dim)
        return Gaussian(self.optimum.mean + shift, (root * scales**2) @ root.T)

    @functools.cached_property
    def slowest_rate(self) -> float:
        jacobian = np.asarray(flow_jacobian(self.V, self.optimum).as_matrix())
        return float(-np.linalg.eigvals(jacobian).real.max())

    @functools.cached_property
    def times(self) -> np.ndarray:
        """From 0 to ∞: in decades at first, then evenly until the slowest mode has died."""
        early = np.geomspace(1e-4, 0.8, 30)
        late = np.linspace(1, 18, TIMES - len(early) - 2)
        return np.concatenate([[0], early, late, [np.inf]]) / self.slowest_rate

    @functools.cached_property
    def constants(self) -> Constants:
        """On a sublevel that holds the start and most clouds drawn from it."""
        sampling = self.dim * (self.dim + 3) / (2 * self.cloud_size)
        R = float(f"{float(energy_radius(self.V, self.start)) + 0.5 + sampling:.2g}")
        return stability_constants(self.V, R, key=jax.random.key(self.seed))

    @functools.cached_property
    def sizes(self) -> list[int]:
        """Those of the study, from N = d + 1."""
        if self.dim == 1:
            return [2, 32, 256, 2048] + [16384] * self.full
        growth = (1, 4, 16, 64) if self.full else (1, 8 if self.dim <= 3 else 4)
        return [self.dim + 1] + [self.cloud_size * k for k in growth]

    def sup(self, cloud: np.ndarray, throw: bool = True) -> Sup:
        """Its sup against the start's flow. Its size must divide the largest of `sizes`."""
        # Copies of each point leave the law alone, and let one compilation serve every N.
        copies = 1 if self.full or self.dim == 1 else self.sizes[-1] // len(cloud)
        points = np.repeat(cloud, copies, axis=0)
        return sup_w2_squared(self.V, points, self.start, rtol=SUP_RTOL, throw=throw)

    @functools.cached_property
    def study(self) -> "xr.Dataset":
        """The sups of iid clouds from the start, with a study's summary."""
        import xarray as xr

        if self.full or self.dim == 1:
            replicates = (10_000 if self.dim == 1 else 48) * (10 if self.full else 1)
            with warnings.catch_warnings():
                # The claims count the failures themselves.
                warnings.simplefilter("ignore", FailedReplicatesWarning)
                return study(self.V, self.start, self.sizes, replicates, self.seed, rtol=SUP_RTOL)
        # A study compiles for each N, which would take far longer than these few replicates.
        rng = np.random.default_rng(self.seed)
        clouds = [self.draw(rng.normal(size=(48, size, self.dim))) for size in self.sizes]
        sups = [[self.sup(cloud, throw=False) for cloud in row] for row in clouds]
        table = np.array([[(sup.value, code(sup.result)) for sup in row] for row in sups])
        axes = ("N", "replicate")
        variables = {
            "sup_w2_squared": (axes, table[..., 0]),
            "status": (axes, table[..., 1].astype(int)),
        }
        return with_summary(xr.Dataset(variables, {"N": self.sizes}, {"dim": self.dim}))

    def flow(self, mean: object, cov: object, ts: np.ndarray | None = None) -> Track:
        """The flow from these moments, at `TIMES` times from 0."""
        ts = self.times if ts is None else ts
        flow = solve_moments(self.V, Gaussian(mean, cov), ts, rtol=FLOW_RTOL)
        root = np.asarray(flow.root)
        return Track(np.asarray(flow.mean), np.asarray(flow.cov), root @ np.linalg.inv(root[0]))

    def draw(self, standard: np.ndarray) -> np.ndarray:
        """Points drawn for N(0, I), moved to the start."""
        return np.asarray(self.start.mean) + standard @ np.asarray(self.start.root).T


class Lab:
    """A run on one `target`, or without one on Example 9.1 in whichever dimension suits a claim."""

    def __init__(
        self,
        target: AbstractPotential | None = None,
        *,
        epsilon: float = 0.1,
        full: bool = False,
        seed: int = 0,
    ):
        self.target, self.epsilon, self.full, self.seed = target, epsilon, full, as_seed(seed)
        self._benches: dict[int, Bench] = {}

    def bench(self, preferred_dim: int) -> Bench:
        dim = preferred_dim if self.target is None else self.target.dim
        if dim not in self._benches:
            V = cosine_example(self.epsilon, dim) if self.target is None else self.target
            self._benches[dim] = Bench(V, self.full, self.seed)
        return self._benches[dim]

    def benches(self, *preferred_dims: int) -> list[Bench]:
        return list(dict.fromkeys(map(self.bench, preferred_dims)))

    def count(self, quick: int) -> int:
        """A number of repetitions."""
        return 8 * quick if self.full else quick

    def rng(self) -> np.random.Generator:
        """A fresh generator, so that a claim's draws do not depend on which others are run."""
        return np.random.default_rng(self.seed)
