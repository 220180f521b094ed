"""The modes of an integrand: many quasi-Newton climbs, then Newton steps at each distinct summit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxis.adaptive.auto.budget import NEWTON_ROUNDS, PROBE_ROUNDS, STEP_FRACTIONS, Budget
from jaxis.adaptive.auto.landscape import Landscape, Points, choose, half_square
from jaxis.adaptive.auto.modes import Modes, distinct, principal_axes
from jaxis.adaptive.auto.slices import trace_shapes
from jaxis.adaptive.objectives import finite_or_absent

# Each axis gets the scale of the Gaussian that has fallen as far as the integrand at this many deviations.
_PROBE_DEVIATIONS = 5.0
_WIDEST = 3.0


class Climb(NamedTuple):
    z: Points
    height: Float[Array, " n"]
    slope: Points
    covariance: Float[Array, "n d d"]
    """BFGS's estimate of the inverse curvature."""
    radius: Float[Array, " n"]
    fresh: Array


def find_peaks(
    landscape: Landscape, starts: Points, levels: Array, budget: Budget
) -> tuple[Modes, Points, Array]:
    """The modes, and the end and the height of every climb."""

    def height(z: Points, _: Array | None = None) -> Array:
        flat = z.reshape(-1, z.shape[-1])
        return finite_or_absent(landscape.read(flat).level - half_square(flat)).reshape(z.shape[:-1])

    climb = _climb(landscape, starts, levels, budget.climbs)
    top, used = distinct(climb.z, climb.height, height, budget.modes)
    d, dtype = starts.shape[1], starts.dtype

    def newton(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        z, current, values, axes = state
        # The steps are a fraction of the scale along each coordinate with the others held.
        steps = (1e-5 if dtype == jnp.float64 else 2e-2) * jnp.sum(axes**2 * values[:, None], axis=-1) ** -0.5
        slope, hessian = landscape.curvature(z, jnp.maximum(steps, 8 * jnp.finfo(dtype).eps * jnp.abs(z)))
        known = jnp.all(jnp.isfinite(hessian), axis=(1, 2))
        new_values, new_axes = jax.vmap(principal_axes)(
            jnp.eye(d, dtype=dtype) - choose(known, hessian, 0 * axes)
        )
        values = choose(known, jnp.maximum(jnp.abs(new_values), _WIDEST**-2), values)
        axes = choose(known, new_axes, axes)
        step = jnp.einsum("kij,kj->ki", axes, jnp.einsum("kij,ki->kj", axes, slope - z) / values)
        trials = z + np.array(STEP_FRACTIONS, dtype)[:, None, None] * jnp.nan_to_num(step, posinf=0, neginf=0)
        heights = height(trials)
        best = jnp.argmax(heights, axis=0), jnp.arange(len(z))
        better = heights[best] > current
        return (choose(better, trials[best], z), jnp.maximum(heights[best], current), values, axes), None

    values, axes = jax.vmap(principal_axes)(jnp.nan_to_num(jnp.linalg.inv(climb.covariance[top])))
    start = climb.z[top], climb.height[top], jnp.maximum(values, _WIDEST**-2), axes
    z, summit, values, axes = jax.lax.scan(newton, start, length=NEWTON_ROUNDS)[0]

    def probe(scales: Array, _: None) -> tuple[Array, None]:
        """Curvature misleads at a cusp, a plateau or an edge. The fall on the gentler side does not."""
        offsets = _PROBE_DEVIATIONS * (axes * scales[:, None]).mT
        fall = summit[:, None] - jnp.max(height(z[:, None] + jnp.stack([offsets, -offsets])), axis=0)
        change = jnp.clip(_PROBE_DEVIATIONS * jnp.maximum(2 * fall, 1e-6) ** -0.5, 0.3, 10)
        return jnp.minimum(scales * jnp.where(jnp.isnan(change), 1, change), _WIDEST), None

    scales = jax.lax.scan(probe, values**-0.5, length=PROBE_ROUNDS)[0]
    warps, log_areas = trace_shapes(height, z, summit, axes * scales[:, None], values**-0.5 / scales)
    log_masses = jnp.where(used, summit + log_areas + jnp.sum(jnp.log(scales), axis=1), -jnp.inf)
    return Modes(z, axes, scales, log_masses, warps), climb.z, climb.height


def _climb(landscape: Landscape, starts: Points, levels: Array, steps: int) -> Climb:
    """BFGS from every start at once. A trust radius replaces the line search, so each step is one gradient."""
    n, d = starts.shape
    has_gradient, eye = landscape.has_gradient(starts), jnp.eye(d, dtype=starts.dtype)

    def step(state: Climb, _: None) -> tuple[Climb, None]:
        move = jnp.sum(state.covariance * state.slope[:, None], axis=-1)
        length = jnp.linalg.norm(move, axis=1)
        move *= jnp.minimum(state.radius / length, 1)[:, None]
        move, length = jnp.nan_to_num(move), jnp.minimum(length, state.radius)
        z = state.z + move
        level, slope = landscape.slopes(z, has_gradient)
        height, slope = level - half_square(z), slope - z
        finite = jnp.isfinite(height) & jnp.all(jnp.isfinite(slope), axis=1)

        change = state.slope - slope
        bend = jnp.sum(move * change, axis=1)
        curved = finite & (bend > 1e-6 * length * jnp.linalg.norm(change, axis=1)) & (length > 0)
        guess = (bend / jnp.sum(change**2, axis=1))[:, None, None] * eye
        covariance = choose(state.fresh, guess, state.covariance)
        pulled = jnp.sum(covariance * change[:, None], axis=-1) / bend[:, None]
        gain = (1 + jnp.sum(pulled * change, axis=1)) / bend
        half = move[:, :, None] * (0.5 * gain[:, None] * move - pulled)[:, None]
        covariance += half + half.mT
        curved &= jnp.all(jnp.isfinite(covariance), axis=(1, 2))

        # The first step stays where it is, to read the slope there.
        accepted = finite & ((height > state.height) | (length == 0))
        stretch = jnp.where(accepted & (length > 0) & (length < state.radius), 2, 1).astype(z.dtype)
        return Climb(
            z=choose(accepted, z, state.z),
            height=jnp.where(accepted, height, state.height),
            slope=choose(accepted, slope, state.slope),
            covariance=choose(curved, covariance, stretch[:, None, None] * state.covariance),
            radius=jnp.where(accepted, jnp.maximum(state.radius, 2 * length), 0.4 * length),
            fresh=state.fresh & ~curved,
        ), None

    heights = finite_or_absent(levels - half_square(starts))
    first = Climb(
        starts,
        heights,
        0 * starts,
        jnp.tile(eye, (n, 1, 1)),
        jnp.full(n, 0.5, starts.dtype),
        jnp.ones(n, bool),
    )
    return jax.lax.scan(step, first, length=steps + 1)[0]
