"""Turn what users pass into clean values, or refuse it with the remedy."""

from collections.abc import Collection
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require(condition: ArrayLike, message: str) -> None:
    """Raise `ValueError` if a condition is known to fail. A traced condition passes."""
    if not is_traced(condition) and not np.all(np.asarray(condition)):
        raise ValueError(message)


def as_choice(value: Any, name: str, choices: Collection[str]) -> str:
    """One of the named options."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return value


def as_count(n: Any, name: str = "n") -> int:
    """A positive Python integer, from an integer or a whole float such as 1e6."""
    if is_traced(n):
        raise TypeError(f"{name} must be known at compile time, but is traced. Mark it static in jax.jit.")
    number = np.asarray(n)
    if number.shape != () or number.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be one whole number, such as 10**6 or 1e6, but is {n!r}.")
    if not np.isfinite(number) or number < 1 or number != np.floor(number):
        raise ValueError(f"{name} must be a positive whole number, but is {n!r}.")
    return int(number)


def as_key(key: Any) -> PRNGKeyArray:
    """One typed PRNG key, from a typed or a legacy key."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and np.ndim(key) > 0:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"key must be a JAX PRNG key, but is {key!r}. Make one with jax.random.key(seed).")
    if key.shape != ():
        raise ValueError(f"key must be one key, but has shape {key.shape}. Use jax.vmap to run many keys.")
    return key


def as_float_array(x: Any, name: str) -> Float[Array, "..."]:
    """A real array of at least single precision, from numbers, lists, NumPy or pandas."""
    array = x if isinstance(x, jax.Array) else jnp.asarray(x) if is_traced(x) else np.asarray(x)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}. Convert it to floats.")
    wide_enough = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize >= 4
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if wide_enough else float)
    return jnp.asarray(array, dtype)


def as_parameters(tree: Any, name: str) -> Any:
    """A pytree of float arrays. A list of numbers is one array."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and bool(node) and np.isscalar(node[0])

    return jax.tree.map(lambda leaf: as_float_array(leaf, name), tree, is_leaf=is_numbers)


def checked(value: Array, condition: ArrayLike, message: str) -> Array:
    """The value, refused if the condition fails. When traced it turns to NaN, which flags the estimate."""
    require(condition, message)
    return jnp.where(jnp.all(condition), value, jnp.nan) if is_traced(condition) else value


def concrete(x: Array) -> Any:
    """The array in NumPy unless it is traced, so that checking it compiles nothing."""
    return x if is_traced(x) else np.asarray(x)


def broadcast(**arrays: Array) -> list[Array]:
    """The named arrays in one shape and dtype."""
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = " and ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"{shapes}. Give them one shape, or make one a scalar.") from None
    dtype = jnp.result_type(*arrays.values())
    return [jnp.broadcast_to(array.astype(dtype), shape) for array in arrays.values()]
