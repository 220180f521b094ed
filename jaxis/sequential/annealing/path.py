"""The densities from a Gaussian to the target, in coordinates where the current one is nearly standard."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxis.distributions.base import Scalar
from jaxis.distributions.elliptical import matmul
from jaxis.sequential.annealing.target import Target, Vector
from jaxis.staging.batching import batched

Blocks = Float[Array, "blocks size size"]
"""A block-diagonal matrix: one block if it is dense, or d blocks if it is diagonal."""
Rows = Float[Array, "*n d"]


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

    There the log density of the start is `-(constant + u @ slope + u @ curvature @ u / 2)`.
    """

    center: Vector
    basis: Blocks
    constant: Scalar
    slope: Vector
    curvature: Blocks
    widths: Vector
    """The start's standard deviations when the path was laid."""

    @classmethod
    def laid(cls, center: Vector, basis: Blocks, widths: Vector) -> Self:
        """The path from the Gaussian at position zero with these standard deviations."""
        log_volume = jnp.sum(jnp.linalg.slogdet(basis)[1]) + jnp.sum(jnp.log(widths))
        constant = log_volume + widths.size * math.log(2 * math.pi) / 2
        return cls(center, basis, constant, 0 * widths, diagonal(widths**-2, len(basis) == 1), widths)

    def locate(self, position: Rows) -> Rows:
        return self.center + times(position, self.basis)

    def log_start(self, position: Rows) -> tuple[Array, Rows]:
        """The log density of the start, and its gradient."""
        bent = times(position, self.curvature)
        return -self.constant - jnp.sum(position * (self.slope + bent / 2), axis=-1), -self.slope - bent

    def scale(self, temperature: Scalar) -> Vector:
        """The standard deviations that the moves expect."""
        return jax.lax.rsqrt((1 - temperature) / self.widths**2 + temperature)

    def reframed(self, shift: Vector, factor: Blocks) -> Self:
        """The same densities, where the new position v is the old `shift + v @ factor`."""
        value, gradient = self.log_start(shift)
        return self._replace(
            center=self.locate(shift),
            basis=matmul(factor, self.basis),
            constant=-value,
            slope=-times(gradient, factor.mT),
            curvature=matmul(matmul(factor, self.curvature), factor.mT),
        )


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
