"""Quantiles of weighted draws."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@jax.jit(static_argnames="self_normalize")
def weighted_quantile(
    values: Array, log_weights: Float[Array, " n"], below: Array, above: Array, self_normalize: bool
) -> Array:
    """For each column, the least value with a share `below` of the weight at or under it.

    `above` is 1 - `below`, rounded separately so that the upper tail is as fine as the lower.
    """
    weights, alive = _masses(log_weights, self_normalize), log_weights > -jnp.inf

    def column(x: Array) -> Array:
        _, x, mass = jax.lax.sort((~alive, x, weights), num_keys=2)
        # Rounding can make a long running sum step back.
        rising, falling = (jax.lax.cummax(jnp.cumsum(ordered)) for ordered in (mass, mass[::-1]))
        from_below = jnp.searchsorted(rising, below * rising[-1])
        from_above = len(x) - 1 - jnp.searchsorted(falling, above * falling[-1], side="right")
        last = jnp.sum(alive) - 1
        index = jnp.where(
            above == 0, last, jnp.clip(jnp.where(below <= 0.5, from_below, from_above), 0, last)
        )
        usable = jnp.isfinite(rising[-1]) & ~jnp.isnan(x[last]) & (below >= 0) & (above >= 0)
        return jnp.where(usable, x[index], jnp.nan)

    columns = jax.vmap(column, in_axes=1, out_axes=-1)(values.reshape(len(values), -1))
    return columns.reshape(below.shape + values.shape[1:])


def _masses(log_weights: Float[Array, " n"], self_normalize: bool) -> Float[Array, " n"]:
    """Each draw's probability, up to a constant."""
    top = jnp.max(log_weights)
    weights = jnp.exp(log_weights - top)
    if self_normalize:
        return weights
    # Weights of mean one are right as they are where the proposal is dense, as in the tail that it aims at.
    # What their sum lacks or exceeds is the error of the largest, so those take it.
    masses = weights * jnp.exp(jnp.minimum(top, 40)) / len(weights)
    return jnp.maximum(masses + (1 - jnp.sum(masses)) * weights**2 / jnp.sum(weights**2), 0)
