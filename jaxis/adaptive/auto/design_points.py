"""The modes of an event: the likeliest points of its boundary, and the boundary's shape there."""

import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array

from jaxis.adaptive.auto.budget import Budget
from jaxis.adaptive.auto.landscape import Landscape, Points, choose, half_square
from jaxis.adaptive.auto.modes import Modes, distinct, principal_axes
from jaxis.adaptive.objectives import finite_or_absent

# Outside the event, the height falls as a Gaussian of this precision in the distance from it.
_STIFFNESS = 25.0
# Into the event the density falls only exponentially, so the scale is matched this far out.
_DEVIATIONS = 6.0
_WIDEST = 1.6


def find_design_points(
    landscape: Landscape, starts: Points, levels: Array, budget: Budget
) -> tuple[Modes, Points, Array]:
    """The modes, and the end and the height of every search."""
    z, level, slope = _project(landscape, starts, levels, budget.climbs)
    steepness = jnp.linalg.norm(slope, axis=1)

    def soft_height(z: Points, level: Array, steepness: Array) -> Array:
        distance = jnp.where(level < 0, 0, level / steepness)
        return finite_or_absent(-half_square(z) - _STIFFNESS / 2 * distance**2)

    heights = soft_height(z, level, steepness)
    top, used = distinct(
        z, heights, lambda y, top: soft_height(y, landscape.read(y).level, steepness[top]), budget.modes
    )
    centers, d = z[top], z.shape[1]
    # Without a slope, the way into the event is taken to be away from the origin.
    inward = choose(steepness[top] > 0, -slope[top], centers)
    inward /= jnp.linalg.norm(inward, axis=1, keepdims=True)
    beta = jnp.sum(inward * centers, axis=1)

    hessian = landscape.curvature(centers, jnp.full_like(centers, 1e-5 if z.dtype == jnp.float64 else 1e-2))[
        1
    ]
    bend = jnp.nan_to_num((beta / steepness[top])[:, None, None] * hessian, posinf=0, neginf=0)
    across = inward[:, :, None] * inward[:, None]
    along = jnp.eye(d, dtype=z.dtype) - across
    precision = along + jnp.clip(along @ bend @ along, -1e2 / d, 1e2 / d) + 1e3 * across
    values, axes = jax.vmap(principal_axes)(jnp.nan_to_num(precision))
    # The normal leads however the boundary bends.
    scales = jnp.maximum(values, _WIDEST**-2) ** -0.5
    scales = jnp.where(scales < 1, scales**0.7, scales)
    depth = jnp.maximum(beta, 0)
    scales = scales.at[:, 0].set((jnp.hypot(depth, _DEVIATIONS) - depth) / _DEVIATIONS)

    log_masses = special.log_ndtr(-beta) + jnp.sum(jnp.log(scales[:, 1:]), axis=1)
    log_masses += heights[top] + beta**2 / 2
    # An event that holds the origin is best sampled from there.
    modes = Modes(choose(beta > 0, centers, 0 * centers), axes, scales, jnp.where(used, log_masses, -jnp.inf))
    return modes, z, heights


def _project(landscape: Landscape, starts: Points, levels: Array, steps: int) -> tuple[Points, Array, Points]:
    """Newton steps onto the boundary, with damped slides along it toward the origin (Hasofer and Lind 1974)."""
    has_gradient = landscape.has_gradient(starts)

    def step(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        trial, (z, level, slope), last_slide, damping = state[0], state[1:4], *state[4:]
        new_level, new_slope = landscape.slopes(trial, has_gradient)
        steepness = jnp.linalg.norm(new_slope, axis=1, keepdims=True)
        usable = jnp.isfinite(new_level) & jnp.isfinite(steepness[:, 0]) & (steepness[:, 0] > 0)
        normal = new_slope / steepness
        slide = jnp.sum(trial * normal, axis=1, keepdims=True) * normal - trial
        overshot = jnp.sum(slide * last_slide, axis=1) < 0
        damping = jnp.where(overshot | ~usable, damping / 2, jnp.minimum(1.3 * damping, 1))
        limit = 1.5 + jnp.linalg.norm(trial, axis=1, keepdims=True) / 2
        proposed = (
            trial
            + damping[:, None] * slide
            - jnp.clip(new_level[:, None] / steepness, -limit, limit) * normal
        )
        kept = choose(usable, trial, z), jnp.where(usable, new_level, level), choose(usable, new_slope, slope)
        return (
            choose(usable, proposed, (z + trial) / 2),
            *kept,
            choose(usable, slide, last_slide),
            damping,
        ), None

    first = starts, starts, levels, 0 * starts, 0 * starts, jnp.full(len(starts), 0.5, starts.dtype)
    return jax.lax.scan(step, first, length=steps + 1)[0][1:4]
