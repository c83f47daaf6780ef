"""Randomly shifted lattice rules for N(0, I), made on the device a chunk at a time.

A rule is a prime number n of squares. Square k starts at {k z / n + shift}, and its points are a
small lattice on the even axes, times one on the odd axes. So a score at any of them is the sum of
two numbers, whatever the dimension. Together the squares are again a lattice, and are about as
accurate as the best plain one of as many points.

Coordinates are in units of 2⁻³², so that their sums wrap by themselves.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32
from scipy import fft, special

from .._control import staged

# A chunk has SQUARES squares of SIDE² points for each of two independent shifts.
SIDE, SQUARES = 16, 16
CHUNK = 2 * SQUARES * SIDE**2

Seed = UInt32[Array, " d"]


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


def _kernel(x: np.ndarray, dim: int, prime: int) -> np.ndarray:
    """Along one axis, that of a weighted Korobov space.

    In a few dimensions a narrow bump is added. It keeps the lattice from aliasing any low
    frequency, however oblique, as the kinks between cells lie in every direction.
    """
    x, reach = (x + 0.5) % 1 - 0.5, 0.35 * (SIDE**2 * prime) ** (1 / dim)
    kernel = 1 + min(0.5, 6 / dim**1.4) * 2 * np.pi**2 * (x**2 - abs(x) + 1 / 6)
    if dim > 5:
        return kernel
    bump = reach * math.sqrt(2 * np.pi) * np.exp(-2 * (np.pi * reach * x) ** 2) - 1
    return kernel + 3 ** (3 / dim) / (2 * reach**2) * bump


def _offsets(dim: int) -> np.ndarray:
    """(d, side): a small lattice on the even axes, and one on the odd axes."""
    units = np.array([1, 7, 3, 5])[np.arange(dim) // 2 % 4]
    return units[:, None] * np.arange(SIDE) % SIDE / SIDE


@functools.cache
def _generator(prime: int, dim: int) -> np.ndarray:
    """z / n, one component at a time, each of least worst-case error.

    In the order of a primitive root, the errors of all candidates are one circular correlation.
    The kernel is even, so half of the cycle is enough.
    """
    x, half = _cyclic_order(prime) / prime, prime // 2
    size, chosen = fft.next_fast_len(len(x), real=True), []
    products = np.ones((2, SIDE, half))

    @functools.cache
    def kernel(offsets: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        values = _kernel(x[None, :] + np.array(offsets)[:, None], dim, prime)
        return values, np.fft.rfft(values, size)

    for axis, offsets in enumerate(_offsets(dim)):
        values, spectrum = kernel(tuple(offsets))
        product = products[axis % 2] * products[1 - axis % 2].mean(axis=0)
        errors = np.fft.irfft(np.sum(spectrum * np.fft.rfft(product, size).conj(), axis=0), size)
        errors = errors[:half] / product.sum()
        errors[chosen if len(chosen) < half else []] = np.inf
        # Candidates tie in pairs; rounding the errors keeps the choice off the FFT's last bits.
        chosen.append(int(np.argmin(np.round(errors, 12))) if chosen else 0)
        products[axis % 2] *= values[:, chosen[-1] : chosen[-1] + half]
    return x[chosen]


def _wrapped(x: np.ndarray) -> np.ndarray:
    return np.round(x % 1 * 2**32).astype(np.int64).astype(np.int32)


def seed_from(key: PRNGKeyArray, dim: int) -> Seed:
    """A seed for each axis, at a fraction of the cost of `jax.random.bits`."""
    seed = jnp.arange(dim, dtype=jnp.uint32)
    for word in jax.random.key_data(key):
        seed = reseed(reseed(seed, 0) ^ word, 0)
    return seed


def reseed(seed: Seed, index: Int[Array, "..."] | int) -> Seed:
    """The `index`th of a family of unrelated seeds. It compiles far faster than `fold_in`."""
    x = seed + jnp.asarray(index + 1).astype(seed.dtype) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 15)) * np.uint32(multiplier)
    return x ^ (x >> 15)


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


def across(even: Array, odd: Array) -> tuple[Array, Array]:
    """What depends on one side only, (..., side, m), at each point: (..., side, side, m)."""
    *lead, along, last = range(even.ndim)
    shape = *even.shape[:-1], *odd.shape[-2:]
    return (
        lax.broadcast_in_dim(even, shape, (*lead, along, last + 1)),
        lax.broadcast_in_dim(odd, shape, (*lead, along + 1, last + 1)),
    )


def points_of(sides: Float[Array, "d side m"]) -> Float[Array, "d side side m"]:
    """Every point of the squares."""
    return jnp.where((np.arange(len(sides)) % 2 == 0)[:, None, None, None], *across(sides, sides))


class Lattice(NamedTuple):
    """One rule under two independent shifts. Past the largest rule, it repeats under more."""

    chunks: Int[Array, ""]
    period: Int[Array, ""]
    size: Int[Array, ""]
    generator: Int[Array, " d"]
    seed: Seed

    def _corners(self, shift: Int[Array, " m"], k: Int[Array, " m"]) -> tuple[Array, Array]:
        """Where square k starts under each shift, and the signs of its axes, (d, m) each."""
        shifts = reseed(self.seed[:, None], shift[None, :]).astype(jnp.int32)
        # A lattice does badly on a few faces, which random reflections make it unlikely to meet.
        return shifts + self.generator[:, None] * k[None, :], 2 * (shifts & 1) - 1

    def _squares(self, index: Int[Array, ""]) -> tuple[Array, Array, Array]:
        """Each square of a chunk: its shift, its place in the rule, and whether it is real."""
        laps, place = lax.div(index, self.period), lax.rem(index, self.period)
        second, own = np.divmod(np.arange(2 * SQUARES, dtype=np.int32), SQUARES)
        k = place.astype(jnp.int32) * SQUARES + own
        return 2 * laps.astype(jnp.int32) + second, k, (k < self.size) & (index < self.chunks)

    def chunk(self, index: Int[Array, ""]) -> tuple[Float[Array, "d side m"], Bool[Array, " m"]]:
        """In float32, the sides of each shift's squares in turn, and which are not padding."""
        shift, k, real = self._squares(index)
        corners, signs = self._corners(shift, k)
        offsets = _wrapped(_offsets(len(corners)))
        cube = staged(lambda: (corners[:, None, :] + offsets[:, :, None]) * signs[:, None, :])
        return staged(lambda: _normal_quantile(cube)), real

    def labels(self, index: Int[Array, ""]) -> UInt32[Array, " m"]:
        """A number for each square of a chunk. A point's adds its place in the square, 0 to 255.

        Its 32 bits hold 1,023 shifts. Later squares have none, and get 0.
        """
        shift, k, _ = self._squares(index)
        return (((shift + 1) << 14 | k) * (shift < 1023) << 8).astype(jnp.uint32)

    def points(self, labels: UInt32[Array, " m"]) -> Float[Array, "d m"]:
        """The points with these labels."""

        def cube() -> Array:
            fields = (labels >> 22) - 1, labels >> 8 & 2**14 - 1, labels >> 4 & 15, labels & 15
            shift, k, even, odd = (x.astype(jnp.int32)[None, :] for x in fields)
            corners, signs = self._corners(shift[0], k[0])
            axes = np.arange(len(corners), dtype=np.int32)[:, None] % 2
            steps = _wrapped(_offsets(len(corners))[:, 1:2])
            return (corners + steps * (even + axes * (odd - even))) * signs

        found = staged(cube)
        return staged(lambda: _normal_quantile(found))


def lattice(least: Int[Array, ""], seed: Seed) -> Lattice:
    """The smallest rule of at least `least` chunks, of 1, 2, ..., 8, 10, 12, ..."""
    dim = len(seed)
    counts = np.unique([m << k for m in range(1, 8) for k in range(7 if dim <= 12 else 4)])
    primes = [_prime_below(SQUARES * int(count)) for count in counts]
    generators = _wrapped(np.array([_generator(prime, dim) for prime in primes]))
    level = jnp.sum(counts[:-1] < least)
    period, size, generator = (jnp.asarray(x)[level] for x in (counts, primes, generators))
    return Lattice(-(-least // period) * period, period, size, generator, seed)
