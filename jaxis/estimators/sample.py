"""Weighted draws."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxis.engine.chunks import chunk_noise, drawer
from jaxis.engine.plan import make_plan
from jaxis.engine.posing import pose
from jaxis.engine.problem import Problem
from jaxis.estimators.reweight import reweight
from jaxis.inputs import as_count, as_key
from jaxis.points.counter import seed_from_key
from jaxis.weights.estimate import Estimate


class WeightedDraws(eqx.Module):
    """Independent points on the first axis, and log(target / proposal) at each."""

    points: PyTree[Array]
    log_weights: Float[Array, " n"]
    self_normalize: bool = eqx.field(static=True, default=True)
    """Whether the weights are known only up to a constant."""

    def expectation(self, f: Callable[[Any], Any]) -> Estimate:
        """The target's mean of f, which takes one point."""
        return reweight(self.log_weights, jax.vmap(f)(self.points), self_normalize=self.self_normalize)


def sample(key: PRNGKeyArray, target: Any, *, n: int | float, proposal: Any = None) -> WeightedDraws:
    """n draws from the proposal, weighted toward the target. This is the only verb whose memory grows with n.

    The gradient with respect to the target's parameters is in the weights.

    >>> draws = sample(key, lambda x: -(x - 1) ** 2 / 2, n=10**5, proposal=jaxis.Gaussian(0.0, 2.0))
    >>> draws.points.shape, round(float(draws.expectation(lambda x: x).value), 1)
    ((100000,), 1.0)
    """
    return _sample(pose(None, target, proposal), as_key(key), as_count(n))


@functools.partial(jax.jit, static_argnames="n")
def _sample(problem: Problem, key: PRNGKeyArray, n: int) -> WeightedDraws:
    plan, seed = make_plan(problem, n, "iid", scout=False), seed_from_key(key)
    draw = drawer(problem, jax.lax.stop_gradient(problem))
    chunks = jax.lax.map(
        lambda index: draw(chunk_noise(problem, plan, seed, index))[:2], jnp.arange(plan.chunks)
    )
    points, log_weights = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], chunks)
    return WeightedDraws(points, log_weights, problem.self_normalize)
