"""The variance of a filter's log likelihood, read from the ancestry of the particles of one run.

Two particles with no common ancestor are as good as independent, so the more of the weight lies within single
families, the larger the variance (Chan and Lai 2013; Lee and Whiteley 2018). In a long series one family
would take over. So time is cut into blocks, each ending when few families are left, and a block's share of
the variance is settled at the end of the next. Blocks lengthen with n, which keeps the estimate consistent.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxis.sequential.population import Weights, family_weights, take


class Genealogy(NamedTuple):
    founders: Int[Array, " n"]
    """Each particle's ancestor at the start of this block, in ascending order."""
    forebears: Int[Array, " n"]
    """Each founder's ancestor at the start of the block before."""
    settled: Float[Array, ""]

    @classmethod
    def start(cls, n: int) -> Self:
        everyone = jnp.arange(n, dtype=jnp.int32)
        return cls(everyone, everyone, jnp.asarray(math.log1p(-1 / max(n, 2)), float))

    def descend(self, ancestors: Int[Array, " n"]) -> "Genealogy":
        """The genealogy after resampling."""
        founders, n = take(self.founders, ancestors), len(ancestors)

        def next_block() -> Genealogy:
            recent = family_weights(jnp.full(n, 1 / n, self.settled.dtype), founders)
            share = _relative_variance(family_weights(recent, self.forebears)) - _relative_variance(recent)
            return Genealogy(jnp.arange(n, dtype=jnp.int32), founders, self.settled + share)

        families = jnp.sum(founders[1:] != founders[:-1], dtype=jnp.int32) + 1
        return jax.lax.cond(families < 3 * math.sqrt(n), next_block, lambda: self._replace(founders=founders))

    def variance(self, weights: Weights) -> Float[Array, ""]:
        families = family_weights(weights, take(self.forebears, self.founders))
        return jnp.maximum(self.settled + _relative_variance(families), 0)


def _relative_variance(families: Weights) -> Float[Array, ""]:
    """log(1 + variance / mean²) of the likelihood, which is the variance of its log if that is normal."""
    return -jnp.log1p(-jnp.minimum(jnp.sum(families**2), 1 - 1e-6))
