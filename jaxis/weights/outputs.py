"""A function's outputs, of any structure and dtype, as the rows of one real array."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Where each leaf's rows are. A complex leaf has its real parts, then its imaginary parts."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, example: PyTree, name: str = "f") -> "Outputs":
        """The layout of one draw's outputs."""
        leaves, structure = jax.tree.flatten(example)
        if not any(math.prod(leaf.shape) for leaf in leaves):
            raise ValueError(
                f"{name} must give at least one number per draw, but gives {example}. Add a return."
            )
        return cls(structure, tuple(leaf.shape for leaf in leaves), tuple(leaf.dtype for leaf in leaves))

    @property
    def sizes(self) -> list[int]:
        return [
            math.prod(s) * (2 if _is_complex(d) else 1) for s, d in zip(self.shapes, self.dtypes, strict=True)
        ]

    @property
    def boolean(self) -> np.ndarray:
        """Which rows are indicators."""
        return np.repeat([dtype == np.bool_ for dtype in self.dtypes], self.sizes)

    def rows(self, values: PyTree[Array], log_weights: Array | None) -> Float[Array, "outputs n"]:
        """Stack leaves whose last axis is the draws, in a dtype wide enough for them and for the weights."""
        leaves = [leaf.reshape(-1, leaf.shape[-1]) for leaf in jax.tree.leaves(values)]
        parts = [
            part
            for leaf in leaves
            for part in ((leaf.real, leaf.imag) if _is_complex(leaf.dtype) else (leaf,))
        ]
        floats = [
            x.dtype for x in (*parts, log_weights) if x is not None and jnp.issubdtype(x.dtype, jnp.floating)
        ]
        dtype = jnp.result_type(*floats, jnp.float32) if floats else jnp.result_type(float)
        return jnp.concatenate([part.astype(dtype) for part in parts])

    def unflatten(
        self, rows: Array, join: Callable[[Array, Array], Array] = jax.lax.complex
    ) -> PyTree[Array]:
        """The outputs' structure from one number per row, on the last axis. `join` takes the two complex parts."""
        leaves = []
        ends = itertools.accumulate(self.sizes)
        for end, size, shape, dtype in zip(ends, self.sizes, self.shapes, self.dtypes, strict=True):
            leaf = rows[..., end - size : end]
            leaf = join(*jnp.split(leaf, 2, axis=-1)) if _is_complex(dtype) else leaf
            leaves.append(leaf.reshape(rows.shape[:-1] + shape))
        return jax.tree.unflatten(self.structure, leaves)

    def either_part(self, flags: Array, join: Callable[[Array, Array], Array]) -> Array:
        """One flag per row, with the two rows of each complex number both set to their `join`."""
        pieces = jnp.split(flags, list(itertools.accumulate(self.sizes))[:-1])
        return jnp.concatenate(
            [
                jnp.tile(join(*jnp.split(piece, 2)), 2) if _is_complex(dtype) else piece
                for piece, dtype in zip(pieces, self.dtypes, strict=True)
            ]
        )


def _is_complex(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)
