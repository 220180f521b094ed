"""Terms that are zero, and exist only to be differentiated."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array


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
