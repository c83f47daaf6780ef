"""What drives a flow. Several flows may be one state: they share steps, along its last axis."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._geometry import State, expectations_at, velocity
from .._inputs import as_array
from .._kernels import AbstractKernel, BilinearKernel, as_kernel
from .._potentials.base import AbstractPotential, Expectations, as_potential
from .._potentials.estimators import AbstractEstimator, OnCloud
from .._results import RESULTS, InputError, first_failure, raise_if_known, require

States = Float[Array, "d d+1 *members"]


class System(eqx.Module):
    """A target, and how particles move on it. Without a `step_size`, time is continuous.

    An `estimator` needs each member's standardised points, `shapes`. A member that is `exact` is a
    mean field, and ignores its own.
    """

    potential: AbstractPotential
    kernel: AbstractKernel = BilinearKernel()
    estimator: AbstractEstimator | None = None
    step_size: Float[Array, ""] | None = None
    shapes: Float[Array, "N d *members"] | None = None
    exact: Bool[Array, " *members"] | None = None

    @property
    def source(self) -> AbstractPotential:
        """What gives one member its m and Γ."""
        if self.estimator is None or self.shapes is None:
            return self.potential
        return OnCloud(self.potential, self.estimator, self.shapes, self.exact)

    def expectations(self, state: State) -> Expectations:
        return expectations_at(self.source, state)

    def velocity(self, state: State) -> State:
        return velocity(self.source, self.kernel, state)

    def on(self, potential: AbstractPotential) -> System:
        return dataclasses.replace(self, potential=potential)

    def at_level(self, level: Int[Array, ""]) -> System:
        return self.on(self.potential.at_level(level))

    def carrying(self, shapes: Float[Array, "K N d"], after_mean_field: bool) -> System:
        """The system of K clouds, which may follow a mean field."""
        if self.estimator is None:
            return self
        exact = jnp.arange(len(shapes) + 1) == 0 if after_mean_field else None
        shapes = jnp.concatenate([shapes[:1], shapes]) if after_mean_field else shapes
        return dataclasses.replace(self, shapes=jnp.moveaxis(shapes, 0, -1), exact=exact)

    def _with_members(self, own: tuple) -> System:
        return dataclasses.replace(self, shapes=own[0], exact=own[1])

    def with_first_repeated(self) -> System:
        """The system with one more member, last, which is driven as the first is."""
        own = self.shapes, self.exact
        return self._with_members(jax.tree.map(lambda x: jnp.append(x, x[..., :1], -1), own))

    def over_members[T](self, function: Callable[..., T], states: States, *more: object) -> T:
        """`function(system, state, *more)` for each member, if `states` has an axis of them."""
        if states.ndim == 2:
            return function(self, states, *more)

        def one(own: tuple, *arguments: object) -> T:
            return function(self._with_members(own), *arguments)

        arguments = (self.shapes, self.exact), states, *more
        if states.shape[-1] == 1:
            only = jax.tree.map(lambda x: x[..., 0], arguments)
            return jax.tree.map(lambda x: x[..., None], one(*only))
        return jax.vmap(one, in_axes=-1, out_axes=-1)(*arguments)

    def check(self) -> RESULTS:
        """Whether the parameters make sense. Traced ones have not been checked yet."""
        return first_failure(
            self.potential.check(), self.kernel.check(), check_step(self.step_size)
        )


def check_step(step_size: Float[Array, ""] | None) -> RESULTS:
    """Whether Euler's method can take this step, if there is one."""
    if step_size is None:
        return RESULTS.successful
    return require((step_size > 0) & (step_size < jnp.inf), RESULTS.bad_step_size)


def as_system(V: object, kernel: object, estimator: object, step_size: object) -> System:
    """The arguments that every flow takes, checked."""
    if not isinstance(estimator, AbstractEstimator | None):
        raise InputError(
            f"`estimator` must be one such as gs.GradientEstimator(), not {estimator!r}."
        )
    step = None if step_size is None else as_array(step_size, "step_size")
    if isinstance(step, Tracer):
        step = eqxi.nondifferentiable(step, msg="`step_size` has no derivative.")
    elif step is not None:
        raise_if_known(check_step(step))
    return System(as_potential(V), as_kernel(kernel), estimator, step)


def system_of(args: object) -> System:
    """The system that diffrax's `args` stand for."""
    if isinstance(args, System):
        return args
    potential, kernel = args if isinstance(args, tuple) else (args, None)
    return as_system(potential, kernel, None, None)


def vector_field(t: ArrayLike, y: States, args: object) -> States:
    """The flow in diffrax's convention: y is [B | μ], (d, d + 1), and args is V or (V, kernel).

    >>> gs.vector_field(0.0, jnp.array([[2.0, 1.0]]), gs.Quadratic([0.0], [[1.0]])).tolist()
    [[-8.0, -5.0]]
    """
    return _velocities(system_of(args), y)


@eqx.filter_jit
def _velocities(system: System, states: States) -> States:
    return system.over_members(System.velocity, states)
