"""A map from noise for a scalar family that is known only by its quantile or its distribution function."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxis.distributions.foreign.law import Law, Slot
from jaxis.distributions.foreign.support import Support
from jaxis.points.transforms import uniform_from_tail
from jaxis.staging.staged import Staged, stage

Curve = Callable[[Array], Array]


def by_inversion(
    slot: Slot, support: Support, quantile: Curve | None, cdf: Curve | None, survival: Curve | None = None
) -> Law:
    """The law from whichever of these the library implements, and without a map if it has none."""
    if support.discrete is not False:
        return Law(support)
    if (exact := _implemented(quantile, slot)) is not None:
        return slot.fill(support, lambda noise: exact(uniform_from_tail(noise.tail.astype(slot.dtype))))
    if (below := _implemented(cdf, slot)) is None:
        return Law(support)
    above, bounds = _implemented(survival, slot), support.bounds or (-math.inf, math.inf)
    law = slot.fill(support, lambda noise: _invert(below, above, noise.tail.astype(slot.dtype), *bounds))
    return law._replace(slow=True)


def _implemented(method: Curve | None, slot: Slot) -> Staged | None:
    try:
        return None if method is None else stage(method, "The distribution function", slot.like)
    except (NotImplementedError, ImportError):
        return None


@jax.jit
def _invert(cdf: Staged, survival: Staged | None, tail: Array, low: Any, high: Any) -> Array:
    """The quantile at a signed tail probability, with derivatives by the implicit function theorem."""
    limits = jnp.finfo(tail.dtype)

    def excess(x: Array) -> Array:
        below = cdf(x)
        return jnp.where(tail > 0, below - tail, -tail - (1 - below if survival is None else survival(x)))

    def solve(function: Curve, _: Array) -> Array:
        # Squares of the points must stay finite inside the library's formulas.
        far = math.sqrt(limits.max) / 1e3
        ends = [
            jnp.broadcast_to(jnp.clip(end, -far, far).astype(tail.dtype), tail.shape) for end in (low, high)
        ]
        # A computed distribution function may stop short of 0 or 1. The search then ends where it levels off.
        shortfall = jnp.nan_to_num(jnp.maximum(function(ends[0]), 0) + jnp.minimum(function(ends[1]), 0))

        def halve(_: Array, ranks: tuple[Array, Array]) -> tuple[Array, Array]:
            first, last = ranks
            middle = (first >> 1) + (last >> 1) + (first & last & 1)
            x = _unrank(middle, tail.dtype)
            gap = function(x) - shortfall
            right = jnp.where(jnp.isnan(gap), x < 0, jnp.where(tail > 0, gap <= 0, gap < 0))
            return jnp.where(right, middle, first), jnp.where(right, last, middle)

        # Halving the floats' ranks, not their values, ends at adjacent floats whatever the scale is.
        return _unrank(
            jax.lax.fori_loop(0, limits.bits, halve, (_rank(ends[0]), _rank(ends[1])))[1], tail.dtype
        )

    def divide(slope: Curve, change: Array) -> Array:
        density = slope(jnp.ones_like(change))
        return change / jnp.where(density > 0, density, jnp.inf)

    return jax.lax.custom_root(excess, jnp.zeros_like(tail), solve, divide)


def _rank(x: Array) -> Array:
    """An integer that increases by one from each float to the next."""
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(x), jnp.dtype(f"int{jnp.finfo(x.dtype).bits}"))
    return jnp.where(x < 0, -magnitude, magnitude)


def _unrank(rank: Array, dtype: Any) -> Array:
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(rank), dtype)
    return jnp.where(rank < 0, -magnitude, magnitude)
