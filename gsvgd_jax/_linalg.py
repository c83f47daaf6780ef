"""Small dense linear algebra, with derivative rules that survive repeated eigenvalues."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Matrix = Float[Array, "d d"]

# Up to this inner size a sum of broadcasts beats a matrix product: XLA fuses it with its
# neighbours, and vectorises it over a batch.
_UNROLLED = 3


def sum_rows(a: Float[Array, "k *s"]) -> Float[Array, "*s"]:
    """a.sum(axis=0), unrolled: XLA neither fuses nor vectorises a reduction over a short axis."""
    return sum(a[1:], start=a[0])


def matmul(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> Float[Array, "m n"]:
    """a @ b."""
    if not 0 < a.shape[1] <= _UNROLLED:
        return a @ b
    terms = [a[:, k, None] * b[None, k, :] for k in range(a.shape[1])]
    return sum(terms[1:], start=terms[0])


def matvec(a: Float[Array, "m k"], x: Float[Array, " k"]) -> Float[Array, " m"]:
    """a @ x."""
    return matmul(a, x[:, None])[:, 0]


def symmetrise(a: Matrix) -> Matrix:
    """(a + aᵀ) / 2."""
    return (a + a.T) / 2


def inverse(a: Matrix) -> Matrix:
    """a⁻¹, without a library call for each member of a batch when d ≤ 2."""
    if len(a) == 1:
        return 1 / a
    if len(a) == 2:
        return jnp.array([[a[1, 1], -a[0, 1]], [-a[1, 0], a[0, 0]]]) / determinant(a)
    return jnp.linalg.inv(a)


def determinant(a: Matrix) -> Float[Array, ""]:
    """det a, likewise."""
    if len(a) == 1:
        return a[0, 0]
    return a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0] if len(a) == 2 else jnp.linalg.det(a)


def nuclear_norm(a: Matrix) -> Float[Array, ""]:
    """The sum of a's singular values."""
    if len(a) == 1:
        return jnp.abs(a[0, 0])
    if len(a) == 2:
        return jnp.sqrt(jnp.sum(a**2) + 2 * jnp.abs(determinant(a)))
    return jnp.sum(jnp.linalg.svdvals(a))


def solve_sylvester(a: Matrix, rhs: Matrix) -> Matrix:
    """The X with aX + Xa = rhs, for symmetric positive definite a."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(a))

    def solve(_: object, b: Matrix) -> Matrix:
        rotated = vectors.T @ b @ vectors
        return vectors @ (rotated / (values[:, None] + values[None, :])) @ vectors.T

    return lax.custom_linear_solve(lambda x: a @ x + x @ a, rhs, solve, symmetric=True)


@jax.custom_jvp
def spd_root(a: Matrix) -> Matrix:
    """The symmetric square root of a symmetric positive definite matrix."""
    if len(a) == 1:
        return jnp.sqrt(a)
    values, vectors = jnp.linalg.eigh(a)
    return (vectors * jnp.sqrt(jnp.maximum(values, 0))[None, :]) @ vectors.T


@spd_root.defjvp
def _spd_root_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    root = spd_root(primals[0])
    return root, solve_sylvester(root, symmetrise(tangents[0]))
