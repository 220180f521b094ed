"""From a user's functions and distributions to a `Problem`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxis.distributions.base import Distribution, Point, shapes
from jaxis.distributions.convert import as_distribution, is_log_density
from jaxis.engine.devices import without_mesh
from jaxis.engine.problem import Problem
from jaxis.inputs import require
from jaxis.staging.staged import Staged, stage


@without_mesh()
def pose(
    f: Callable[[Point], Any] | None,
    target: Any,
    proposal: Any,
    *,
    log_factor: Callable[[Point], Any] | None = None,
    lebesgue: bool = False,
    self_normalize: bool = False,
    names: tuple[str, str, str] = ("f", "target", "log_likelihood"),
) -> Problem:
    """The integral of `f * exp(log_factor)` against a target, or over the proposal's support without one.

    A bare log density as the target takes the place of `log_factor`. `names` are what errors call `f`,
    `target` and `log_factor`.
    """
    f_name, target_name, factor_name = names
    if log_factor is None and is_log_density(target):
        require(
            proposal is not None,
            f"{target_name} is a bare log density, which cannot be sampled. Give a proposal to draw from.",
        )
        target, log_factor, factor_name, self_normalize = None, target, target_name, True
    proposal = None if proposal is None else as_distribution(proposal, "proposal")
    if target is None and proposal is not None:
        support = Problem(proposal).drawing_from(proposal)
        problem = Problem(support.source, tilt=support.tilt, lebesgue=True)
    else:
        problem = Problem(as_distribution(target, target_name), lebesgue=lebesgue)
        if proposal is not None:
            _check_match(problem.target, proposal, target_name)
            problem = problem.drawing_from(proposal)
    point = problem.source.point
    return dataclasses.replace(
        problem,
        f=None if f is None else stage(f, f_name, point),
        log_factor=None
        if log_factor is None
        else stage_scalar(log_factor, factor_name, point, "log density"),
        self_normalize=self_normalize,
    )


@without_mesh()
def stage_scalar(function: Callable[[Point], Any], name: str, point: Any, what: str) -> Staged:
    """Stage a function that must return one real number."""

    def scalar(x: Point) -> jax.Array:
        result = function(x)
        leaves = jax.tree.leaves(result)
        if len(leaves) != 1 or jnp.size(leaves[0]) != 1:
            raise ValueError(
                f"{name} must return one {what} per point, but returned shape "
                f"{jax.tree.map(jnp.shape, result)}. Sum over the coordinates."
            )
        number = jnp.reshape(leaves[0], ())
        if not jnp.isdtype(number.dtype, ("real floating", "integral")):
            raise TypeError(
                f"{name} must return a real number, its {what}, but returned dtype {number.dtype}."
            )
        return number.astype(jnp.promote_types(number.dtype, jnp.float32))

    return stage(scalar if callable(function) else function, name, point)


def _check_match(target: Distribution, proposal: Distribution, name: str) -> None:
    require(
        shapes(target) == shapes(proposal),
        f"Points of the {name} have shape {shapes(target)}, but those of the proposal have shape "
        f"{shapes(proposal)}. Give both the same shape.",
    )
    require(
        {target.traits.discrete, proposal.traits.discrete} != {True, False},
        f"One of the {name} and the proposal is discrete and the other continuous. Use two of the same kind.",
    )
