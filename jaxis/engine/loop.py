"""The one loop over chunks."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

T = TypeVar("T")

# Merging more parts than this in a row loses digits in float32, so longer runs are merged in blocks.
_LONGEST_RUN = 128


def fold(
    part: Callable[[Int[Array, ""]], T], merge: Callable[[T, T], T], nothing: Callable[[Any], T], count: int
) -> T:
    """Merge `part(0)` to `part(count - 1)`. `nothing` makes the identity of `merge` from a part's shape.

    Reverse-mode derivatives compute each part again rather than store it.
    """
    if count == 1:
        return part(jnp.int32(0))
    part = jax.jit(part)
    start = nothing(part.eval_shape(jnp.int32(0)))

    def run(step: Callable[[Array], T], length: int) -> T:
        step = jax.checkpoint(step, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
        indices = jnp.arange(length, dtype=jnp.int32)
        return jax.lax.scan(lambda total, index: (merge(total, step(index)), None), start, indices)[0]

    if count <= _LONGEST_RUN:
        return run(part, count)
    inner = math.isqrt(count - 1) + 1

    def part_or_nothing(index: Array) -> T:
        return jax.lax.cond(index < count, part, lambda _: start, index)

    return run(lambda block: run(lambda i: part_or_nothing(block * inner + i), inner), -(-count // inner))
