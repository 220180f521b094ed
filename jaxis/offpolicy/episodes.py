"""Episodes of unequal length, however they are stored, as the rows of a padded array."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxis.inputs import as_float_array, is_traced, require


def as_steps(column: Any, name: str) -> tuple[Float[Array, "..."], Int[np.ndarray, " n"] | None]:
    """The column as an array. A ragged one, which has a sequence per episode, is padded and has lengths."""
    if getattr(column, "dtype", None) == np.dtype(object) and np.ndim(column) == 1:
        column = list(column)
    if not (isinstance(column, list | tuple) and column and np.ndim(column[0]) == 1):
        return as_float_array(column, name), None
    require(
        all(np.ndim(episode) == 1 for episode in column),
        f"{name} mixes sequences with other entries. Give each episode one sequence of numbers.",
    )
    lengths = np.array([len(episode) for episode in column])
    require(lengths.any(), f"{name} holds only empty episodes. Pass at least one step.")
    steps = jnp.concatenate(list(map(jnp.asarray, column))) if is_traced(column) else np.concatenate(column)
    padded = as_float_array(steps, name)[_positions(lengths)]
    return padded, None if np.ptp(lengths) == 0 else lengths


def group_rows(episode: Any, rows: int) -> tuple[Int[np.ndarray, "n horizon"], Int[np.ndarray, " n"]]:
    """The row of each step of each episode, and the episodes' lengths, from one label per row."""
    if is_traced(episode):
        raise TypeError(
            "episode must be known at compile time, since it sets the shapes, but is traced. "
            "Close over it as a NumPy array, or pass padded arrays with lengths."
        )
    labels = np.asarray(episode)
    require(
        labels.shape == (rows,),
        f"episode must have one label for each of the {rows} rewards, but has shape {labels.shape}.",
    )
    try:
        labelled = np.all(labels == labels)
        order = np.argsort(labels, kind="stable")
    except TypeError:
        labelled, order = False, np.arange(rows)
    require(labelled, "episode has labels that are missing or of mixed types. Give every row a label.")
    lengths = np.unique(labels[order], return_counts=True)[1]
    return order[_positions(lengths)], lengths


def _positions(lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, "n horizon"]:
    """Where each step is when the episodes lie end to end. Padding points at some other step."""
    starts = np.cumsum(lengths) - lengths
    return np.minimum(starts[:, None] + np.arange(lengths.max()), lengths.sum() - 1)
