"""Tune a proposal by gradient descent on the estimator's variance."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxis.adaptive.defence import defended
from jaxis.adaptive.families import Family, choose_family
from jaxis.adaptive.objectives import POWERS, finite_or_absent, log_magnitude, normalized, score_coefficients
from jaxis.distributions.base import Distribution
from jaxis.distributions.convert import as_distribution, is_log_density
from jaxis.distributions.elliptical import Elliptical, Gaussian
from jaxis.distributions.mixture import Mixture
from jaxis.engine.chunks import chunk_noise, drawer, evaluator
from jaxis.engine.plan import Plan
from jaxis.engine.posing import pose
from jaxis.engine.problem import Problem
from jaxis.engine.run import run
from jaxis.inputs import as_choice, as_count, as_key, require
from jaxis.points.counter import seed_from_key, substream
from jaxis.staging.batching import batched
from jaxis.weights.estimate import Estimate, announce
from jaxis.weights.terms import Terms

# Until f is first seen to be nonzero, the proposal widens by this factor a step, for this many steps.
_WIDENING, _WIDENING_STEPS = 1.05, 25
_CHECK_BATCHES = 8
_PILOT = 4096


class Fit(eqx.Module):
    proposal: Distribution
    """The fitted distribution with defensive components mixed in. Safe to use as it is."""
    fitted: Any
    """What `init` became: a distribution of its kind, or its parameters."""
    history: Float[Array, " steps"]
    """The variance of one draw's term over the squared mean of its size, as seen in each step's batch."""
    estimate: Estimate
    """A short run with `proposal`, whose verdict is the fit's."""

    @property
    def reliable(self) -> Bool[Array, ""]:
        return self.estimate.reliable

    def check(self) -> Self:
        """The fit itself, or an `UnreliableError` that names the cause and the remedy."""
        return dataclasses.replace(self, estimate=self.estimate.check())


def fit(
    key: PRNGKeyArray,
    f: Callable[[Any], Any] | None,
    target: Any,
    *,
    init: Any = None,
    family: str | Callable[[Any], Any] | None = None,
    steps: int | float = 500,
    batch: int | float = 1024,
    optimizer: optax.GradientTransformation | None = None,
    objective: str = "variance",
    self_normalize: bool = False,
) -> Fit:
    """A proposal for `expectation(key, f, target)`, from `steps * batch` evaluations. `f=None` fits the target.

    `init` is a Gaussian, StudentT, Mixture or FlowJAX flow; by default, a Gaussian like the target. `family`
    may be "mean", "diagonal" or "full", or a function that builds a distribution from parameters like `init`.

    >>> p = jaxis.Gaussian(3.5, 1.0)
    >>> tuned = fit(key, jax.nn.sigmoid, p, init=jaxis.Gaussian(1.0, 1.0))
    >>> round(float(tuned.fitted.mean), 2), round(float(tuned.fitted.scale), 2)
    (3.54, 0.98)
    """
    key, steps, batch = as_key(key), as_count(steps, "steps"), as_count(batch, "batch")
    require(batch > 1, "batch must be at least 2, since draws are compared with each other.")
    power = POWERS[as_choice(objective, "objective", POWERS)]
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError("optimizer must be an optax optimiser, such as optax.adam(0.05).")
    trained, state, export = choose_family(_like(target, key) if init is None else init, family)
    problem = pose(f, target, trained.distribution(state), self_normalize=self_normalize)
    result = _fit(problem, trained, state, key, steps, batch, optimizer, power)
    announce(result.estimate, stacklevel=2)
    return dataclasses.replace(result, fitted=export(result.fitted))


@functools.partial(jax.jit, static_argnames=("steps", "batch", "optimizer", "power"))
def _fit(
    problem: Problem,
    family: Family,
    state: PyTree,
    key: PRNGKeyArray,
    steps: int,
    batch: int,
    optimizer: optax.GradientTransformation | None,
    power: float,
) -> Fit:
    problem, family, state = jax.lax.stop_gradient((problem, family, state))
    plan, seed = Plan("iid", steps * batch, batch), substream(seed_from_key(key), "fit")
    # A short memory of the gradient's size, since it falls by orders of magnitude as the fit improves.
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(family.learning_rate, steps), b2=0.95)

    def posed(state: PyTree) -> Problem:
        return problem.drawing_from(defended(family.distribution(state), problem))

    def step(carry: tuple, index: Array) -> tuple[tuple, Array]:
        state, memory, found = carry
        current = posed(state)
        draws = drawer(current)(chunk_noise(current, plan, seed, index))
        log_terms = _log_terms(evaluator(current)(draws, None), current)
        coefficients = score_coefficients(log_terms, power)

        def loss(coordinates: PyTree[Array]) -> Array:
            proposal = posed(family.at(state, coordinates)).source
            return -jnp.sum(coefficients * batched(proposal.log_density, proposal.point)(draws.point))

        origin = family.origin(state)
        slope = jax.tree.map(lambda g: jnp.nan_to_num(g, posinf=0, neginf=0), jax.grad(loss)(origin))
        update, memory = optimizer.update(slope, memory, origin)
        state = family.at(state, optax.apply_updates(origin, update))
        found |= jnp.any(log_terms > -jnp.inf)
        state = family.widened(state, jnp.where(found | (index >= _WIDENING_STEPS), 1, _WIDENING))
        shares = normalized(log_terms)
        return (state, memory, found), jnp.where(jnp.any(shares > 0), jnp.var(batch * shares), jnp.inf)

    start = state, optimizer.init(family.origin(state)), jnp.asarray(False)
    (state, _, _), history = jax.lax.scan(step, start, jnp.arange(steps, dtype=jnp.int32))
    final = posed(state)
    estimate = dataclasses.replace(run(final, key, _CHECK_BATCHES * batch, "iid"), proposal=final.source)
    return Fit(final.source, state, history, estimate)


def _log_terms(terms: Terms, problem: Problem) -> Float[Array, " batch"]:
    """The log size of what each draw adds to the estimator's error."""
    values, log_weights = terms.values, finite_or_absent(jnp.asarray(terms.log_weights))
    if problem.self_normalize and problem.f is not None:
        mean = jnp.sum(
            normalized(log_weights) * jnp.where(log_weights > -jnp.inf, values, 0), -1, keepdims=True
        )
        values = values - mean
    return finite_or_absent(log_weights + log_magnitude(values))


def _like(target: Any, key: PRNGKeyArray) -> Distribution:
    """The target if it can be tuned, or else a Gaussian that matches its draws."""
    require(
        not is_log_density(target), "A bare log density has no shape to start from. Give a Gaussian as init."
    )
    target = as_distribution(target, "target")
    if isinstance(target, Elliptical | Mixture):
        return target
    require(
        isinstance(target.point, jax.ShapeDtypeStruct) and not target.traits.discrete,
        "No Gaussian suits this target. Give parameters as init, and a function that builds a proposal as family.",
    )
    low, middle, high = jnp.quantile(target.sample(key, _PILOT), jnp.array([0.16, 0.5, 0.84]), axis=0)
    return Gaussian(middle, (high - low) / 2)
