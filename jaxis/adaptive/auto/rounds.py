"""Improve a mixture on its own draws, by natural-gradient steps on the variance."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg
from jaxtyping import Array, Float

from jaxis.adaptive.auto.landscape import Landscape, Points, choose, half_square
from jaxis.adaptive.auto.surveys import Survey
from jaxis.adaptive.auto.tilts import heavy_tailed, reweighted
from jaxis.adaptive.objectives import normalized, score_coefficients, steepest_power
from jaxis.distributions.tilt import Tilt
from jaxis.weights.terms import ratio

_EXPLORING_SHARE = 0.5
# The most that one step may change a variance, and move a mean in deviations.
_MOST_SHRINKAGE, _MOST_GROWTH, _LONGEST_SHIFT = 0.8, 2.0, 3.0
_BACKGROUND = 0.15
_ELITE = 0.15
_LEAST_WEIGHT, _SPARE_WEIGHT, _NEW_WEIGHT = 1e-6, 3e-4, 0.03


def adapt_mixture(
    landscape: Landscape, start: Tilt, survey: Callable[[Tilt, Array], Survey], rounds: int
) -> tuple[Tilt, Tilt]:
    """The mixture after a third of the rounds, and at the end, when its spare components are in use too."""
    first, last = rounds // 3, max(rounds - 3, rounds // 3)
    most = -(-len(start.weights) // (last - first + 1))

    def one_round(state: tuple[Tilt, Tilt], index: Array) -> tuple[tuple[Tilt, Tilt], None]:
        # The last steps are short, so that they average their noise.
        rate = jnp.minimum((rounds - index) / 5, 1).astype(start.means.dtype)
        tilt, seen, log_ratio = _improve(landscape, state[1], lambda tilt: survey(tilt, index), rate)
        refined = jax.tree.map(lambda new, old: jnp.where(index == first, new, old), tilt, state[0])
        added = jnp.where((first <= index) & (index <= last), most, 0)
        return (refined, _enrich(landscape, tilt, seen, log_ratio, added)), None

    return jax.lax.scan(one_round, (start, start), jnp.arange(rounds))[0]


def _improve(
    landscape: Landscape, tilt: Tilt, survey: Callable[[Tilt], Survey], rate: Array
) -> tuple[Tilt, Survey, Array]:
    """The mixture after one batch of evaluations, the batch, and its log(standard normal / sampler)."""
    live = tilt.weights > 0
    # Every component gets draws to learn from, however little weight it has.
    sampler = heavy_tailed(reweighted(tilt, tilt.weights + live / jnp.sum(live)), _EXPLORING_SHARE)
    seen = survey(sampler)
    log_ratio = jax.vmap(sampler.log_ratio)(seen.z)
    order = jnp.argsort(seen.level) if landscape.event else None
    # In many dimensions a second step on the same draws would fit their noise.
    steps = max(3 - seen.z.shape[1] // 6, 1)
    tilt = jax.lax.fori_loop(
        0, steps, lambda _, tilt: _step(landscape, tilt, seen, log_ratio, order, rate), tilt
    )
    return tilt, seen, log_ratio


def _enrich(landscape: Landscape, tilt: Tilt, seen: Survey, log_ratio: Array, most: Array) -> Tilt:
    """Put up to `most` spare components at the heaviest draws, each shaped like the component nearest there."""
    d = seen.z.shape[1]
    log_densities = _log_densities(tilt, seen.z)[1] + jnp.log(tilt.weights)[:, None]
    # What each draw adds to the variance.
    excess = 2 * landscape.log_size(seen.level) - _log_mixture(log_densities, log_ratio) + log_ratio
    merit, picks = jax.lax.top_k((excess - jnp.max(excess)).astype(jnp.float32), len(tilt.weights))
    spare = tilt.weights < _SPARE_WEIGHT
    rank = jnp.maximum(jnp.cumsum(spare) - 1, 0)
    spare &= (rank < most) & (merit[rank] > -jnp.inf)
    parents = jax.tree.map(lambda x: x[jnp.argmax(log_densities[:, picks[rank]], axis=0)], tilt)
    # In many dimensions most of a draw's offset is chance, not a sign of where mass lies.
    means = parents.means + (seen.z[picks[rank]] - parents.means) * min(1, (6 / d) ** 0.5)
    children = dataclasses.replace(parents, weights=jnp.full_like(tilt.weights, _NEW_WEIGHT), means=means)
    tilt = jax.tree.map(lambda new, old: choose(spare, new, old), children, tilt)
    return dataclasses.replace(tilt, weights=tilt.weights / jnp.sum(tilt.weights))


def _log_densities(
    tilt: Tilt, z: Points
) -> tuple[Float[Array, "components d n"], Float[Array, "components n"]]:
    """Each component's whitened points, and its log density over the standard normal's."""
    y = tilt.inverses @ (z.T - tilt.means[:, :, None])
    return y, half_square(z) - 0.5 * jnp.einsum("kdn,kdn->kn", y, y) - tilt.log_volumes[:, None]


def _log_mixture(log_parts: Float[Array, "components n"], log_ratio: Array) -> Float[Array, " n"]:
    """With the sampler as a background, as heavy tails will be in the end. A stray draw then pulls no Gaussian."""
    return jnp.logaddexp(jax.nn.logsumexp(log_parts, axis=0), np.log(_BACKGROUND).item() - log_ratio)


def _step(
    landscape: Landscape, tilt: Tilt, seen: Survey, log_ratio: Array, order: Array | None, rate: Array
) -> Tilt:
    y, log_densities = _log_densities(tilt, seen.z)
    log_mixture = _log_mixture(log_densities + jnp.log(tilt.weights)[:, None], log_ratio)
    # These weights make the batch a sample of each component.
    log_shares = log_densities + log_ratio
    log_terms = landscape.log_size(seen.level) - log_mixture
    aims = jnp.broadcast_to(log_terms, log_shares.shape)
    if order is not None:
        # A component that seldom reaches the event aims at its own draws that come nearest.
        reached = jnp.cumsum(normalized(log_shares)[:, order], axis=1)
        threshold = seen.level[order][jnp.argmax(reached >= _ELITE, axis=1), None]
        aims = jnp.where((seen.level < 0) | (seen.level < threshold), -log_mixture, -jnp.inf)

    power = steepest_power(aims, log_shares)
    coefficients = score_coefficients(aims, power[:, None], log_shares)
    shift, stretch = jax.vmap(_denoised)(y, coefficients, rate / jnp.maximum(power, 1))
    # A component that found nothing looks further afield.
    stretch = choose(
        jnp.any(aims > -jnp.inf, axis=1), stretch, 1.1 * jnp.eye(y.shape[1], dtype=y.dtype) + 0 * stretch
    )

    weights = normalized(jnp.log(tilt.weights) + jax.nn.logsumexp(log_terms + log_shares, axis=1))
    weights = jnp.where(jnp.any(weights > 0), weights, tilt.weights)
    weights = jnp.where(tilt.weights > 0, jnp.maximum(weights, _LEAST_WEIGHT), 0)
    moved = Tilt(
        weights=weights / jnp.sum(weights),
        means=tilt.means + jnp.einsum("kij,kj->ki", tilt.factors, shift),
        factors=tilt.factors @ stretch,
        inverses=linalg.solve_triangular(stretch, tilt.inverses, lower=True),
        log_volumes=tilt.log_volumes + jnp.sum(jnp.log(jnp.diagonal(stretch, axis1=1, axis2=2)), axis=1),
    )
    sound = jnp.isfinite(moved.log_volumes + jnp.sum(moved.means, axis=1))
    kept = jax.tree.map(lambda new, old: choose(sound & (tilt.weights > 0), new, old), moved, tilt)
    return dataclasses.replace(kept, weights=moved.weights)


def _denoised(y: Float[Array, "d n"], coefficients: Float[Array, " n"], rate: Array) -> tuple[Array, Array]:
    """A step for the mean and a triangular one for the factor, less what sampling noise alone would give.

    In many dimensions nearly all of a raw step is noise. A triangular factor keeps the order of the axes.
    """
    d, eye = len(y), jnp.eye(len(y), dtype=y.dtype)
    noise = jnp.sum(coefficients**2)

    def shrunk(x: Array, expected: Array) -> Array:
        return x * jnp.maximum(1 - ratio(expected, jnp.sum(x**2)), 0)

    shift = y @ coefficients
    excess = (y * coefficients) @ y.T - shift[:, None] * shift * rate
    lead = jnp.arange(d) == 0
    shift = shrunk(shift * lead, noise) + shrunk(shift * ~lead, (d - 1) * noise)
    diagonal = jnp.diagonal(excess)
    common = jnp.sum(diagonal * ~lead) / max(d - 1, 1)
    diagonal = (
        shrunk(diagonal * lead, 2 * noise)
        + shrunk(common, 2 * noise / max(d - 1, 1)) * ~lead
        + shrunk((diagonal - common) * ~lead, 2 * max(d - 2, 0) * noise)
    )
    # Noise alone spreads the eigenvalues as Marchenko and Pastur found, and overstates one that stands out.
    coupling, crowding = excess * (1 - eye), (d - 1) * jnp.maximum(noise, jnp.max(coefficients) / 3)
    values, vectors = jnp.linalg.eigh(coupling)
    cleaned = jnp.sign(values) * jnp.sqrt(jnp.maximum((values - crowding) ** 2 - 5 * crowding, 0))
    spiked = (vectors * jnp.where((values > 0) | (crowding < 0.3), cleaned, 0)) @ vectors.T * (1 - eye)
    change = rate * (jnp.diag(diagonal) + spiked + shrunk(coupling - spiked, 1.2 * d * (d - 1) * noise))

    extremes = jnp.linalg.eigvalsh(change)
    excess_step = jnp.maximum(-extremes[0] / _MOST_SHRINKAGE, extremes[-1] / _MOST_GROWTH)
    shift *= rate / jnp.maximum(rate * jnp.linalg.norm(shift) / _LONGEST_SHIFT, 1)
    return shift, jnp.linalg.cholesky(eye + change / jnp.maximum(excess_step, 1))
