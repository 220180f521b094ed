"""Small changes that turn mixtures into candidates, which all have one shape."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import special

from jaxis.adaptive.auto.landscape import Landscape, choose
from jaxis.distributions.tilt import Tilt
from jaxis.distributions.warp import CELLS, WALL, Warp

T = TypeVar("T")

# Weights are multiples of one over this, so that no stratum of the Sobol' points straddles two components.
_GRID = 256
_TAIL_WIDTH, _TAIL_REACH = 2.5, 200.0


def spheres(landscape: Landscape, components: int, scales: tuple[float, ...]) -> Tilt:
    """An even mixture of centred normals."""
    (d,), dtype = landscape.point.shape, landscape.point.dtype
    weights = (jnp.arange(components) < len(scales)).astype(dtype) / len(scales)
    scale, eye = jnp.asarray(np.resize(scales, (components, 1, 1)), dtype), jnp.eye(d, dtype=dtype)
    return Tilt(
        weights, jnp.zeros((components, d), dtype), scale * eye, eye / scale, d * jnp.log(scale[:, 0, 0])
    )


def filled(tilt: Tilt, spare: Tilt) -> Tilt:
    """The tilt with as many slots as `spare`, whose components stand in the unused ones at weight zero."""
    tilt = _padded(tilt, len(spare.weights))
    kept = jax.tree.map(lambda new, old: choose(tilt.weights > 0, new, old), tilt, spare)
    return dataclasses.replace(kept, weights=tilt.weights)


def reweighted(tilt: Tilt, weights: Float[Array, " components"]) -> Tilt:
    return dataclasses.replace(tilt, weights=(weights / jnp.sum(weights)).astype(tilt.means.dtype))


def including(tilt: Tilt, plain: Tilt, share: float) -> Tilt:
    """The tilt with the standard normal in place of its lightest component, which bounds the weights."""
    slot = jnp.arange(len(tilt.weights)) == jnp.argmin(tilt.weights)
    mixed = jax.tree.map(lambda new, old: choose(slot, new, old), plain, tilt)
    return reweighted(mixed, jnp.where(slot, share, tilt.weights))


def on_grid(tilt: Tilt, negligible: float) -> Tilt:
    counts = jnp.where(tilt.weights > negligible, jnp.maximum(jnp.round(_GRID * tilt.weights), 1), 0)
    return reweighted(tilt, counts.at[jnp.argmax(counts)].add(_GRID - jnp.sum(counts)))


def permuted(plain: Tilt, order: Int[Array, " d"]) -> Tilt:
    return dataclasses.replace(plain, factors=plain.factors[:, :, order], inverses=plain.inverses[:, order])


def heavy_tailed(tilt: Tilt, share: float) -> Tilt:
    """The tilt with heavier tails, both outward and along each axis, at the cost of about this share of draws.

    Fitted Gaussians are too light in the tails that their draws did not reach.
    """
    dtype, reach = tilt.means.dtype, np.arcsinh(_TAIL_REACH / _TAIL_WIDTH)
    edges = _TAIL_WIDTH * np.sinh(reach * np.linspace(-1, 0, CELLS // 2 + 1))
    flare = share * (2 * tilt.means.shape[1]) ** 0.5 * 1.5
    wide = min(1.5 * share / tilt.means.shape[1], 0.1)
    below = (1 - wide) * special.ndtr(edges) + wide * special.stdtr(3, edges / _TAIL_WIDTH)
    half = np.r_[-WALL, special.ndtri(below[1:])] if share else edges
    one = Warp(*(jnp.asarray(x, dtype) for x in (_TAIL_WIDTH, reach, np.r_[half, -half[-2::-1]])))
    warps = jax.tree.map(lambda x: jnp.broadcast_to(x, tilt.means.shape + x.shape), one)
    return dataclasses.replace(tilt, warps=warps, warped=jnp.asarray(True), flare=jnp.asarray(flare, dtype))


def unwarped(tilt: Tilt) -> Tilt:
    return dataclasses.replace(heavy_tailed(tilt, 0), warped=jnp.asarray(False))


def with_warps(tilt: Tilt, warps: Warp, used: Bool[Array, " components"]) -> Tilt:
    tilt = heavy_tailed(tilt, 0)
    warps = jax.tree.map(lambda new, old: choose(used, new, old), _padded(warps, len(used)), tilt.warps)
    return dataclasses.replace(tilt, warps=warps)


def stack(*tilts: Tilt) -> Tilt:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *tilts)


def _padded(tree: T, length: int) -> T:
    return jax.tree.map(lambda x: jnp.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1)), tree)
