"""The derivative of a probability with respect to parameters that move its boundary.

It is an integral over the boundary, which no draw lies on. A narrow kernel collects the draws near it.
"""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array

from jaxis.distributions.base import Point, Scalar
from jaxis.engine.problem import Draw, Problem
from jaxis.staging.batching import batched
from jaxis.staging.staged import Staged

_UNLIKE = 10.0
# The outside has more mass anyway, since the density rises toward it.
_SIDE_MARGIN = 1.5
_ONE_SIDED_RATE = 2.5


def soft_indicator(limit_state: Staged, frozen: Problem, pilot: Draw, n: int) -> Callable[[Point], Scalar]:
    """A function with the indicator's value and the kernel's derivatives. `pilot` sets the kernel's width."""
    spread = jax.tree.map(lambda x: jnp.std(x, axis=0), pilot.point)
    still = jax.lax.stop_gradient(limit_state)

    def steepness(x: Point) -> Scalar:
        """Dividing by it turns the limit state into a distance, though its branches have different units."""
        with contextlib.suppress(ValueError, TypeError):  # A black box or a discrete point has no slope.
            slopes = jax.tree.leaves(
                jax.tree.map(jnp.multiply, jax.grad(still)(jax.lax.stop_gradient(x)), spread)
            )
            size = jnp.sqrt(sum(jnp.sum(slope**2) for slope in slopes))
            return jnp.where(size > 0, size, 1)
        return jnp.ones(())

    levels, slopes = batched(lambda x: (still(x), steepness(x)), frozen.source.point)(pilot.point)
    distance = levels / slopes
    log_weights = jnp.zeros_like(distance) if pilot.log_weight is None else pilot.log_weight

    def depth(side: Array) -> Array:
        weights = jnp.where(side, jax.nn.softmax(log_weights, where=side), 0)
        return jnp.exp(jnp.sum(weights * jnp.log(jnp.where(side, jnp.abs(distance), 1)))) / jnp.any(side)

    finite = jnp.isfinite(distance)
    nearest = jnp.min(jnp.where(finite, jnp.abs(distance), jnp.inf))
    failing = jnp.where(jnp.any(distance < 0), depth(finite & (distance < 0)), nearest)
    # At this width the bias is a few parts in a thousand, and falls with n.
    width = jnp.minimum(failing, depth(finite & (distance > 0))) * min(0.5, 1.5 * n ** (-1 / 9))

    # Where branches have unlike units, min or max hides the steeper one on one side of the boundary. The
    # noisier one-sided kernel then serves, on the side that sees more of the boundary.
    near = jnp.abs(distance) < width
    unlike = jnp.max(slopes, where=near, initial=0) > _UNLIKE * jnp.min(slopes, where=near, initial=jnp.inf)
    weights = jnp.where(near, jax.nn.softmax(log_weights, where=near), 0)
    inside, outside = (jnp.sum(jnp.where(side * distance > 0, weights, 0)) for side in (-1, 1))
    side = jnp.where(_SIDE_MARGIN * inside > outside, 1, -1)

    def indicator(x: Point) -> Scalar:
        level = limit_state(x)
        t = -level / (steepness(x) * width).astype(level.dtype)
        t = jnp.where(jnp.abs(t) < 10, t, 10)
        soft = jnp.where(
            unlike, side * _one_sided(_ONE_SIDED_RATE * side * t), norm.cdf(t) + t * norm.pdf(t) / 2
        )
        return (level < 0) + (soft - jax.lax.stop_gradient(soft))

    return indicator


def _one_sided(t: Scalar) -> Scalar:
    """The integral of a continuous kernel on t > 0 whose first and second moments vanish."""
    t = jnp.maximum(t, 0)
    return 1 - jnp.exp(-t) * (1 + t - 2.5 * t**2 + 0.5 * t**3)
