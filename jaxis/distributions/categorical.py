"""A choice among finitely many classes, each drawn at its rate however rare."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxis.distributions.base import Distribution, Scalar, Traits
from jaxis.inputs import as_float_array, checked, concrete, require
from jaxis.points.noise import Noise
from jaxis.points.transforms import uniform_from_tail

# One float32 uniform resolves this many equal classes to a few parts in 100,000 each.
_ROW = 1024


class Categorical(Distribution):
    """The integers 0 to len(logits) - 1, with probabilities softmax(logits).

    >>> round(float(jnp.exp(Categorical([0.0, 0.0, -jnp.inf]).log_prob(1))), 6)
    0.5
    """

    logits: Float[Array, " classes"]

    def __init__(self, logits: Any) -> None:
        logits = as_float_array(logits, "logits")
        require(
            logits.ndim == 1 and logits.size > 0,
            f"logits must be a vector, but has shape {logits.shape}. For several choices, use a tuple of them.",
        )
        usable = abs(concrete(logits).max()) < math.inf
        self.logits = checked(
            logits, usable, "logits need a finite entry, and no NaN or +inf. Use -inf for 0."
        )

    @property
    def point(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), jnp.int32)

    @property
    def noise_size(self) -> int:
        return choice_noise_size(self.logits.size)

    @property
    def traits(self) -> Traits:
        return Traits(discrete=True)

    def log_density(self, x: Array) -> Scalar:
        index = jnp.clip(x.astype(jnp.int32), 0, self.logits.size - 1)
        return jnp.where(index == x, jax.nn.log_softmax(self.logits)[index], -jnp.inf)

    def transform(self, noise: Noise) -> Int[Array, ""]:
        return choose(jax.nn.softmax(self.logits), noise)


def choice_noise_size(classes: int) -> int:
    return 1 if classes <= _ROW else 2


def choose(probabilities: Float[Array, " classes"], noise: Noise) -> Int[Array, ""]:
    """The class that the first `choice_noise_size` coordinates select."""
    # The rarest classes come first, where both the uniform and the running sum are finest.
    probabilities = jax.lax.stop_gradient(probabilities)
    order = jnp.argsort(probabilities).astype(jnp.int32)
    ascending, uniform = probabilities[order], uniform_from_tail(noise.tail)
    if order.size <= _ROW:
        return order[_search(ascending[None], 0, uniform[0])]
    columns = math.isqrt(order.size)
    padding = -order.size % columns
    table = jnp.pad(ascending, (padding, 0)).reshape(-1, columns)
    row = _search(jnp.sum(table, axis=1)[None], 0, uniform[0])
    return order[row * columns + _search(table, row, uniform[1]) - padding]


def _search(table: Float[Array, "rows columns"], row: Array | int, uniform: Scalar) -> Int[Array, ""]:
    """The column of a row that a uniform falls in. `searchsorted` would gather the whole row per point."""
    columns = table.shape[1]
    totals = jnp.cumsum(table, axis=1)
    edges = (totals / totals[:, -1:]).ravel()
    below = jnp.int32(0)
    for bit in reversed(range((columns - 1).bit_length())):
        trial = jnp.minimum(below + 2**bit, columns - 1)
        below = jnp.where(edges[row * columns + trial - 1] < uniform, trial, below)
    return below
