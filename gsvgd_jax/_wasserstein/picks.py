"""A few of each cell's points, picked at random while a pass goes by.

Each point's label is scrambled into a ticket and a slot, and a cell's slot keeps the highest ticket
that it is shown. The scramble can be undone, so a ticket gives its point back.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from .._control import IN_BOUNDS, staged
from .lattice import SIDE, Lattice, across

Tickets = UInt32[Array, "slots N"]
PerPick = Float[Array, "slots N"]
Owners = Int[Array, "slots N"]

# About `_OFFERED` points are enough to fill so many slots.
_SLOTS, _OFFERED = 18, 96
_FIRST, _SECOND = 0x9E3779B9, 0x85EBCA6B


class Picks(NamedTuple):
    """Points of each cell, and the part of it that each stands for: none, in an empty slot."""

    z: Float[Array, "d slots N"]
    parts: PerPick


def no_tickets(count: int, dim: int) -> Tickets:
    """A small cloud gets more slots, since its Hessian's errors average out less."""
    most = 26 if dim <= 3 else 36
    return jnp.zeros((min(max(64 * most // count, _SLOTS), most), count), jnp.uint32)


def offer(
    tickets: Tickets,
    squares: UInt32[Array, " m"],
    cells: Int[Array, "side side m"],
    chances: tuple[Float[Array, "side m"], Float[Array, "side m"]],
    per_site: int,
) -> Tickets:
    """The tickets after a chunk. A point enters with the product of its two sides' `chances`.

    `squares` are the squares' labels. The second shift's `cells` are numbered from N. A pass with
    many points `per_site` need not show them all.
    """
    slots, count = tickets.shape
    stride = min(max(per_site * _SLOTS // (_OFFERED * slots), 1), SIDE // 2)
    places = np.arange(SIDE**2, dtype=np.uint32).reshape(SIDE, SIDE, 1)[:, ::stride]
    cells, odd = cells[:, ::stride], chances[1][::stride]
    even = 2**16 * chances[0] * (squares != 0)[None, :]

    def scramble() -> tuple[Array, Array]:
        x = (squares[None, None, :] | places) * np.uint32(_FIRST)
        low, high = ((x ^ (x >> 16)) & 0xFFFF).astype(jnp.int32), (x >> 16).astype(jnp.int32)
        owner = cells - count * (cells >= count)
        enters = high.astype(even.dtype) < jnp.multiply(*across(even, odd))
        return (low * slots >> 16) * count + owner, (x ^ (x >> 16)) * np.uint32(_SECOND) * enters

    where, shown = (x.ravel() for x in staged(scramble))
    return tickets.ravel().at[where].max(shown, **IN_BOUNDS).reshape(slots, count)


def redeem(
    tickets: Tickets, rule: Lattice
) -> tuple[Float[Array, "d slots N"], Bool[Array, "slots N"]]:
    """Each slot's point, and whether it has one."""
    x = tickets * np.uint32(pow(_SECOND, -1, 2**32))
    labels = staged(lambda: (x ^ (x >> 16)) * np.uint32(pow(_FIRST, -1, 2**32)))
    return rule.points(labels.ravel()).reshape(-1, *tickets.shape), tickets != 0
