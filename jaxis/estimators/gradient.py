"""A gradient with its own error bar."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxis.inputs import as_count, as_key, as_parameters, require
from jaxis.points.counter import seed_from_key
from jaxis.staging.staged import Staged, stage
from jaxis.weights.conclusion import conclude, keep_top, pool_records
from jaxis.weights.estimate import Estimate, Record, announce
from jaxis.weights.moments import summarize
from jaxis.weights.outputs import Outputs
from jaxis.weights.terms import Terms
from jaxis.weights.verdict import Fault

_RUNS = 32


def gradient(
    key: PRNGKeyArray,
    estimator: Callable[[PRNGKeyArray, Any, int], Estimate],
    parameters: Any,
    *,
    n: int | float,
) -> Estimate:
    """The gradient of `estimator(key, parameters, n).value` as an `Estimate` shaped like the parameters.

    The budget is split over 32 independent runs, and the spread of their gradients gives the error bar. It is
    reliable if the gradient is finite and the estimate from all the runs' draws is reliable.

    >>> def tail(key, mean, n):
    ...     return jaxis.expectation(key, lambda x: x > 2, jaxis.Gaussian(mean), n=n)
    >>> slope = gradient(key, tail, 0.0, n=10**6)
    >>> round(float(slope.value), 2), bool(slope.stderr < 0.001)
    (0.05, True)
    """
    each = as_count(n) // _RUNS
    require(each > 0, f"n must be at least {_RUNS}, one for each run, but is {n}.")
    parameters = as_parameters(parameters, "parameters")

    def objective(parameters: PyTree[Array], key: PRNGKeyArray) -> tuple[Array, Record]:
        estimate = estimator(key, parameters, each)
        if not isinstance(estimate, Estimate) or getattr(estimate.value, "shape", None) != ():
            raise TypeError("estimator must return the Estimate of one number. Pick one output inside f.")
        return estimate.value, estimate.record

    key = as_key(key)
    one_run = stage(jax.grad(objective, has_aux=True), "estimator", parameters, key)
    return announce(_gradient(one_run, parameters, key), stacklevel=2)


@jax.jit
def _gradient(one_run: Staged, parameters: PyTree[Array], key: PRNGKeyArray) -> Estimate:
    slopes, records = jax.lax.map(functools.partial(one_run, parameters), jax.random.split(key, _RUNS))
    pooled, outputs = conclude(pool_records(records)), Outputs.of(parameters, "parameters")
    rows = outputs.rows(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), slopes), None)
    moments = keep_top(summarize(Terms(rows), False, lanes=_RUNS, replicates=_RUNS), _RUNS)
    inherited = jnp.broadcast_to(jnp.bitwise_or.reduce(pooled.faults), len(rows))
    estimate = conclude(Record(moments, pooled.record.spent, inherited, seed_from_key(key)[None], outputs))
    # A few averages cannot show a tail, and a gradient may well be zero.
    faults = inherited | estimate.faults & Fault.NOT_FINITE.value
    return dataclasses.replace(
        estimate,
        stderr=jax.tree.map(
            lambda stderr, none: jnp.where(none, 0, stderr), estimate.stderr, _zero(estimate)
        ),
        unseen=jnp.zeros_like(estimate.unseen),
        ess=pooled.ess,
        pareto_k=pooled.pareto_k,
        faults=faults,
        reliable=jnp.all(faults == 0),
    )


def _zero(estimate: Estimate) -> PyTree[Array]:
    return estimate.record.outputs.unflatten(estimate.record.moments.empty)
