"""The densities from a simple start to the target, in coordinates that make them nearly standard."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxis.distributions.base import Scalar
from jaxis.distributions.chi_square import log_t_normalizer
from jaxis.distributions.elliptical import matmul
from jaxis.sequential.annealing.target import Target, Vector
from jaxis.staging.batching import batched

Blocks = Float[Array, "blocks size size"]
"""A block-diagonal matrix: one block if it is dense, or d blocks if it is diagonal."""
Rows = Float[Array, "*n d"]

# Whole degrees of freedom make χ² a sum of squares, which compiles far faster than its quantile.
MOST_DF, _GAUSSIAN = 256, 1e12


def times(rows: Rows, matrix: Blocks) -> Rows:
    return matmul(rows, matrix[0]) if len(matrix) == 1 else rows * matrix.ravel()


def diagonal(entries: Vector, dense: bool) -> Blocks:
    return jnp.diag(entries)[None] if dense else entries[:, None, None]


class Ends(NamedTuple):
    """A quantity at each end of the path."""

    start: Array
    target: Array

    def at(self, temperature: Scalar) -> Array:
        return (1 - temperature) * self.start + temperature * self.target


class Site(NamedTuple):
    """Positions, with the log densities and their gradients there."""

    position: Rows
    log_density: Ends
    gradient: Ends


class Path(NamedTuple):
    """Position u stands for the target's `center + u @ basis`.

    The start is a Student t, whose squared distance is `distance + u @ (2 * slope + curvature @ u)`.
    """

    center: Vector
    basis: Blocks
    distance: Scalar
    slope: Vector
    curvature: Blocks
    df: Scalar
    log_peak: Scalar
    origin: Vector
    widths: Vector
    """The start's location and scales when the path was laid."""

    @classmethod
    def laid(cls, center: Vector, basis: Blocks, origin: Vector, widths: Vector, df: Any = _GAUSSIAN) -> Self:
        """The path from the distribution with this location and these scales."""
        df = jnp.where(df < MOST_DF, jnp.ceil(df), _GAUSSIAN).astype(widths.dtype)
        log_volume = jnp.sum(jnp.linalg.slogdet(basis)[1]) + jnp.sum(jnp.log(widths))
        quadratic = (
            jnp.sum((origin / widths) ** 2),
            -origin / widths**2,
            diagonal(widths**-2, len(basis) == 1),
        )
        return cls(
            center, basis, *quadratic, df, log_t_normalizer(df, widths.size) - log_volume, origin, widths
        )

    def draw(self, normal: Rows, radial: Float[Array, "n most_df"]) -> Rows:
        """Draws of the start from standard normals, before any reframing."""
        squares = jnp.where(jnp.arange(MOST_DF, dtype=radial.dtype) < self.df, radial**2, 0)
        ratio = jnp.where(self.df > MOST_DF, 1, jnp.sum(squares, axis=1, keepdims=True) / self.df)
        return self.origin + self.widths * normal * jax.lax.rsqrt(ratio)

    def locate(self, position: Rows) -> Rows:
        return self.center + times(position, self.basis)

    def log_start(self, position: Rows) -> tuple[Array, Rows]:
        """The log density of the start, and its gradient."""
        distance, slope = self._quadratic(position)
        power = self.df + self.center.size
        value = self.log_peak - power / 2 * jnp.log1p(distance / self.df)
        return value, -slope * (power / (self.df + distance))[..., None]

    def guide(self, temperature: Scalar) -> tuple[Vector, Vector]:
        """The mean and standard deviations that the moves expect: exact if the target is standard normal."""
        pull = (1 - temperature) / self.widths**2
        return pull * self.origin / (pull + temperature), jax.lax.rsqrt(pull + temperature)

    def reframed(self, shift: Vector, factor: Blocks) -> Self:
        """The same densities, where the new position v is the old `shift + v @ factor`."""
        distance, slope = self._quadratic(shift)
        return self._replace(
            center=self.locate(shift),
            basis=matmul(factor, self.basis),
            distance=distance,
            slope=times(slope, factor.mT),
            curvature=matmul(matmul(factor, self.curvature), factor.mT),
        )

    def _quadratic(self, position: Rows) -> tuple[Array, Rows]:
        """The squared distance, and half its gradient."""
        slope = self.slope + times(position, self.curvature)
        return self.distance + jnp.sum(position * (self.slope + slope), axis=-1), slope


Evaluate = Callable[[Path, Rows], Site]


def evaluator(target: Target, use_gradient: bool) -> Evaluate:
    """The function that turns positions into sites, at the cost of one evaluation each."""
    one = jax.value_and_grad(target.log_density) if use_gradient else lambda z: (target.log_density(z), 0 * z)
    many = batched(one, target.example)

    def evaluate(path: Path, position: Rows) -> Site:
        value, gradient = many(path.locate(position))
        # The moves are valid for any force that depends on the position alone.
        gradient = times(jnp.where(jnp.isfinite(gradient), gradient, 0), path.basis.mT)
        start, start_gradient = path.log_start(position)
        return Site(position, Ends(start, value), Ends(start_gradient, gradient))

    return evaluate
