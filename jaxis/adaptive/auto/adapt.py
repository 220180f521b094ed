"""The automatic proposal: explore, find the modes, improve the mixture, and let pilots choose."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxis.adaptive.auto.budget import Budget, share
from jaxis.adaptive.auto.design_points import find_design_points
from jaxis.adaptive.auto.landscape import Landscape, choose, half_square
from jaxis.adaptive.auto.modes import pick_starts
from jaxis.adaptive.auto.peaks import find_peaks
from jaxis.adaptive.auto.rounds import enrich, improve
from jaxis.adaptive.auto.surveys import best_candidate, survey
from jaxis.distributions.tilt import Tilt
from jaxis.engine.problem import Problem
from jaxis.engine.run import run
from jaxis.points.counter import Seed, random_words, seed_from_key, substream
from jaxis.weights.estimate import Estimate
from jaxis.weights.verdict import Fault, flag

# Weights are multiples of this, so that no stratum of the Sobol' points straddles two components.
_GRID = 256
_PLAIN_SHARE = 0.1
_EXPLORING_SCALES = (1.5, 2.5, 4.0)


def run_adaptively(problem: Problem, key: PRNGKeyArray, n: int, points: str) -> tuple[Problem, Estimate]:
    """The problem with the proposal that was found, and its estimate, from n evaluations in all."""
    budget = share(n, problem.source.noise_size)
    if budget is None:
        return problem, run(problem, key, n, points)
    tilt, faults = search(jax.lax.stop_gradient(problem), key, budget)
    problem = dataclasses.replace(problem, tilt=tilt)
    return problem, run(
        problem, key, budget.final, "net" if points == "sobol" else points, budget.search, faults
    )


@functools.partial(jax.jit, static_argnames="budget")
def search(problem: Problem, key: PRNGKeyArray, budget: Budget) -> tuple[Tilt, Int[Array, ""]]:
    """The best tilt found, and the faults that the search saw."""
    with jax.default_matmul_precision("highest"):
        return _search(Landscape(problem), substream(seed_from_key(key), "search"), budget)


def _search(landscape: Landscape, seed: Seed, budget: Budget) -> tuple[Tilt, Int[Array, ""]]:
    seeds = jnp.stack(random_words(seed, 0, 0, budget.rounds + 6), axis=-1)

    def surveys(tilts: Tilt, seeds: Array) -> object:
        return jax.lax.map(lambda pair: survey(landscape, *pair, budget.pilot), (tilts, seeds))

    plain = _spheres(landscape, budget, (1.0,))
    explorers = _stack(plain, _spheres(landscape, budget, _EXPLORING_SCALES))
    explored = surveys(explorers, seeds[:2])
    z, levels = explored.z.reshape(-1, budget.dimension), explored.level.ravel()
    starts = pick_starts(landscape, z, levels, budget.starts)
    find = find_design_points if landscape.event else find_peaks
    modes, ends, heights = find(landscape, z[starts], levels[starts], budget)

    # The last slot is kept for the standard normal, which learns whatever has no mode to speak of.
    found = jax.tree.map(
        lambda x: jnp.pad(x, [(0, budget.components - len(x))] + [(0, 0)] * (x.ndim - 1)), modes.as_tilt()
    )
    found = jax.tree.map(lambda new, old: choose(found.weights > 0, new, old), found, plain)
    last = jnp.arange(budget.components) == budget.components - 1
    mode_weights = jnp.pad(modes.as_tilt().weights, (0, budget.components - budget.modes))
    laplace = _weighted(found, mode_weights + last * jnp.all(mode_weights == 0))
    halfway = budget.rounds // 3

    def one_round(tilt: Tilt, index: Array) -> tuple[Tilt, Tilt]:
        better, seen, log_ratio = improve(landscape, tilt, seeds[6 + index], budget.batch)
        enriched = enrich(landscape, better, seen, log_ratio, seeds[5])
        return jax.tree.map(lambda new, old: jnp.where(index == halfway, new, old), enriched, better), better

    start = _weighted(found, mode_weights + _PLAIN_SHARE * last)
    path = jax.lax.scan(one_round, start, jnp.arange(budget.rounds))[1]
    refined, enriched = (jax.tree.map(lambda x, i=i: x[i], path) for i in (halfway, -1))
    adapted = _stack(_on_grid(laplace, 0), _on_grid(refined, 3e-4), _on_grid(enriched, 1e-4))
    candidates, pilots = jax.tree.map(
        lambda *parts: jnp.concatenate(parts), (explorers, explored), (adapted, surveys(adapted, seeds[2:5]))
    )
    best, log_total = best_candidate(landscape, candidates, pilots, budget.final)
    tilt = jax.tree.map(lambda x: x[best], candidates)

    # A summit that no component covers, and that is not far below the highest, is a mode left out.
    log_terms = heights + half_square(ends) + jax.vmap(tilt.log_ratio)(ends) - log_total
    left_out = jnp.any((log_terms > np.log(budget.final)) & (heights > jnp.max(heights) - 7))
    return tilt, flag(Fault.NOT_FINITE, jnp.any(jnp.isnan(explored.level[0]))) | flag(
        Fault.MODE_LEFT_OUT, left_out
    )


def _spheres(landscape: Landscape, budget: Budget, scales: tuple[float, ...]) -> Tilt:
    """An even mixture of centred normals."""
    d, dtype = budget.dimension, landscape.point.dtype
    used = jnp.arange(budget.components) < len(scales)
    scale = jnp.asarray(np.resize(scales, budget.components), dtype)
    eye = jnp.eye(d, dtype=dtype)
    means = jnp.zeros((budget.components, d), dtype)
    return Tilt(
        used.astype(dtype) / len(scales),
        means,
        scale[:, None, None] * eye,
        eye / scale[:, None, None],
        d * jnp.log(scale),
    )


def _weighted(tilt: Tilt, weights: Array) -> Tilt:
    return dataclasses.replace(tilt, weights=(weights / jnp.sum(weights)).astype(tilt.means.dtype))


def _on_grid(tilt: Tilt, negligible: float) -> Tilt:
    counts = jnp.where(tilt.weights > negligible, jnp.maximum(jnp.round(_GRID * tilt.weights), 1), 0)
    return _weighted(tilt, counts.at[jnp.argmax(counts)].add(_GRID - jnp.sum(counts)))


def _stack(*tilts: Tilt) -> Tilt:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *tilts)
