"""Terms that are zero, and exist only to be differentiated."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxis.distributions.base import Distribution
from jaxis.distributions.uniform import Box
from jaxis.distributions.wrapped import Wrapped


def derivative_only(log_weights: Array) -> Array:
    """Zeros with the derivatives of the log weights."""
    finite = jnp.where(jnp.isfinite(log_weights), log_weights, 0)
    return finite - jax.lax.stop_gradient(finite)


def on_demand(function: Callable[..., Any]) -> Callable[..., Any]:
    """Pass `differentiable=True` only under differentiation, so that the value alone does not pay for it."""

    @eqx.filter_custom_jvp
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options, differentiable=False)

    @wrapper.def_jvp
    def _(primals: Any, tangents: Any, **options: Any) -> Any:
        return eqx.filter_jvp(functools.partial(function, **options, differentiable=True), primals, tangents)

    return wrapper


def fixed_edges(distribution: Distribution) -> Array:
    """Zero, whose derivative is refused if it would move an edge of an observation's support."""
    parts = jax.tree.leaves(distribution, is_leaf=lambda node: isinstance(node, Box | Wrapped))
    boxes = [(part.low, part.high) for part in parts if isinstance(part, Box)]
    return _zero_if_fixed(
        boxes + [p.bounds for p in parts if isinstance(p, Wrapped) and not p.known.discrete]
    )


@jax.custom_jvp
def _zero_if_fixed(edges: Any) -> Array:
    return jnp.zeros((), jnp.float32)


@functools.partial(_zero_if_fixed.defjvp, symbolic_zeros=True)
def _refuse_if_moving(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents)):
        raise ValueError(
            "An edge of the observation's support moves with the parameter being differentiated, so the filter's "
            "gradient would be wrong. Use noise without edges, such as Gaussian or StudentT, and if the edge "
            "follows the state, keep the default gradient."
        )
    return _zero_if_fixed(*primals), jnp.zeros((), jnp.float32)
