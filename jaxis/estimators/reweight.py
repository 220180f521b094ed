"""An estimate from draws that are already in hand."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxis.inputs import as_float_array, is_traced, require
from jaxis.weights.conclusion import conclude, keep_top
from jaxis.weights.estimate import Estimate, Record, announce
from jaxis.weights.moments import as_digits, summarize
from jaxis.weights.outputs import Outputs
from jaxis.weights.pareto import tail_length
from jaxis.weights.smoothing import psis
from jaxis.weights.terms import Terms
from jaxis.weights.verdict import Fault, flag

# Beyond this Pareto k, the bias that smoothing brings outgrows the error bar (Vehtari et al. 2024).
_SMOOTHING_LIMIT = 0.7


def reweight(
    log_weights: Any, values: Any = None, *, self_normalize: bool = False, smooth: bool = False
) -> Estimate:
    """The mean of weight times value, or with `self_normalize` the weighted average of the values.

    `values` is an array, or a dict or tuple of arrays, with the draws on the first axis. Without values the
    result is the mean weight. `smooth` applies `psis` to the weights; `pareto_k` and the verdict still come
    from the raw ones.

    >>> log_weights = jnp.log(jnp.tile(jnp.array([1.0, 3.0]), 50))
    >>> float(reweight(log_weights, jnp.tile(jnp.array([0, 1]), 50), self_normalize=True).value)
    0.75
    """
    log_weights = as_log_weights(log_weights)
    values = as_draws(values, "values", log_weights.size)
    values = jax.tree.map(lambda x: x if x.dtype.kind in "bc" else as_float_array(x, "values"), values)
    return announce(weigh(log_weights, values, bool(self_normalize), bool(smooth)), stacklevel=2)


@jax.jit(static_argnames=("self_normalize", "smooth"))
def weigh(
    log_weights: Float[Array, " n"], values: PyTree[Array], self_normalize: bool, smooth: bool = False
) -> Estimate:
    """`reweight` for clean input, without the warning."""
    raw = conclude(record_draws(log_weights, values, self_normalize))
    if not smooth:
        return raw
    smoothed, weights_k = psis(log_weights)
    # Large weights do no harm where the values vanish, as they do outside a rare event.
    beyond_repair = jnp.minimum(weights_k, raw.pareto_k) > _SMOOTHING_LIMIT
    faults = raw.faults | flag(Fault.HEAVY_TAIL, beyond_repair)
    record = dataclasses.replace(record_draws(smoothed, values, self_normalize), faults=faults)
    return dataclasses.replace(conclude(record), pareto_k=raw.pareto_k)


def record_draws(log_weights: Float[Array, " n"], values: PyTree[Array], self_normalize: bool) -> Record:
    """What a run would have left behind had it made these draws."""
    n = log_weights.size
    values = jnp.ones_like(log_weights) if values is None else values
    outputs = Outputs.of(jax.tree.map(lambda leaf: leaf[0], values), "values")
    rows = outputs.rows(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), values), log_weights)
    moments = summarize(Terms(rows, log_weights.astype(rows.dtype)), self_normalize, lanes=n)
    faults, seeds = jnp.zeros(len(rows), jnp.int32), jnp.zeros((0, 2), jnp.uint32)
    return Record(keep_top(moments, tail_length(n)), as_digits(n), faults, seeds, outputs)


def as_log_weights(log_weights: Any) -> Float[Array, " n"]:
    log_weights = as_float_array(log_weights, "log_weights")
    require(
        log_weights.ndim == 1 and log_weights.size > 0,
        f"log_weights must have one entry per draw, but has shape {log_weights.shape}. "
        "Use jax.vmap for a batch.",
    )
    return log_weights


def as_draws(tree: Any, name: str, n: int) -> PyTree[Array]:
    """Arrays with n draws on the first axis, from an array or a dict or tuple of them."""
    arrays = as_arrays(tree, name)
    for leaf in jax.tree.leaves(arrays):
        require(
            leaf.shape[:1] == (n,),
            f"There are {n} log weights, but {name} has shape {leaf.shape}. Put the draws on the first axis.",
        )
    return arrays


def as_arrays(tree: Any, name: str) -> PyTree[Array]:
    """JAX arrays from lists, NumPy or pandas, alone or in a dict or tuple. Integers stay so if they fit."""
    return jax.tree.map(functools.partial(_as_array, name=name), tree, is_leaf=_is_number_list)


def _is_number_list(node: Any) -> bool:
    """Whether this is data. Other tuples hold one array for each output."""
    return isinstance(node, list) or (isinstance(node, tuple) and bool(node) and np.isscalar(node[0]))


def _as_array(leaf: Any, name: str) -> Array:
    array = jnp.asarray(leaf) if is_traced(leaf) or isinstance(leaf, jax.Array) else np.asarray(leaf)
    kind = array.dtype.kind
    overflows = (
        kind in "iu"
        and isinstance(array, np.ndarray)
        and np.any(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) != array)
    )
    return jnp.asarray(array) if kind in "bciu" and not overflows else as_float_array(array, name)
