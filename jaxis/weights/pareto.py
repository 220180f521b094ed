"""The generalised Pareto fit to the largest weights (Zhang and Stephens 2009; Vehtari et al. 2024)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MIN_TAIL_LENGTH = 5
"""Fewer exceedances than this say nothing about a tail."""

_BASE_GRID_SIZE = 30
_PRIOR_K = 0.5
_PRIOR_OBSERVATIONS = 10


def tail_length(n: int, r_eff: float = 1.0) -> int:
    """How many of `n` draws with relative efficiency `r_eff` count as the tail.

    >>> tail_length(100), tail_length(10_000)
    (20, 300)
    """
    return math.ceil(min(n / 5, 3 * math.sqrt(n / r_eff)))


@jax.jit
def fit_pareto(
    exceedances: Float[Array, " size"], length: int | Int[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The shape k and scale sigma of the first `length` exceedances, which are in descending order.

    Where a quarter or more of them are zero (ties with the threshold), only the positive ones are fitted.
    Without a fit sigma is 0, and k says why:

    - -inf: the tail is constant, or fewer than `MIN_TAIL_LENGTH` values stand above the ties. Whether those
      few are large is for the caller to judge, since exceedances do not show the threshold.
    - +inf: `length` is below `MIN_TAIL_LENGTH`, or the tail spans more than its dtype can hold.
    - NaN: an exceedance is NaN.

    >>> survival = (jnp.arange(300) + 0.5) / 300
    >>> k, sigma = fit_pareto((survival**-0.5 - 1) / 0.5, 300)
    >>> round(float(k), 1), round(float(sigma), 1)
    (0.5, 1.0)
    """
    rank = jnp.arange(exceedances.size, dtype=jnp.int32)
    tail = jnp.where(rank < length, exceedances, 0)
    count = fitted_length(tail, length)
    largest, quartile, smallest = tail[0], tail[_quartile_rank(count)], tail[count - 1]

    flat = (count < MIN_TAIL_LENGTH) | (largest == smallest)
    unbounded = (length < MIN_TAIL_LENGTH) | (~flat & ~jnp.isfinite(largest / quartile * 16))
    fitted = ~(flat | unbounded)

    # In units of the quartile, neither the grid nor its derivative overflows.
    unit = jax.lax.stop_gradient(jnp.where(fitted, quartile, 1))
    k, sigma = _posterior_fit(
        jnp.where(fitted, tail / unit, 1),
        jnp.where(fitted, quartile / unit, 1),
        jnp.maximum(count, 1).astype(tail.dtype),
    )
    k = jnp.where(fitted, k, jnp.where(unbounded, jnp.inf, -jnp.inf))
    return jnp.where(jnp.any(jnp.isnan(tail)), jnp.nan, k), jnp.where(fitted, sigma * unit, 0)


def fitted_length(tail: Float[Array, " size"], length: int | Int[Array, ""]) -> Int[Array, ""]:
    """How many exceedances `fit_pareto` uses, for a `tail` that is zero past `length`."""
    positive = jnp.sum(tail > 0, dtype=jnp.int32)
    return jnp.where(positive > _quartile_rank(length), length, positive)


def _quartile_rank(count: int | Int[Array, ""]) -> int | Int[Array, ""]:
    return count - (count + 2) // 4


def _posterior_fit(
    tail: Float[Array, " size"], quartile: Float[Array, ""], count: Float[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """k and sigma at the posterior mean of the rate k / sigma. Zeros that pad `tail` add nothing."""

    def profile(rate: Array) -> tuple[Array, Array]:
        # The exponential tail, rate 0, is a removable singularity.
        rate = jnp.where(rate == 0, jnp.finfo(tail.dtype).eps / tail[0], rate)
        k = jnp.sum(jnp.log1p(jnp.outer(rate, tail)), axis=-1) / count
        return k, k / rate

    node = jnp.arange(_BASE_GRID_SIZE + math.isqrt(tail.size), dtype=tail.dtype) + 0.5
    # The half keeps a square root that is rounded down from losing a node.
    grid_size = _BASE_GRID_SIZE + jnp.floor(jnp.sqrt(count + 0.5))
    on_grid = node < grid_size
    rates = jnp.where(on_grid, (jnp.sqrt(grid_size / node) - 1) / (3 * quartile) - 1 / tail[0], 1)
    k, sigma = profile(rates)
    posterior = jax.nn.softmax(jnp.where(on_grid, -count * (jnp.log(sigma) + k), -jnp.inf))
    k, sigma = map(jnp.squeeze, profile(jnp.sum(posterior * rates, keepdims=True)))
    return (count * k + _PRIOR_OBSERVATIONS * _PRIOR_K) / (count + _PRIOR_OBSERVATIONS), sigma
