"""Randomly shifted lattice rules for N(0, I), made on the device a chunk at a time.

Point k is Φ⁻¹({k z / n + shift}). The objective is piecewise linear, and on it a good lattice has a
third of the error of scrambled Sobol points in two or three dimensions, and the same in ten.

A point may be widened to a square of side² points: a small lattice on the even axes, times one on
the odd axes. A score at any of them is the sum of two numbers, whatever the dimension.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy import fft, special

from .._control import if_any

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


def _wrapped(x: Float[Array, "*s"]) -> Int[Array, "*s"]:
    """x mod 1, in units of 2⁻³², so that sums wrap by themselves."""
    # Adding 1.5 × 2²⁰ leaves those 32 bits lowest. XLA's own conversion does not vectorise.
    return lax.bitcast_convert_type(x - jnp.floor(x) + 1.5 * 2**20, jnp.int64).astype(jnp.int32)


@functools.cache
def _quantile_polynomial() -> np.ndarray:
    """Φ⁻¹((1 + u) / 2) / u, to 1e-7, in t = 0.6 √(2 - log(1 - u²)) - 1.7."""

    def ratio(t: np.ndarray) -> np.ndarray:
        u = np.sqrt(-np.expm1(2 - ((t + 1.7) / 0.6) ** 2))
        return math.sqrt(2) * special.erfinv(u) / u

    fitted = np.polynomial.Chebyshev.interpolate(ratio, 13, (0.6 * 2**0.5 - 1.7, 0.8))
    return fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(np.float32)


def _normal_quantile(x: Int[Array, "*s"]) -> Float[Array, "*s"]:
    """Φ⁻¹(½ + x / 2³²) in float32, which reaches 5.3 sd. It is twice as fast as XLA's erf⁻¹."""
    u = x.astype(jnp.float32) * ((1 - 2.0**-23) / 2**31)
    t = 0.6 * jnp.sqrt(2 - jnp.log((1 - u) * (1 + u))) - 1.7
    return u * functools.reduce(lambda total, c: total * t + c, _quantile_polynomial())


class Lattice(NamedTuple):
    """One rule under several independent shifts. Past the largest rule, it repeats under more."""

    chunks: Int[Array, ""]
    period: Int[Array, ""]
    size: Int[Array, ""]
    generator: Float[Array, " d"]
    lap: Float[Array, " d"]  # the further shift of each repeat
    first: Int[Array, "d side m"]  # the first chunk, in units of 2⁻³²

    @property
    def groups(self) -> int:
        return self.first[0].size * self.first.shape[1] // CHUNK

    def chunk(
        self, index: Int[Array, ""], sd: float = 1.0
    ) -> tuple[Float[Array, "d side m"], Array]:
        """In float32, the sides of each group's squares in turn, and which are not padding."""
        squares = self.first.shape[2] // self.groups
        laps, k = lax.div(index, self.period), lax.rem(index, self.period) * squares
        moved = self.first + _wrapped(laps * self.lap + k * self.generator)[:, None, None]
        real = k + jnp.arange(squares) < self.size
        return sd * _normal_quantile(moved), jnp.tile(real, self.groups)

    def first_chunk(self, sd: float) -> tuple[Float[Array, "d side m"], Array]:
        """Within a branch: XLA would fuse it with the making of the rule, and vectorise neither."""
        blank = jnp.zeros(self.first.shape, jnp.float32), jnp.zeros(self.first.shape[2], bool)
        return if_any(self.chunks > 0, lambda: self.chunk(jnp.zeros((), int), sd), lambda: blank)


def lattice(least: Int[Array, ""] | int, shifts: Float[Array, "d 1+groups"], side: int) -> Lattice:
    """The smallest rule of at least `least` chunks, of 1, 2, ..., 8, 10, 12, ...

    The first of the uniform `shifts` is that between repeats.
    """
    dim = len(shifts)
    counts = np.unique([m << k for m in range(1, 8) for k in range(8 if dim <= 12 else 5)])
    if isinstance(least, int):
        counts = counts[None, np.sum(counts[:-1] < least)]
    primes = [_prime_below(CHUNK // side**2 * int(count)) for count in counts]
    generators = np.array([_generator(prime, dim, side) for prime in primes])
    level = jnp.sum(counts[:-1] < least)
    period, size, generator = (jnp.asarray(x)[level] for x in (counts, primes, generators))
    strides = generator[:, None, None] * np.arange(CHUNK // side**2)[None, None, :]
    places = (strides + _offsets(dim, side)[:, :, None])[:, :, None, :] + shifts[:, None, 1:, None]
    first = _wrapped(places).reshape(dim, side, -1)
    return Lattice(-(-least // period) * period, period, size, generator, shifts[:, 0], first)
