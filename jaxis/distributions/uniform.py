"""Distributions on boxes, and how a point follows the faces of a box that moves."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxis.distributions.base import Distribution, Scalar, Traits, like
from jaxis.inputs import as_float_array, broadcast, checked, concrete, require
from jaxis.points.noise import Noise

Bounds = tuple[Float[Array, "..."], Float[Array, "..."]]


class Box(Distribution):
    """Uniform between finite bounds. Toward an infinite bound its density falls as 1 / (1 + distance)²."""

    low: Float[Array, "..."]
    high: Float[Array, "..."]

    def __init__(self, low: Any, high: Any) -> None:
        self.low, high = broadcast(low=as_float_array(low, "low"), high=as_float_array(high, "high"))
        ordered = concrete(self.low) < concrete(high)
        self.high = checked(high, ordered, "low must be below high in every coordinate. Swap or widen them.")

    @property
    def point(self) -> jax.ShapeDtypeStruct:
        return like(self.low)

    @property
    def noise_size(self) -> int:
        return self.low.size

    @property
    def traits(self) -> Traits:
        return Traits()

    def log_density(self, x: Array) -> Scalar:
        has_low, has_high, low, high = _faces((self.low, self.high))
        distance = jnp.abs(x - jnp.where(has_low, low, high))
        unbounded = -2 * jnp.log1p(distance) - jnp.where(has_low | has_high, 0, math.log(2))
        width = jnp.where(has_low & has_high, high - low, 1)
        return self._inside(x, jnp.sum(jnp.where(has_low & has_high, -jnp.log(width), unbounded)))

    def transform(self, noise: Noise) -> Array:
        has_low, has_high, low, high = _faces((self.low, self.high))
        tail = self._tail(noise)
        below, above = jnp.where(tail > 0, tail, 1 + tail), jnp.where(tail > 0, 1 - tail, -tail)
        one_sided = jnp.where(has_low, low + below / above, high - above / below)
        unbounded = jnp.where(has_low | has_high, one_sided, (below - above) / (2 * jnp.abs(tail)))
        x = jnp.where(has_low & has_high, _between(low, high, tail), unbounded)
        return x + jnp.where(jnp.isnan(self.high), jnp.nan, 0)

    def follow(self, x: Array, frozen: Self) -> tuple[Array, Scalar]:
        return follow_bounds(x, (frozen.low, frozen.high), (self.low, self.high))

    def pathwise(self, noise: Noise, frozen: Self) -> tuple[Array, float]:
        return self.transform(noise), 0.0

    def _tail(self, noise: Noise) -> Array:
        return noise.tail.astype(self.low.dtype).reshape(self.low.shape)

    def _inside(self, x: Array, log_density: Scalar) -> Scalar:
        return jnp.where(jnp.any((x < self.low) | (x > self.high)), -jnp.inf, log_density)


class Uniform(Box):
    """The uniform distribution on the box from `low` to `high`.

    >>> float(jnp.exp(Uniform([0, 0], [2, 4]).log_prob([1, 1])))
    0.125
    """

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__(low, high)
        finite = concrete(self.high) - concrete(self.low) < math.inf
        require(finite, "Uniform needs finite bounds. Use Gaussian or StudentT on an unbounded range.")

    def log_density(self, x: Array) -> Scalar:
        return self._inside(x, -jnp.sum(jnp.log(self.high - self.low)))

    def transform(self, noise: Noise) -> Array:
        return _between(self.low, self.high, self._tail(noise))


def follow_bounds(x: Array, start: Bounds, end: Bounds) -> tuple[Array, Scalar]:
    """Stretch or shift a point from one box to another, and give the log Jacobian."""
    has_low, has_high, low, high = _faces(start)
    _, _, new_low, new_high = _faces(end)
    width = jnp.where(has_low & has_high, high - low, 1)
    stretch = jnp.where(has_low & has_high, ((new_high - high) - (new_low - low)) / width, 0)
    shift = jnp.where(has_low, new_low - low, new_high - high)
    return x + shift + stretch * (x - low), jnp.sum(jnp.broadcast_to(jnp.log1p(stretch), x.shape))


def _faces(bounds: Bounds) -> tuple[Array, Array, Array, Array]:
    """Which bounds are finite, and the bounds with zero for the others."""
    has_low, has_high = map(jnp.isfinite, bounds)
    return has_low, has_high, jnp.where(has_low, bounds[0], 0), jnp.where(has_high, bounds[1], 0)


def _between(low: Array, high: Array, tail: Array) -> Array:
    # Rounding must not put a point on a face, where an integrable singularity is infinite.
    a, b = jax.lax.stop_gradient((low, high))
    inner_low, inner_high = low + (jnp.nextafter(a, b) - a), high + (jnp.nextafter(b, a) - b)
    return jnp.where(tail > 0, inner_low, inner_high) + tail * (high - low)
