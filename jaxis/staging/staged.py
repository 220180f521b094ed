"""User functions as pytrees: traced on every call, compiled once for each structure.

A function that is a static argument recompiles whenever it is a fresh lambda, and goes stale when a global
that it reads changes. Its trace has neither fault, and turns all that it closes over into arrays.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, PyTree

from jaxis.staging.fingerprint import fingerprint

SHORT_VECTOR = 16

_REDUCTIONS = {
    "reduce_sum": jax.lax.add,
    "reduce_prod": jax.lax.mul,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
    "reduce_or": jax.lax.bitwise_or,
    "reduce_and": jax.lax.bitwise_and,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A trace without its data. Equal programs share compiled code."""

    constants: Sequence[core.Var]
    scalars: Sequence[Sequence[core.Var]]
    arguments: Sequence[core.Var]
    steps: Sequence[core.JaxprEqn]
    results: Sequence[Any]
    output: PyTree[jax.ShapeDtypeStruct]

    @functools.cached_property
    def _key(self) -> tuple[int, Hashable]:
        groups = [self.constants, *self.scalars, self.arguments]
        body = fingerprint((var for group in groups for var in group), self.steps, self.results)
        key = body, tuple(map(len, groups)), jax.tree.structure(self.output)
        return hash(key), key

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __repr__(self) -> str:
        return f"<{len(self.steps)} traced steps>"


class Staged(eqx.Module):
    """A traced function. Its leaves are the arrays and the numbers that it closed over."""

    constants: list[Array]
    scalars: list[Array]
    program: Program = eqx.field(static=True)

    @property
    def output(self) -> PyTree[jax.ShapeDtypeStruct]:
        return self.program.output

    def __call__(self, *arguments: PyTree) -> PyTree:
        program = self.program
        values = dict(zip(program.constants, self.constants, strict=True))
        for group, packed in zip(program.scalars, self.scalars, strict=True):
            values.update(
                (var, jax.lax.index_in_dim(packed, i, keepdims=False)) for i, var in enumerate(group)
            )
        for var, leaf in zip(program.arguments, jax.tree.leaves(arguments), strict=True):
            values[var] = jnp.asarray(leaf, _aval(var).dtype)
        _run(program.steps, values)
        return _collect(program.results, program.output, values)


def stage(function: Callable[..., Any], name: str, *examples: PyTree[jax.ShapeDtypeStruct]) -> Staged:
    """Trace a user's function at arguments like the examples. `name` is what errors call it."""
    if not callable(function):
        raise TypeError(f"{name} must be a function of one point, but is a {type(function).__name__}.")
    try:
        closed, output = _trace(function, examples)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"{name} cannot be traced by JAX: it calls NumPy, SciPy or math on its input, or branches on it. "
            "Write it with jax.numpy and jnp.where, or wrap it with jaxis.black_box."
        ) from error
    scalars: dict[np.dtype, dict[core.Var, Any]] = {}

    def lift(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or _aval(atom).shape or _aval(atom).dtype.kind != "f":
            return atom
        var = core.Var(atom.aval)
        scalars.setdefault(_aval(atom).dtype, {})[var] = atom.val
        return var

    # Python floats become data, so that a new threshold does not recompile. XLA needs to see an exponent.
    steps = [
        step if step.primitive.name == "pow" else step.replace(invars=[lift(atom) for atom in step.invars])
        for step in closed.jaxpr.eqns
    ]
    jaxpr = closed.jaxpr
    program = Program(
        jaxpr.constvars, [*map(list, scalars.values())], jaxpr.invars, steps, jaxpr.outvars, output
    )
    # A copy, since the user may change a NumPy array while the computation is still queued.
    constants: list[Any] = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    packed: list[Any] = [np.array([*group.values()], dtype) for dtype, group in scalars.items()]
    return Staged(constants, packed, program)


def hoisted(function: Callable[..., Any], *examples: PyTree) -> Callable[..., Any]:
    """The function with all that does not depend on its arguments computed now, outside the loop to come.

    Reductions of short vectors are written out. Under `vmap` they then fuse with their neighbours, where a
    reduction over a short axis is up to ten times slower.
    """
    closed, output = _trace(function, examples)
    jaxpr = closed.jaxpr
    fixed, varying = _split(jaxpr)
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    _run(fixed, values)

    def remainder(*arguments: PyTree) -> PyTree:
        known = values | dict(zip(jaxpr.invars, jax.tree.leaves(arguments), strict=True))
        _run(varying, known, unroll=True)
        return _collect(jaxpr.outvars, output, known)

    return remainder


def footprint(function: Callable[..., Any], *examples: PyTree) -> tuple[int, bool]:
    """The size of the largest array that each call needs for itself, and whether it calls back to Python."""
    steps = _split(_trace(function, examples)[0].jaxpr)[1]
    for step in steps:
        steps.extend(nested for body in core.jaxprs_in_params(step.params) for nested in body.eqns)
    sizes = [getattr(var.aval, "size", 1) for step in steps for var in step.outvars]
    return max(sizes, default=1), any("callback" in step.primitive.name for step in steps)


def _trace(function: Callable[..., Any], examples: Sequence[PyTree]) -> tuple[Any, PyTree]:
    # The lambda is new each time, which keeps JAX from answering with a trace that it has cached.
    return jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*examples)


def _split(jaxpr: core.Jaxpr) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
    """The steps that do not depend on the arguments, and those that do."""
    dependent, fixed, varying = set(jaxpr.invars), [], []
    for step in jaxpr.eqns:
        if step.effects or any(isinstance(atom, core.Var) and atom in dependent for atom in step.invars):
            dependent.update(step.outvars)
            varying.append(step)
        else:
            fixed.append(step)
    return fixed, varying


def _run(steps: Iterable[core.JaxprEqn], values: dict[core.Var, Any], unroll: bool = False) -> None:
    for step in steps:
        primitive, inputs = step.primitive, _read(step.invars, values)
        with step.ctx.manager:
            if unroll and primitive.name in _REDUCTIONS and _is_short(inputs[0], step.params["axes"]):
                result = functools.reduce(_REDUCTIONS[primitive.name], jnp.unstack(inputs[0]))
            else:
                result = primitive.bind(*inputs, **primitive.get_bind_params(step.params))
        values.update(zip(step.outvars, result if primitive.multiple_results else [result], strict=True))


def _is_short(array: Any, axes: Sequence[int]) -> bool:
    return np.ndim(array) == len(axes) == 1 and 0 < len(array) <= SHORT_VECTOR


def _collect(results: Sequence[Any], output: PyTree, values: dict[core.Var, Any]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(output), map(jnp.asarray, _read(results, values)))


def _read(atoms: Sequence[Any], values: dict[core.Var, Any]) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]


def _aval(atom: Any) -> Any:
    return atom.aval
