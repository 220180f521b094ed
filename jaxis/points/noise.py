"""The randomness that a distribution turns into points."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from jaxis.points.counter import Seed, random_words
from jaxis.points.transforms import normal_from_tail, tail_from_bits, tail_from_normal

T = TypeVar("T")


class Noise(NamedTuple):
    """The same random coordinates as standard normals and as signed tails. The compiler drops the unused."""

    normal: Float[Array, "*points size"]
    tail: Float[Array, "*points size"]

    @classmethod
    def from_tail(cls, tail: Float[Array, "..."], shape: tuple[int, ...]) -> "Noise":
        # XLA vectorises a flat array far better than one with a short last axis.
        return cls(materialized(normal_from_tail, tail).reshape(shape), tail.reshape(shape))

    @classmethod
    def from_normal(cls, normal: Float[Array, "*points size"]) -> "Noise":
        return cls(normal, tail_from_normal(normal))

    def part(self, start: int, size: int) -> "Noise":
        """The coordinates from `start` on."""
        return Noise(*(view[..., start : start + size] for view in self))


def random_noise(seed: Seed, block: ArrayLike, count: int, size: int, dtype: DTypeLike = float) -> Noise:
    """Points `block * count` onwards of the seed's stream. How it is cut into blocks changes no point."""
    tail = materialized(lambda: tail_from_bits(*random_words(seed, block, count * size), dtype))
    return Noise.from_tail(tail, (count, size))


def materialized(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, computed once into memory on CPU.

    XLA would otherwise copy a long chain of cheap operations into each of its consumers, where it may not
    vectorise. It fuses across an optimisation barrier, but not into a conditional that the barrier hides.
    """
    if jax.default_backend() != "cpu":
        return function(*arguments)
    function = jax.jit(function)
    shapes = function.eval_shape(*arguments)

    def never(*_: Any) -> T:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    return lax.cond(lax.optimization_barrier(True), function, never, *arguments)
