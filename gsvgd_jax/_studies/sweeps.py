"""A sweep: one study for each value of a parameter, along a further dimension of the dataset."""

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._inputs import as_array
from .._kernels import AbstractKernel
from .._potentials.base import AbstractPotential
from .._results import InputError
from .summary import with_summary
from .table import Table

if TYPE_CHECKING:
    import xarray as xr


def _with_one_structure(function: Callable, first: float) -> Callable:
    """`function`, or if each of its results is new code, such as a closure, its traced form.

    There the value is data, so that no value needs its own compilation.
    """
    one, other = (jax.tree.structure(function(jnp.asarray(first))) for _ in range(2))
    if one != other:
        # A function that reads its value in Python has to stay as it is.
        with contextlib.suppress(TypeError, InputError):
            traced = eqx.filter_jit(lambda value: function(value))
            traced(jnp.asarray(first))
            return traced
    return function


class Sweep(NamedTuple):
    """The parameter's name and its increasing values. A plain study has no name, and one value."""

    name: str | None
    values: list[float]

    def bind(self, *given: Any) -> Callable[[float], list]:
        """From a value to the arguments `given`, of which some are functions of it."""
        if self.name is None:
            return lambda _: list(given)
        varying = {
            k: _with_one_structure(x, self.values[0])
            for k, x in enumerate(given)
            if callable(x) and not isinstance(x, AbstractPotential | AbstractKernel)
        }
        if not varying:
            raise InputError(
                "To sweep, give `V`, `rho0`, `design`, `kernel` or `step_size` as a function of "
                f"{self.name}."
            )
        return lambda value: [
            varying[k](jnp.asarray(value)) if k in varying else x for k, x in enumerate(given)
        ]

    def folders(self, root: Path) -> list[Path]:
        """Where each value's study is stored."""
        return [root if self.name is None else root / f"{self.name}={x!r}" for x in self.values]

    def join(self, tables: list[Table], attrs: list[dict]) -> "xr.Dataset":
        """The dataset of the whole study, with its summary."""
        import xarray as xr

        parts = [with_summary(t.to_dataset(a)) for t, a in zip(tables, attrs, strict=True)]
        if self.name is None:
            return parts[0]
        along = xr.DataArray(self.values, dims=self.name, name=self.name)
        data = xr.concat(parts, along, data_vars="all", combine_attrs="drop_conflicts")
        return data.assign_attrs(sweep=self.name)


NO_SWEEP = Sweep(None, [math.nan])


def as_sweep(sweep: object) -> Sweep:
    """The argument of `study`, checked."""
    if sweep is None:
        return NO_SWEEP
    if not isinstance(sweep, Mapping) or len(sweep) != 1:
        raise InputError('`sweep` must name one parameter, as in {"epsilon": [0.0, 0.1]}.')
    [(name, given)] = sweep.items()
    blank = with_summary(Table([2], 1).to_dataset({"dim": 1}))
    if not (isinstance(name, str) and name.isidentifier()) or name in blank.variables:
        raise InputError(
            f"A swept parameter needs a Python name that the dataset does not use, not {name!r}."
        )
    values = np.sort(np.asarray(as_array(given, name, "values"))) + 0.0
    if len(values) == 0 or not np.isfinite(values).all() or (np.diff(values) == 0).any():
        raise InputError(f"The values of {name} must be finite and distinct, and at least one.")
    return Sweep(name, values.tolist())


def parts_of(data: "xr.Dataset") -> list[tuple[str, "xr.Dataset"]]:
    """Each study in `data`, with a label such as "epsilon = 0.1"; a plain study's is empty."""
    if (name := data.attrs.get("sweep")) not in data.dims:
        return [("", data)]
    return [(f"{name} = {x:.12g}", data.sel({name: x})) for x in data[name].to_numpy()]
