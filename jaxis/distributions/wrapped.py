"""Any sampler and density as a `Distribution`, by tracing them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxis.distributions.base import Distribution, Point, Scalar, Traits
from jaxis.distributions.uniform import Bounds, follow_bounds
from jaxis.points.counter import threefry
from jaxis.points.noise import Noise
from jaxis.staging.staged import Staged, stage

# A float32 coordinate holds some 27 random bits, so three of them fill a key.
_KEY_SIZE = 3


class Wrapped(Distribution):
    """A distribution that is not one of jaxis's own. Make it with `from_map` or `from_sampler`."""

    density: Staged
    draw: Staged
    bounds: Bounds | None
    size: int = eqx.field(static=True)
    known: Traits = eqx.field(static=True)

    @property
    def point(self) -> PyTree[jax.ShapeDtypeStruct]:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self.draw.output)

    @property
    def noise_size(self) -> int:
        return self.size

    @property
    def traits(self) -> Traits:
        return self.known

    def log_density(self, x: Point) -> Scalar:
        # Not every library's density is -inf outside its support.
        outside = False if self.bounds is None else jnp.any((x < self.bounds[0]) | (x > self.bounds[1]))
        return jnp.where(outside, -jnp.inf, self.density(x))

    def transform(self, noise: Noise) -> Point:
        return self.draw(noise)

    def follow(self, x: Point, frozen: Self) -> tuple[Point, Scalar | float]:
        if self.bounds is None or frozen.bounds is None or self.known.discrete:
            return x, 0.0
        return follow_bounds(x, frozen.bounds, self.bounds)

    def pathwise(self, noise: Noise, frozen: Self) -> tuple[Point, Scalar | float]:
        if self.known.mapped and self.known.discrete is False:
            return self.transform(noise), 0.0
        return super().pathwise(noise, frozen)


def from_map(
    name: str,
    transform: Callable[[Noise], Point],
    size: int,
    log_prob: Callable[[Point], Array],
    traits: Traits,
    bounds: Bounds | None = None,
) -> Wrapped:
    """Wrap a map from `size` coordinates of noise. Log densities of independent coordinates are summed."""
    view: Any = jax.ShapeDtypeStruct((size,), jnp.result_type(float))
    draw = stage(transform, f"The sampler of {name}", Noise(view, view))
    density = stage(lambda x: jnp.sum(log_prob(x)), f"The log_prob of {name}", draw.output)
    if not any(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(draw.output)):
        traits = dataclasses.replace(traits, discrete=True)
    return Wrapped(density, draw, bounds, size, traits)


def from_sampler(
    name: str,
    sample: Callable[[PRNGKeyArray], Point],
    log_prob: Callable[[Point], Array],
    traits: Traits,
    bounds: Bounds | None = None,
) -> Wrapped:
    """Wrap a function that draws one point from a key. The key is hashed from the point's noise."""

    def transform(noise: Noise) -> Point:
        words = jax.lax.bitcast_convert_type(noise.tail.astype(jnp.float32), jnp.uint32)
        data = jnp.stack(threefry(words[:2], words[2], words[2]))
        return sample(jax.random.wrap_key_data(data, impl="threefry2x32"))

    return from_map(name, transform, _KEY_SIZE, log_prob, dataclasses.replace(traits, mapped=False), bounds)


def from_protocol(name: str, distribution: Any) -> Wrapped:
    """Wrap a user's object with `sample(key)` and `log_prob(x)`, and optionally `from_normal` and `bounds`."""
    bounds = getattr(distribution, "bounds", None)
    if bounds is not None:
        bounds = (jnp.asarray(bounds[0], float), jnp.asarray(bounds[1], float))
    traits = Traits(discrete=None, known_edges=bounds is not None)
    sampled = from_sampler(name, distribution.sample, distribution.log_prob, traits, bounds)
    if not hasattr(distribution, "from_normal"):
        return sampled
    shape = sampled.point.shape
    return from_map(
        name,
        lambda noise: distribution.from_normal(noise.normal.reshape(shape)),
        math.prod(shape),
        distribution.log_prob,
        dataclasses.replace(traits, discrete=False),
        bounds,
    )
