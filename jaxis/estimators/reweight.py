"""An estimate from draws that are already in hand."""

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
from jaxis.weights.terms import Terms


def reweight(log_weights: Any, values: Any = None, *, self_normalize: bool = False) -> Estimate:
    """The mean of weight times value, or with `self_normalize` the weighted average of the values.

    `values` is an array, or a dict or tuple of arrays, with the draws on the first axis. Without values the
    result is the mean weight.

    >>> log_weights = jnp.log(jnp.tile(jnp.array([1.0, 3.0]), 50))
    >>> float(reweight(log_weights, jnp.tile(jnp.array([0, 1]), 50), self_normalize=True).value)
    0.75
    """
    log_weights = as_float_array(log_weights, "log_weights")
    require(
        log_weights.ndim == 1 and log_weights.size > 0,
        f"log_weights must have one entry per draw, but has shape {log_weights.shape}. Use jax.vmap for a batch.",
    )
    values = jax.tree.map(functools.partial(_as_values, n=log_weights.size), values, is_leaf=_is_number_list)
    return announce(_reweight(log_weights, values, bool(self_normalize)), stacklevel=2)


@functools.partial(jax.jit, static_argnames="self_normalize")
def _reweight(log_weights: Float[Array, " n"], values: PyTree[Array], self_normalize: bool) -> Estimate:
    n = log_weights.size
    values = jnp.ones_like(log_weights) if values is None else values
    outputs = Outputs.of(jax.tree.map(lambda leaf: leaf[0], values), "values")
    rows = outputs.rows(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), values), log_weights)
    moments = summarize(Terms(rows, log_weights.astype(rows.dtype)), self_normalize, lanes=n)
    faults, seeds = jnp.zeros(len(rows), jnp.int32), jnp.zeros((0, 2), jnp.uint32)
    return conclude(Record(keep_top(moments, tail_length(n)), as_digits(n), faults, seeds, outputs))


def _is_number_list(node: Any) -> bool:
    """Whether this is data. Other lists and tuples hold one array for each output."""
    return isinstance(node, list) or (isinstance(node, tuple) and bool(node) and np.isscalar(node[0]))


def _as_values(leaf: Any, n: int) -> Array:
    array = jnp.asarray(leaf) if is_traced(leaf) or isinstance(leaf, jax.Array) else np.asarray(leaf)
    require(
        array.shape[:1] == (n,),
        f"There are {n} log weights, but values has shape {array.shape}. Put the draws on the first axis.",
    )
    return jnp.asarray(array) if array.dtype.kind in "bc" else as_float_array(array, "values")
