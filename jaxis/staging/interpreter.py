"""Trace a function, and run the steps of a trace."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import PyTree

Values = dict[core.Var, Any]


def trace(function: Callable[..., Any], examples: Sequence[PyTree]) -> tuple[Any, PyTree]:
    """The closed jaxpr and the shape of the output."""
    # The lambda is new each time, which keeps JAX from answering with a trace that it has cached.
    return jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*examples)


def read(atoms: Sequence[Any], values: Values) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]


def execute(step: core.JaxprEqn, values: Values) -> None:
    """Compute the step's outputs into `values`."""
    primitive = step.primitive
    with step.ctx.manager:
        result = primitive.bind(*read(step.invars, values), **primitive.get_bind_params(step.params))
    values.update(zip(step.outvars, result if primitive.multiple_results else [result], strict=True))


def collect(results: Sequence[Any], output: PyTree, values: Values) -> PyTree:
    """The results in the structure of `output`."""
    return jax.tree.unflatten(jax.tree.structure(output), map(jnp.asarray, read(results, values)))


def aval(atom: Any) -> Any:
    """The shape and dtype of a variable or a literal."""
    return atom.aval
