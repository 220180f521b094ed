"""Prior times likelihood, as a density on all of a Euclidean space."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxis.distributions.base import Point, Scalar
from jaxis.engine.problem import Problem
from jaxis.inputs import require
from jaxis.points.counter import Seed
from jaxis.points.noise import Noise
from jaxis.sequential.population import key_at

Vector = Float[Array, " d"]

_PRIOR_DRAWS = 1000


class Target(eqx.Module):
    """The coordinates are the prior's standard normal noise, or its points if it has no map from noise."""

    problem: Problem

    def __check_init__(self) -> None:
        prior = self.problem.target
        real = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(prior.point))
        require(
            prior.traits.mapped or (real and not prior.traits.discrete),
            "prior is discrete and can only be sampled from a key, so anneal has no way to move its points. "
            "Use jaxis.Categorical, or sum the discrete part out in log_likelihood.",
        )

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        prior = self.problem.target
        size = prior.noise_size if prior.traits.mapped else sum(x.size for x in jax.tree.leaves(prior.point))
        return jax.ShapeDtypeStruct((size,), prior.noise.normal.dtype)

    def point(self, z: Vector) -> Point:
        prior = self.problem.target
        if prior.traits.mapped:
            return prior.transform(Noise.from_normal(z))
        return ravel_pytree(jax.tree.map(lambda like: jnp.zeros(like.shape, z.dtype), prior.point))[1](z)

    def log_density(self, z: Vector) -> Scalar:
        problem, x = self.problem, self.point(z)
        if not problem.target.traits.mapped:
            return problem.log_measure(x).astype(z.dtype)
        return (
            jnp.asarray(problem.log_weight(x), z.dtype) - (jnp.sum(z**2) + z.size * math.log(2 * math.pi)) / 2
        )

    def spread(self, seed: Seed) -> tuple[Vector, Vector]:
        """The prior's location and scale in each coordinate."""
        prior, like = self.problem.target, self.example
        if prior.traits.mapped:
            return jnp.zeros(like.shape, like.dtype), jnp.ones(like.shape, like.dtype)
        draws = prior.sample(key_at(seed, "prior", jnp.int32(0)), _PRIOR_DRAWS)
        flat = jax.vmap(lambda x: ravel_pytree(x)[0])(draws).astype(like.dtype)
        low, middle, high = jnp.quantile(flat, jnp.array([0.023, 0.5, 0.977], like.dtype), axis=0)
        return middle, (high - low) / 4

    def has_gradient(self) -> bool:
        if self.problem.target.traits.discrete:
            return False
        try:
            jax.eval_shape(jax.grad(self.log_density), self.example)
        except (ValueError, TypeError, NotImplementedError):
            return False
        return True
