"""The constants that come from Df at single points: ϱ and ℓ_R."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .._compile import light_jit
from .._linalg import symmetrise
from .._operators import from_flat, to_flat
from .landscape import Landscape, Scalar
from .search import POOL, Parameters, crossing, maximise, with_gradient
from .sublevel import rotation


@light_jit
def contraction_radius(land: Landscape, key: PRNGKeyArray) -> tuple[Scalar, tuple]:
    """ϱ, and the moments of the nearest point to q* at which (5.3) fails or A turns singular."""
    whiten = jnp.linalg.inv(jnp.linalg.cholesky(land.root))

    def offset(x: Parameters, log_radius: Scalar) -> Parameters:
        return land.inverse_metric @ x * jnp.exp(log_radius) / jnp.linalg.norm(x)

    def excess(x: Parameters, log_radius: Scalar) -> Scalar:
        step = offset(x, log_radius)
        # At 1, A has all but lost rank.
        shrinkage = -1.0001 * jnp.linalg.eigvalsh(whiten @ from_flat(step)[1] @ whiten.T)[0]
        jacobian = land.jacobian(land.centre + step / jnp.maximum(shrinkage, 1))
        growth = jnp.linalg.eigvalsh(symmetrise(land.metric @ jacobian @ land.inverse_metric))[-1]
        margin = (growth + land.kappa / 2) / (land.slowest_rate - land.kappa / 2)
        return jnp.maximum(margin, shrinkage - 1)

    def nearness(x: Parameters) -> tuple[Scalar, tuple]:
        log_radius = crossing(excess, x, jnp.array(-1.5), 1e-6)
        mean, A = from_flat(land.centre + offset(x, log_radius))
        return -log_radius, (mean, A @ A)

    pool = jax.random.normal(key, (POOL, len(land.centre)))
    value, point = maximise(with_gradient(nearness), pool)
    return jnp.exp(-value), point


@light_jit
def lipschitz_constant(
    land: Landscape, M: Scalar, log_a: Scalar, b: Scalar, key: PRNGKeyArray
) -> tuple[Scalar, tuple]:
    """ℓ_R, the sup of ‖Df‖ over the box |μ| ≤ M, aI ≤ A ≤ bI, and the moments that attain it."""
    d = land.dim
    # As A loses rank, Df grows only as the kernel's weight does, long before rounding sets in.
    a = jnp.maximum(jnp.exp(log_a), (1e-7 if land.exact else 1e-4) * b)
    beyond = land.kernel.singularity(a) * (jnp.log(a) - log_a)

    def size(x: Parameters) -> tuple[Scalar, tuple]:
        mean = M * jnp.sin(x[-1]) * x[:d] / jnp.linalg.norm(x[:d])
        axes, shares = rotation(x[2 * d : -1]), jnp.sin(x[d : 2 * d]) ** 2
        # A weight may put a sharp peak at the narrow end.
        widths = a * (b / a) ** shares if land.kernel.weighted else a + (b - a) * shares
        A = (axes * widths[None, :]) @ axes.T
        return jnp.log(jnp.linalg.svdvals(land.jacobian(to_flat(mean, A)))[0]), (mean, A @ A)

    pool = jax.random.normal(key, (POOL, d**2 + 2 * d + 1))
    # Most starts lie near the box's outer corners.
    pool = pool.at[:, -1].set(jnp.pi / 2 + pool[:, -1] / 3).at[:, d : 2 * d].add(jnp.pi / 2)
    value, point = maximise(with_gradient(size), pool)
    return jnp.exp(value + beyond), point
