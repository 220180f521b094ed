"""Refuse a derivative that sampling would get wrong: that of a jump which moves with a parameter.

Automatic differentiation sees no slope at such a jump, though mass flows across it. The trace shows whether
there can be one. Since `where(x > t, x - t, 0)` looks the same there, a numerical search settles the doubt.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from jaxis.distributions.base import Point
from jaxis.engine.problem import Problem
from jaxis.points.counter import Seed, substream
from jaxis.points.noise import random_noise
from jaxis.staging.dependence import Depends, dependence

_MESSAGE = (
    "The integrand jumps at a place that moves with the parameter being differentiated, so the sampled "
    "gradient would be wrong. For P(g(X) < 0) use jaxis.probability, which differentiates the boundary too. "
    "Otherwise move the parameter into the target's density and keep the default gradient, or smooth the jump."
)
_SEGMENTS, _CELLS, _ZOOMS = 16, 16, 4
_STRETCH = 3.0

Parameters = dict[int, Any]


def refuse_moving_jumps(
    rebuild: Callable[[Parameters], Problem], parameters: Parameters, frozen: Problem, seed: Seed
) -> tuple[Array | None, bool]:
    """A guard, and whether f's first output moves with both the parameters and a continuous point.

    The guard is None if there can be no moving jump, or else a zero whose computation raises if the search
    finds one. A jump that the trace alone proves raises at once. `rebuild` makes the problem from the parameters.
    """
    source, noise = frozen.source, frozen.source.noise.normal
    parameters = jax.lax.stop_gradient(parameters)
    noises = random_noise(substream(seed, "jumps"), 0, 2 * _SEGMENTS, noise.shape[0], noise.dtype)
    one_noise = jax.tree.map(lambda view: view[0], noises)

    def integrand(parameters: Parameters, x: Point) -> tuple[Any, list[Array]]:
        problem = rebuild(parameters)
        if problem.moves_draws:
            moved, still = (p.source.pathwise(one_noise, source)[0] for p in (problem, frozen))
            x = jax.tree.map(
                lambda x, moved, still: x + (moved - still) if _is_float(x) else x, x, moved, still
            )
        else:
            x = problem.target.follow(x, frozen.target)[0]
        edges_matter = not (problem.target.traits.known_edges or problem.moves_draws)
        log_densities = [problem.target.log_density(x)] if edges_matter else []
        return problem.values(x) if problem.f is None else problem.f(x), log_densities + (
            [] if problem.log_factor is None else [problem.log_factor(x)]
        )

    def mark(leaf: Any) -> Depends:
        return (
            Depends.POINT | Depends.SLOPE
            if _is_float(leaf) and not source.traits.discrete
            else Depends.NOTHING
        )

    marks = (jax.tree.map(lambda _: Depends.PARAMETER, parameters), jax.tree.map(mark, source.point))
    outputs = dependence(integrand, (parameters, source.point), marks)
    moves = Depends.PARAMETER | Depends.SLOPE in outputs[0]
    suspects = [output for output in outputs if Depends.MOVING_STEP in output]
    if not suspects:
        return None, moves
    if any(Depends.SLOPE not in output for output in suspects):
        raise ValueError(_MESSAGE)
    found = _search(integrand, parameters, jax.vmap(frozen.sampled.transform)(noises))
    return eqx.error_if(jnp.zeros(()), found, _MESSAGE), moves


def _search(
    integrand: Callable[[Parameters, Point], Any], parameters: Parameters, points: Point
) -> Bool[Array, ""]:
    """Zoom in on the roughest place between each pair of points. A jump that stays rough is one that is fixed."""

    def height(parameters: Parameters, ends: Point, position: Array) -> Array:
        x = jax.tree.map(
            lambda e: e[0] + position.astype(e.dtype) * (e[1] - e[0]) if _is_float(e) else e[0], ends
        )
        values, log_densities = integrand(parameters, x)
        rows = ravel_pytree(jax.tree.map(lambda v: jnp.real(v) + jnp.imag(v) + 0.0, values))[0]
        return jnp.concatenate(
            [rows, *(jnp.maximum(log_density, -1e9)[None] for log_density in log_densities)]
        )

    def roughness(heights: Array) -> Array:
        """How far each cell's rise is from the mean of its neighbours', by cell and row."""
        return jnp.nan_to_num(jnp.abs(jnp.diff(heights, 3, axis=0)) / 2, posinf=0)

    def moving_jump(ends: Point) -> Bool[Array, ""]:
        def heights(parameters: Parameters, start: Array, width: Array) -> Array:
            grid = start + width * jnp.arange(-1, _CELLS + 2) / _CELLS
            return jax.vmap(functools.partial(height, parameters, ends))(grid)

        def zoom(interval: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
            start, width = interval
            seen = heights(parameters, start, width)
            size, rough = jnp.max(jnp.nan_to_num(jnp.abs(seen), posinf=0), axis=0), roughness(seen)
            cell = jnp.argmax(jnp.max(rough / (size + jnp.finfo(size.dtype).tiny), axis=1))
            return (start + width * cell / _CELLS, width / _CELLS), (
                start,
                width,
                size,
                jnp.max(rough, axis=0),
            )

        whole = jnp.asarray((1 - _STRETCH) / 2), jnp.asarray(_STRETCH)
        starts, widths, sizes, roughs = jax.lax.scan(zoom, whole, length=_ZOOMS)[1]
        # A kink's roughness shrinks with the cells, and a jump's does not.
        jump = (
            (roughs[-1] > 0.5 * roughs[-2])
            & (roughs[-1] > 0.5 * roughs[-3])
            & (roughs[-1] > 1e-3 * sizes[-2])
        )

        def gone(relative: Array, absolute: Array) -> Array:
            nudged = jax.tree.map(
                lambda p: p + (relative * p + jnp.copysign(absolute, p)).astype(p.dtype), parameters
            )
            seen = heights(nudged, starts[-1], widths[-1])
            return jnp.all(jnp.isfinite(seen), axis=0) & (jnp.max(roughness(seen), axis=0) < 0.1 * roughs[-1])

        return jnp.any(jump & jax.vmap(gone)(jnp.array([0.02, 0.0]), jnp.array([0.0, 0.05])))

    return jnp.any(jax.vmap(moving_jump)(jax.tree.map(lambda x: x.reshape(-1, 2, *x.shape[1:]), points)))


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)
