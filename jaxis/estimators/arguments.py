"""From the arguments that the verbs share to a `Problem`, and from there to an answer."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxis.distributions.base import Point
from jaxis.engine.problem import Problem
from jaxis.engine.run import run
from jaxis.inputs import as_choice, as_count, as_float_array, as_key, require
from jaxis.points.designs import DESIGNS
from jaxis.staging.staged import stage
from jaxis.weights.estimate import Estimate, announce


class Options(TypedDict, total=False):
    """The keywords that `expectation`, `integrate`, `probability` and `evidence` share."""

    points: str
    """"iid", "sobol", "antithetic" or "stratified"."""
    gradient: str
    """"likelihood_ratio", which is right for jumps too, or "pathwise", which is less noisy."""
    controls: Any
    """A pair `(function, known mean)`, or a list of such pairs."""


def answer(key: PRNGKeyArray, problem: Problem, n: Any, **options: Unpack[Options]) -> Estimate:
    """Run the problem, and warn the verb's caller if the result is unreliable."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"Unknown keyword {min(unknown)!r}. The options are {', '.join(Options.__annotations__)}."
        )
    points = as_choice(options.get("points", "iid"), "points", DESIGNS)
    gradient = as_choice(
        options.get("gradient", "likelihood_ratio"), "gradient", ("likelihood_ratio", "pathwise")
    )
    require(
        points == "iid" or problem.source.traits.mapped,
        f"points={points!r} needs a distribution with a map from uniforms or normals, but this one can only "
        "sample from a key. Use points='iid', a proposal such as jaxis.Gaussian, or give it a from_normal method.",
    )
    if gradient == "pathwise":
        problem = dataclasses.replace(problem, pathwise=True)
    if options.get("controls") is not None:
        problem = _with_controls(problem, options.get("controls"))
    estimate = run(problem, as_key(key), as_count(n), points)
    return announce(dataclasses.replace(estimate, proposal=problem.source), stacklevel=3)


def _with_controls(problem: Problem, controls: Any) -> Problem:
    single = isinstance(controls, tuple | list) and len(controls) == 2 and callable(controls[0])
    pairs: list[tuple[Callable[[Point], Any], Any]] = [controls] if single else controls
    if not isinstance(pairs, tuple | list) or not pairs or not all(_is_pair(pair) for pair in pairs):
        raise TypeError("controls must be a pair (function, known mean), or a list of such pairs.")
    means: list[Array] = []

    def stacked(x: Point) -> Array:
        values = []
        for function, known in pairs:
            value = function(x)
            for leaf, mean in zip(
                jax.tree.leaves(value), jax.tree.structure(value).flatten_up_to(known), strict=True
            ):
                require(
                    jnp.shape(as_float_array(mean, "A control's mean")) in ((), jnp.shape(leaf)),
                    f"A control returns shape {jnp.shape(leaf)}. Give one known mean for each entry, or one for all.",
                )
                values.append(jnp.ravel(leaf))
                means.append((mean, jnp.size(leaf)))  # pyright: ignore[reportArgumentType]
        return jnp.concatenate(values)

    staged = stage(stacked, "A control", problem.source.point)
    flat = [
        jnp.broadcast_to(as_float_array(mean, "A control's mean").ravel(), (size,)) for mean, size in means
    ]
    return dataclasses.replace(problem, controls=(staged, jnp.concatenate(flat)))


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[0])
