"""Randomly shifted lattice rules for N(0, I), made on the device a chunk at a time.

Point k is Φ⁻¹({k z / n + shift}). The objective is piecewise linear, and on it a good lattice has a
third of the error of scrambled Sobol points in two or three dimensions, and the same in ten.

A point may be widened to a square of side² points: a small lattice on the even axes, times one on
the odd axes. A score at any of them is the sum of two numbers, whatever the dimension.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy import fft

CHUNK = 256


@functools.cache
def _prime_below(n: int) -> int:
    return next(p for p in range(n, 1, -1) if np.all(p % np.arange(2, math.isqrt(p) + 1)))


def _cyclic_order(prime: int) -> np.ndarray:
    """1, g, g², ... mod `prime`, for a g that reaches every residue."""
    for g in range(2, prime):
        powers = np.ones(1, np.int64)
        while len(powers) < prime - 1:
            powers = np.append(powers, powers * pow(g, len(powers), prime) % prime)
        if np.count_nonzero(powers[: prime - 1] == 1) == 1:
            return powers[: prime - 1]
    raise AssertionError(f"{prime} is not an odd prime")


def _kernel(x: np.ndarray, dim: int) -> np.ndarray:
    """That of a weighted Korobov space, along one axis."""
    return 1 + min(0.2, 1.5 / dim) * 2 * np.pi**2 * (x % 1 * (x % 1 - 1) + 1 / 6)


@functools.cache
def _offsets(dim: int, side: int) -> np.ndarray:
    """(d, side): a small lattice on the even axes, and one on the odd axes."""
    units = np.arange(1, max(side // 2, 2), 2)
    return units[np.arange(dim) // 2 % len(units), None] * np.arange(side) % side / side


@functools.cache
def _generator(prime: int, dim: int, side: int) -> np.ndarray:
    """z / n, one component at a time, each of least worst-case error.

    In the order of a primitive root, the errors of all candidates are one circular correlation.
    The kernel is even, so half of the cycle is enough.
    """
    x, half = _cyclic_order(prime) / prime, prime // 2
    size, chosen = fft.next_fast_len(len(x), real=True), []
    products = np.ones((2, side, half))

    @functools.cache
    def kernel(offsets: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        values = _kernel(x[None, :] + np.array(offsets)[:, None], dim)
        return values, np.fft.rfft(values, size)

    for axis, offsets in enumerate(_offsets(dim, side)):
        values, spectrum = kernel(tuple(offsets))
        product = products[axis % 2] * products[1 - axis % 2].mean(axis=0)
        errors = np.fft.irfft(np.sum(spectrum * np.fft.rfft(product, size).conj(), axis=0), size)
        errors = errors[:half] / product.sum()
        errors[chosen if len(chosen) < half else []] = np.inf
        # Candidates tie in pairs; rounding the errors keeps the choice off the FFT's last bits.
        chosen.append(int(np.argmin(np.round(errors, 12))) if chosen else 0)
        products[axis % 2] *= values[:, chosen[-1] : chosen[-1] + half]
    return x[chosen]


class Lattice(NamedTuple):
    """One rule under several independent shifts. Past the largest rule, it repeats under more."""

    chunks: Int[Array, ""]
    period: Int[Array, ""]
    size: Int[Array, ""]
    generator: Float[Array, " d"]
    offsets: Float[Array, "d side"]
    shifts: Float[Array, "2 d groups"]

    def chunk(
        self, index: Int[Array, ""], sd: float = 1.0
    ) -> tuple[Float[Array, "d side m"], Array]:
        """In float32, the sides of each group's squares in turn, and which are not padding."""
        dim, side = self.offsets.shape
        squares = CHUNK // side**2
        lap, k = lax.div(index, self.period), lax.rem(index, self.period) * squares
        k = (k + jnp.arange(squares)).astype(float)
        shift = self.shifts[0] + lap.astype(float) * self.shifts[1]
        x = shift[:, :, None] + self.generator[:, None, None] * k[None, None, :]
        x = x.reshape(dim, 1, -1) + self.offsets[:, :, None]
        # erf⁻¹ is six times cheaper in float32, which reaches 5.3 sd.
        uniform = (2 * (x - jnp.floor(x)) - 1).astype(jnp.float32) * (1 - 2.0**-23)
        points = sd * math.sqrt(2) * lax.erf_inv(uniform)
        return points, jnp.tile(k < self.size.astype(float), shift.shape[1])


def square_points(sides: Float[Array, "d side m"]) -> Float[Array, "d side²m"]:
    """Every point of the squares: its even axes from one place on a side, its odd from another."""
    dim, side, _ = sides.shape
    if side == 1:
        return sides[:, 0]
    even = (np.arange(dim) % 2 == 0)[:, None, None, None]
    return jnp.where(even, sides[:, :, None], sides[:, None]).reshape(dim, -1)


def draw_shifts(key: PRNGKeyArray, dim: int, groups: int) -> Float[Array, "2 d groups"]:
    """Independent shifts of a lattice."""
    return jax.random.uniform(key, (2, dim, groups))


def lattice(least: Int[Array, ""] | int, shifts: Float[Array, "2 d groups"], side: int) -> Lattice:
    """The smallest rule of at least `least` chunks, of 1, 2, ..., 8, 10, 12, ..."""
    dim = shifts.shape[1]
    counts = np.unique([m << k for m in range(1, 8) for k in range(8 if dim <= 12 else 5)])
    if isinstance(least, int):
        counts = counts[None, np.sum(counts[:-1] < least)]
    primes = [_prime_below(CHUNK // side**2 * int(count)) for count in counts]
    generators = np.array([_generator(prime, dim, side) for prime in primes])
    level = jnp.sum(counts[:-1] < least)
    period, size, generator = (jnp.asarray(x)[level] for x in (counts, primes, generators))
    offsets = jnp.asarray(_offsets(dim, side))
    return Lattice(-(-least // period) * period, period, size, generator, offsets, shifts)
