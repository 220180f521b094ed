"""From many climbs to a few distinct modes, and from those to a first proposal."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxis.adaptive.auto.budget import VALLEY_FRACTIONS
from jaxis.adaptive.auto.landscape import Landscape, Points, half_square
from jaxis.adaptive.objectives import finite_or_absent, normalized
from jaxis.distributions.tilt import Tilt
from jaxis.distributions.warp import Warp

_VALLEY_DEPTH = 0.1
_NEGLIGIBLE_MASS = 1e-7
_RANKED = 1024


class Modes(NamedTuple):
    centers: Float[Array, "modes d"]
    axes: Float[Array, "modes d d"]
    """Orthonormal columns, in order of importance."""
    scales: Float[Array, "modes d"]
    log_masses: Float[Array, " modes"]
    """-inf for an unused slot."""
    warps: Warp | None = None
    """The shape along each axis, in units of its scale."""

    def as_tilt(self) -> Tilt:
        inverses = (self.axes / self.scales[:, None]).mT
        # Climbs that were still apart may have ended at one mode.
        apart = half_square(jnp.einsum("kij,lkj->lki", inverses, self.centers[:, None] - self.centers))
        log_masses = finite_or_absent(self.log_masses)
        repeats = jnp.any(jnp.tril((apart < 0.5) & (apart.T < 0.5) & (log_masses > -jnp.inf), -1), axis=1)
        weights = normalized(jnp.where(repeats, -jnp.inf, log_masses))
        weights = jnp.where(weights > _NEGLIGIBLE_MASS, weights, 0)
        log_volumes = jnp.sum(jnp.log(self.scales), axis=1)
        return Tilt(weights, self.centers, self.axes * self.scales[:, None], inverses, log_volumes)


class Ends(NamedTuple):
    """Where the searches stopped."""

    z: Points
    heights: Float[Array, " n"]
    stray: Bool[Array, " n"]
    """On the way to a summit, of unknown height, for which there was no slot."""


def pick_starts(landscape: Landscape, z: Points, level: Array, count: int) -> Int[Array, " count"]:
    """Points to climb from: in turn the best, the farthest from any better one, and any that has a level."""
    # For an event, failures come first, the likeliest in front, then the points nearest to failing.
    nearness = jnp.where(level < 0, 1 / (1 + half_square(z)), -level)
    merit = nearness if landscape.event else level - half_square(z)
    merit = jnp.clip(finite_or_absent(merit), -1e37, 1e37).astype(jnp.float32)
    best = jax.lax.top_k(merit, min(_RANKED, len(z)))[1]
    top = z[best].astype(jnp.float32)
    distances = half_square(top)[:, None] + half_square(top) - top @ top.T
    isolation = jnp.min(jnp.where(np.tri(len(top), k=-1, dtype=bool), distances, 1e37), axis=1)
    alive = merit > -1e37
    isolated = best[jax.lax.top_k(jnp.where(alive[best], isolation, -1), count)[1]]
    anywhere = jax.lax.top_k(alive.astype(jnp.float32), count)[1]
    return jnp.stack([isolated, jnp.roll(best[:count], -1), anywhere], axis=1).ravel()[:count]


def distinct(
    z: Points, heights: Float[Array, " n"], height_at: Callable[[Points, Array], Array], count: int
) -> tuple[Int[Array, " count"], Bool[Array, " count"], Bool[Array, " n"]]:
    """The highest points that valleys keep apart, which of these slots are in use, and the points left over.

    The test needs no scale, and works on climbs that have not converged. `height_at` also gets the higher point.
    """
    fractions = np.array(VALLEY_FRACTIONS, z.dtype)[:, None, None]

    def pick(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        top = jnp.argmax(jnp.where(left, heights, -jnp.inf))
        between = height_at((z + fractions * (z[top] - z)).reshape(-1, z.shape[1]), top).reshape(-1, len(z))
        depth = _VALLEY_DEPTH + 16 * jnp.finfo(z.dtype).eps * jnp.abs(heights)
        joined = jnp.all(between >= heights - depth, axis=0)
        return (left & ~joined).at[top].set(False), (top, left[top])

    left, (tops, used) = jax.lax.scan(pick, jnp.isfinite(heights), length=count)
    return tops, used, left


def principal_axes(precision: Float[Array, "d d"]) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """Eigenvalues and axes, first those where the precision differs most from the standard normal's."""
    diagonal = jnp.diag(jnp.diagonal(precision))
    # Equal eigenvalues would get arbitrary axes. The coordinates' own keep a product a product.
    coupled = jnp.linalg.norm(precision - diagonal) > 1e-3 * jnp.linalg.norm(
        precision - jnp.eye(len(precision))
    )
    values, axes = jnp.linalg.eigh(jnp.where(coupled, precision, diagonal))
    order = jnp.argsort(-jnp.abs(jnp.log(jnp.maximum(values, 0.05))))
    return values[order], axes[:, order]
