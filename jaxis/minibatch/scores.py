"""How much an example matters to the gradient, judged from a forward pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

Score = Callable[[PyTree, PyTree], Float[Array, ""]]
"""A number that is at least 0, from the parameters and one example."""

_BATCHES_PER_PASS = 5


def gradient_score(model: Callable[[Any, Any], Any], loss: Callable[[Any, Any], Array]) -> Score:
    """A score for `(inputs, targets)` examples: the norm of the loss's gradient in the model's outputs.

    Up to a constant it bounds the norm of the whole gradient, which is the ideal score, and it needs no
    backward pass through the model. `model(params, inputs)` and `loss(outputs, targets)` see one example.

    >>> score = gradient_score(jnp.dot, lambda output, target: (output - target) ** 2 / 2)
    >>> float(score(jnp.ones(2), (jnp.array([1.0, 2.0]), 7.0)))
    4.0
    """

    def score(params: PyTree, example: PyTree) -> Float[Array, ""]:
        inputs, targets = _as_pair(example)
        gradient = jax.grad(lambda outputs: jnp.sum(loss(outputs, targets)))(model(params, inputs))
        return jnp.linalg.norm(jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(gradient)]))

    return score


def loss_score(model: Callable[[Any, Any], Any], loss: Callable[[Any, Any], Array]) -> Score:
    """A score for `(inputs, targets)` examples: their loss, which should not be negative.

    >>> score = loss_score(jnp.dot, lambda output, target: (output - target) ** 2 / 2)
    >>> float(score(jnp.ones(2), (jnp.array([1.0, 2.0]), 7.0)))
    8.0
    """

    def score(params: PyTree, example: PyTree) -> Float[Array, ""]:
        inputs, targets = _as_pair(example)
        return jnp.sum(loss(model(params, inputs), targets))

    return score


def score_rows(score: Score, params: PyTree, data: PyTree[Array], rows: Array, batch_size: int) -> Array:
    """The scores of these rows, a few batches at a time so that memory stays near a training step's."""

    def one(example: PyTree[Array]) -> Float[Array, ""]:
        value = score(params, example)
        if getattr(value, "size", None) != 1:
            raise ValueError(
                f"score must return one number for one example, but returned {jax.tree.map(jnp.shape, value)}"
                " as its shape. Sum over the outputs."
            )
        return value.reshape(()).astype(float)

    passes = -(-len(rows) // (_BATCHES_PER_PASS * batch_size))
    groups = jnp.resize(rows, (passes, -(-len(rows) // passes)))
    scores = jax.lax.map(lambda group: jax.vmap(one)(take_rows(data, group)), groups)
    return jax.lax.stop_gradient(scores.ravel()[: len(rows)])


def take_rows(data: PyTree[Array], rows: Array) -> PyTree[Array]:
    return jax.tree.map(lambda leaf: leaf[rows], data)


def _as_pair(example: Any) -> Any:
    if not (isinstance(example, tuple) and len(example) == 2):
        raise TypeError(
            "This score needs data to be a pair (inputs, targets). Arrange it so, or pass Sampler a function "
            "score(params, example) of your own."
        )
    return example
