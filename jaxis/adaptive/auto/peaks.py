"""The modes of an integrand: many climbs, then Newton steps at each distinct summit."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxis.adaptive.auto.budget import GRADIENT_COST, NEWTON_ROUNDS, PROBE_ROUNDS, STEP_FRACTIONS, Budget
from jaxis.adaptive.auto.climbing import climb
from jaxis.adaptive.auto.landscape import Landscape, Points, choose, half_square
from jaxis.adaptive.auto.modes import Ends, Modes, distinct, pick_starts, principal_axes
from jaxis.adaptive.auto.slices import trace_shapes
from jaxis.adaptive.objectives import finite_or_absent

# Each axis gets the scale of the Gaussian that has fallen as far as the integrand at this many deviations.
_PROBE_DEVIATIONS = 5.0
_WIDEST = 3.0


def find_peaks(landscape: Landscape, z: Points, levels: Array, budget: Budget) -> tuple[Modes, Ends]:
    """The modes that the explored points lead to, and where every climb ended.

    A narrow mode's slopes are steep, so the few points on them are not high. They are higher than the known
    modes explain, though, and that is where a second wave starts.
    """
    heights = finite_or_absent(levels - half_square(z))

    def wave(starts: Array, _: None) -> tuple[Array, tuple[Modes, Ends]]:
        modes, ends = _one_wave(landscape, z[starts], levels[starts], budget)
        falls = half_square((z - modes.centers[:, None]) @ modes.axes / modes.scales[:, None])
        summits = jnp.where(modes.log_masses > -jnp.inf, ends.heights[-budget.modes :], -jnp.inf)
        surprise = jnp.clip(
            finite_or_absent(heights - jnp.max(summits[:, None] - falls, axis=0)), -1e37, 1e37
        )
        return jax.lax.top_k(surprise.astype(jnp.float32), budget.starts)[1], (modes, ends)

    found = jax.lax.scan(wave, pick_starts(landscape, z, levels, budget.starts), length=budget.waves)[1]
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)


def _one_wave(landscape: Landscape, starts: Points, levels: Array, budget: Budget) -> tuple[Modes, Ends]:
    def height(z: Points, _: Array | None = None) -> Array:
        flat = z.reshape(-1, z.shape[-1])
        return finite_or_absent(landscape.read(flat).level - half_square(flat)).reshape(z.shape[:-1])

    has_gradient = landscape.has_gradient(starts)
    many = climb(landscape, starts, levels - half_square(starts), budget.climbs // 2, has_gradient)
    top, used, stray = distinct(many.z, many.height, height, budget.modes)
    # The other half of the effort goes to the few. Differences need enough points to share their cost.
    width = max(budget.modes, starts.shape[1] // GRADIENT_COST + 1) if landscape.black_box else budget.modes
    top, steps = jnp.resize(top, (width,)), (budget.climbs - budget.climbs // 2) * budget.starts // width - 1
    few = climb(landscape, many.z[top], many.height[top], steps, has_gradient)
    few = jax.tree.map(lambda x: x[: budget.modes], few)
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

    values, axes = jax.vmap(principal_axes)(jnp.nan_to_num(jnp.linalg.inv(few.covariance)))
    start = few.z, few.height, jnp.maximum(values, _WIDEST**-2), axes
    z, summit, values, axes = jax.lax.scan(newton, start, length=NEWTON_ROUNDS)[0]

    def probe(state: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], None]:
        """Curvature misleads at a cusp, a plateau or an edge. The fall on the gentler side does not."""
        scales, last_scales, last_fall = state
        offsets = _PROBE_DEVIATIONS * (axes * scales[:, None]).mT
        fall = summit[:, None] - jnp.max(height(z[:, None] + jnp.stack([offsets, -offsets])), axis=0)
        fall = jnp.maximum(fall, 1e-6)
        # The fall grows as a power of the distance: 2 at a smooth summit, 1 at a cusp.
        power = jnp.log(fall / last_fall) / jnp.log(scales / last_scales)
        power = jnp.clip(jnp.where(jnp.isfinite(power), power, 2), 1, 4)
        change = jnp.clip((_PROBE_DEVIATIONS**2 / 2 / fall) ** (1 / power), 0.2, 1e3)
        return (jnp.minimum(scales * jnp.where(jnp.isnan(change), 1, change), _WIDEST), scales, fall), None

    cores = values**-0.5
    scales = jax.lax.scan(probe, (cores, cores, cores), length=PROBE_ROUNDS)[0][0]
    warps, log_areas = trace_shapes(height, z, summit, axes * scales[:, None], cores / scales)
    log_masses = jnp.where(used, summit + log_areas + jnp.sum(jnp.log(scales), axis=1), -jnp.inf)
    parts = Ends(many.z, many.height, stray), Ends(z, summit, jnp.zeros_like(used))
    return Modes(z, axes, scales, log_masses, warps), jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
