"""How each method turns an episode into one weighted value."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxis.offpolicy.logs import Logs
from jaxis.weights.terms import ratio


class Method(NamedTuple):
    per_decision: bool = False
    """Whether a reward is weighted only by the actions that came before it."""
    self_normalize: bool = False
    uses_model: bool = False


METHODS = {
    "ips": Method(),
    "self_normalized": Method(self_normalize=True),
    "clipped": Method(),
    "per_decision": Method(per_decision=True),
    "weighted_per_decision": Method(per_decision=True, self_normalize=True),
    "doubly_robust": Method(per_decision=True, uses_model=True),
    "weighted_doubly_robust": Method(per_decision=True, self_normalize=True, uses_model=True),
}


def discounted(steps: Float[Array, "horizon n"], discount: Float[Array, ""]) -> Float[Array, "horizon n"]:
    """Step t times discount**t."""
    factors = jnp.full(len(steps), discount, steps.dtype).at[0].set(1)
    return jnp.cumprod(factors)[:, None] * steps


def per_decision_values(
    logs: Logs, log_weights: Float[Array, "horizon n"], discount: Float[Array, ""], self_normalize: bool
) -> Float[Array, " n"]:
    """One number per episode. Their mean is the estimate, and their spread gives its error."""
    start, gains = 0, logs.rewards
    if logs.action_values is not None and logs.state_values is not None:
        # The doubly robust recursion (Jiang and Li 2016), unrolled: the weights correct the model's errors.
        start = logs.state_values[0]
        gains += discount * jnp.pad(logs.state_values[1:], ((0, 1), (0, 0))) - logs.action_values
    gains = discounted(gains, discount)
    if not self_normalize:
        return start + jnp.sum(jnp.exp(log_weights) * gains, axis=0)
    lowest = jnp.finfo(log_weights.dtype).min
    top = jnp.max(jax.lax.stop_gradient(log_weights), axis=1, keepdims=True, initial=lowest)
    weights = jnp.exp(log_weights - top)
    weights = ratio(weights, jnp.mean(weights, axis=1, keepdims=True))
    means = jnp.mean(weights * gains, axis=1, keepdims=True)
    # The delta method: an episode moves each step's denominator as well as its numerator.
    return start + jnp.sum(means) + jnp.sum(weights * (gains - means), axis=0)
