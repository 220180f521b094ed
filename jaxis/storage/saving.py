"""Keep an estimate or a proposal in a file."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxis.distributions.base import Distribution
from jaxis.distributions.convert import as_distribution
from jaxis.inputs import is_traced, require
from jaxis.storage.archive import read_archive, write_archive
from jaxis.storage.codec import decode, encode
from jaxis.storage.foreign import has_code, is_stand_in, stand_ins, with_stand_ins
from jaxis.weights.estimate import Estimate, Record
from jaxis.weights.verdict import Fault


def save(path: str | os.PathLike, x: Estimate | Distribution) -> None:
    """Write an estimate or a proposal to a `.npz` file, in one step and without pickle.

    >>> import tempfile
    >>> estimate = jaxis.expectation(key, jnp.square, jaxis.Gaussian(0.0), n=1000)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/run.npz", estimate)
    ...     load(f"{folder}/run.npz").n
    1000
    """
    path = _as_path(path)
    if not isinstance(x, Estimate | Distribution):
        raise TypeError(
            f"save keeps an Estimate or one of jaxis's distributions, but got a {type(x).__name__}. "
            "Of a fit, save its .proposal or its .estimate."
        )
    require(not is_traced(x), "save cannot write traced values. Return them from jit, and save them outside.")
    if isinstance(x, Estimate) and x.faults.ndim > 1 and has_code(x.proposal):
        # A batch of such proposals is no distribution that could be probed.
        x = dataclasses.replace(x, proposal=None)
    stored = with_stand_ins(x)
    if is_stand_in(stored):
        raise TypeError("This is another library's distribution, which is code. Save its parameters instead.")
    tree, arrays = encode(stored)
    write_archive(
        path, "object", {"faults": {fault.name: fault.value for fault in Fault}, "tree": tree}, arrays
    )


def load(path: str | os.PathLike, *, target: Any = None) -> Any:
    """The estimate or the proposal that `save` wrote. A loaded estimate can be merged with later runs.

    A proposal that was built on another library's distribution needs that distribution again, as `target`.
    Without it, an estimate comes with `proposal=None`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/proposal.npz", jaxis.Gaussian(3.0, 0.5))
    ...     float(load(f"{folder}/proposal.npz").scale)
    0.5
    """
    path = _as_path(path)
    header, arrays = read_archive(path, "object")
    try:
        x = decode(header["tree"], arrays, lambda node: _with_current_faults(node, header["faults"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is damaged: its header does not match its arrays. Copy it again."
        ) from error
    if not (missing := stand_ins(x)):
        return x
    if target is None:
        require(
            isinstance(x, Estimate),
            f"The proposal in {path} rests on another library's distribution. Give that as target=.",
        )
        return dataclasses.replace(x, proposal=None)
    target = as_distribution(target, "target")
    require(
        all(stand_in.matches(target) for stand_in in missing),
        f"The proposal in {path} rests on another distribution than this target. Give its own.",
    )
    return jax.tree.map(lambda node: target if is_stand_in(node) else node, x, is_leaf=is_stand_in)


def _with_current_faults(node: Any, bits: dict[str, int]) -> Any:
    """The node with the file's fault bits moved to where this version of jaxis has them."""
    if not isinstance(node, Estimate | Record):
        return node
    stored = np.asarray(node.faults)
    current = np.zeros_like(stored)
    for name, bit in bits.items():
        if np.any(stored & bit):
            require(name in Fault.__members__, f"The file names the unknown fault {name}. Upgrade jaxis.")
            current[stored & bit != 0] |= Fault[name].value
    return eqx.tree_at(lambda node: node.faults, node, jax.device_put(current))


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument must be the path of a file, but is a {type(path).__name__}.")
    return Path(path)
