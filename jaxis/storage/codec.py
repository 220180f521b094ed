"""Pytrees as JSON and arrays. Decoding imports nothing, and calls no code that a file names."""

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxis.weights.moments import Sums
from jaxis.weights.outputs import Outputs
from jaxis.weights.terms import Scale

Arrays = dict[str, np.ndarray]

_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "ordered_dict": collections.OrderedDict}


def encode(tree: Any) -> tuple[Any, Arrays]:
    """A description of the tree that JSON can hold, and its arrays, named by their place in it."""
    arrays: Arrays = {}
    classes = _own_classes()

    def fields(names: Any, node: Any, place: str) -> dict[str, Any]:
        return {name: walk(getattr(node, name), f"{place}/{name}") for name in names}

    def walk(node: Any, place: str) -> Any:
        kind = type(node)
        if node is None or kind in (bool, int, float, str):
            return node
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            name = place.lstrip("/") + (f"~{len(arrays)}" if place.lstrip("/") in arrays else "")
            arrays[name] = np.asarray(node)
            return {"type": "array", "name": name}
        if isinstance(node, Outputs):
            leaves = [_Leaf(shape, dtype.name) for shape, dtype in zip(node.shapes, node.dtypes, strict=True)]
            return {"type": "outputs", "tree": walk(node.structure.unflatten(leaves), place)}
        if isinstance(node, _Leaf):
            return {"type": "output", "shape": node.shape, "dtype": node.dtype}
        if classes.get(kind.__name__) is kind:
            names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(node)]
            return {"type": kind.__name__, "fields": fields(names, node, place)}
        if isinstance(node, tuple) and hasattr(kind, "_fields"):
            origin = {"module": kind.__module__, "name": kind.__name__}
            return {"type": "named_tuple", **origin, "fields": fields(kind._fields, node, place)}  # pyright: ignore[reportAttributeAccessIssue]
        if kind in _SEQUENCES.values():
            return {"type": kind.__name__, "items": [walk(x, f"{place}/{i}") for i, x in enumerate(node)]}
        items = node.items() if isinstance(node, dict) else _children(node, place)
        sorted_keys = isinstance(node, dict) and kind is not collections.OrderedDict
        pairs = [[walk(key, place), walk(value, f"{place}/{key}")] for key, value in items]
        return {"type": "dict" if sorted_keys else "ordered_dict", "items": pairs}

    return walk(tree, "tree"), arrays


def decode(description: Any, arrays: Arrays, finish: Callable[[Any], Any] = lambda node: node) -> Any:
    """The inverse of `encode`. `finish` sees each of jaxis's own objects once its fields are made."""
    classes = _own_classes()

    def walk(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        kind = node["type"]
        if kind == "array":
            return _as_array(arrays[node["name"]])
        if kind == "output":
            return jax.ShapeDtypeStruct(tuple(node["shape"]), jnp.dtype(node["dtype"]))
        if kind == "outputs":
            return Outputs.of(walk(node["tree"]))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(walk, node["items"]))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]((walk(key), walk(value)) for key, value in node["items"])
        fields = {name: walk(value) for name, value in node["fields"].items()}
        if kind == "named_tuple":
            return tuple.__new__(_named_tuple(node["module"], node["name"], tuple(fields)), fields.values())
        if kind not in classes:
            raise ValueError(f"The file holds a {kind}, which this jaxis does not know. Upgrade jaxis.")
        return finish(_rebuilt(classes[kind], fields))

    return walk(description)


@dataclasses.dataclass
class _Leaf:
    shape: tuple[int, ...]
    dtype: str


def _own_classes() -> dict[str, type]:
    def descendants(kind: type) -> Iterator[type]:
        for child in kind.__subclasses__():
            yield child
            yield from descendants(child)

    own = [kind for kind in descendants(eqx.Module) if kind.__module__.startswith("jaxis.")]
    return {kind.__name__: kind for kind in (*own, Scale, Sums)}


def _children(node: Any, place: str) -> list[tuple[str, Any]]:
    """The children of a pytree node of another library or of the user, which only pickle could rebuild."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if children and not children[0][0]:
        raise TypeError(
            f"{place} is a {type(node).__name__}, which cannot be stored without pickle. Leave it out."
        )
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in children]


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The class itself if this program has defined it, and otherwise one like it."""
    known: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(known, type) and issubclass(known, tuple) and getattr(known, "_fields", None) == fields:
        return known
    return collections.namedtuple(name, fields)  # pyright: ignore[reportUntypedNamedTuple]


def _rebuilt(kind: Any, fields: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        return kind(**fields)
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    values = declared | fields
    if values.keys() != declared.keys() or any(value is dataclasses.MISSING for value in values.values()):
        raise ValueError(f"The file's {kind.__name__} has other fields than this jaxis knows. Upgrade jaxis.")
    # Constructors take a user's parameters, not fields, and would round them again.
    node = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(node, name, value)
    return node


def _as_array(array: np.ndarray) -> jax.Array:
    if array.dtype.kind in "fc" and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(
            "The file is in double precision, which would be lost. "
            'Call jax.config.update("jax_enable_x64", True).'
        )
    return jax.device_put(array)
