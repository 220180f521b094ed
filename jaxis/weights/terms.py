"""Log weights and values, brought to a scale on which floats can sum them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# Only a term whose value is zero can lie above its shift. Its weight must stay finite, for the derivative.
_HEADROOM = 40.0


class Terms(NamedTuple):
    """One chunk of draws."""

    values: Float[Array, "outputs n"]
    log_weights: Float[Array, " n"] | None = None
    """None if all weights are one."""
    valid: Bool[Array, " n"] | None = None
    """False for the slots that pad a last chunk."""
    controls: tuple[Float[Array, "controls n"], Float[Array, " controls"]] | None = None
    """Control variates, and their known means."""


class Scale(NamedTuple):
    """Weights are in units of exp(weight_shift), and each output's terms in units of unit * exp(shift).

    Every output has its own shift, since a rare event's hits may weigh far less than the other draws. `unit`
    is a power of two, so that it rounds nothing.
    """

    weight_shift: Float[Array, ""]
    shift: Float[Array, " outputs"]
    unit: Float[Array, " outputs"]


class Scaled(NamedTuple):
    """The estimate is sum(weighted) / sum(base)."""

    weighted: Float[Array, "outputs n"]
    weights: Float[Array, " n"]
    base: Float[Array, " n"]
    """The weights if self-normalised, and otherwise one for each draw."""


def find_scale(terms: Terms) -> Scale:
    """The scale on which the largest weight is 1 and each output's largest term is near 1."""
    terms = jax.lax.stop_gradient(terms)
    limits, ones = jnp.finfo(terms.values.dtype), jnp.ones(len(terms.values), terms.values.dtype)
    if terms.log_weights is None:
        scale = Scale(jnp.zeros((), ones.dtype), 0 * ones, ones)
    else:
        log_weights = _masked(terms.log_weights, terms.valid, -jnp.inf)
        weight_shift = jnp.maximum(jnp.max(log_weights), limits.min)
        shift = jnp.max(jnp.where(terms.values != 0, log_weights, -jnp.inf), axis=-1)
        scale = Scale(weight_shift, jnp.where(shift == -jnp.inf, weight_shift, shift), ones)
    largest = jnp.max(jnp.abs(scaled(terms, scale, False).weighted), axis=-1)
    return scale._replace(unit=_power_of_two(jnp.where(largest > 0, largest, 1)))


def scaled(terms: Terms, scale: Scale, self_normalize: bool) -> Scaled:
    """The terms on the given scale. The value at a draw of zero weight is ignored, even if it is NaN."""
    values, log_weights = terms.values, terms.log_weights
    draws = _masked(jnp.ones(values.shape[-1], values.dtype), terms.valid, 0)
    if log_weights is None:
        return Scaled(_masked(values, terms.valid, 0) * (1 / scale.unit)[:, None], draws, draws)
    log_weights = _masked(log_weights, terms.valid, -jnp.inf)
    weights = jnp.exp(log_weights - scale.weight_shift)
    own_weights = jnp.exp(jnp.minimum(log_weights - scale.shift[:, None], _HEADROOM))
    weighted = own_weights * jnp.where(log_weights == -jnp.inf, 0, values) * (1 / scale.unit)[:, None]
    return Scaled(weighted, weights, weights if self_normalize else draws)


def conversion(source: Scale, target: Scale) -> tuple[Array, Array]:
    """The factors that take weights, and weighted values, from one scale to a larger one."""
    gap = source.shift - target.shift
    by_logs = jnp.exp(jnp.minimum(gap + (jnp.log(source.unit) - jnp.log(target.unit)), _HEADROOM))
    exact = jnp.minimum(source.unit / target.unit, jnp.exp(_HEADROOM))
    return jnp.exp(source.weight_shift - target.weight_shift), jnp.where(gap == 0, exact, by_logs)


def ratio(numerator: Array, denominator: Array) -> Array:
    """The quotient, or zero where there is nothing to divide by."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def _masked(array: Array, valid: Array | None, fill: float) -> Array:
    return array if valid is None else jnp.where(valid, array, fill)


def _power_of_two(x: Array) -> Array:
    limits = jnp.finfo(x.dtype)
    inside = jnp.clip(x, limits.tiny, 1 / limits.tiny)
    bits = jax.lax.bitcast_convert_type(inside, jnp.dtype(f"int{limits.bits}"))
    return jax.lax.bitcast_convert_type(bits >> limits.nmant << limits.nmant, x.dtype)
