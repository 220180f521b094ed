"""Whether the logs show enough of the target policy to judge it."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxis.weights.display import locate
from jaxis.weights.estimate import Estimate
from jaxis.weights.verdict import EXPLANATIONS, MIN_DRAWS, Fault, flag

# A bias of this many standard errors takes a 95% interval's coverage to 92%.
_HARMLESS_BIAS = 0.5
_SIGNIFICANT = 4.0

_MORE_OVERLAP = (
    "Log more, or evaluate a policy closer to the behaviour policy. For long episodes, use a per-decision "
    "method with a discount."
)
_EXPLANATIONS = {
    Fault.NOT_FINITE: (
        "a reward, a prediction or a log probability is NaN or infinite, or an argument is out of range",
        "Repair or drop those rows; if they are padding, pass lengths. Outside jit, bad arguments are named.",
    ),
    Fault.NO_WEIGHT: ("the target policy would have produced none of the logged episodes", _MORE_OVERLAP),
    Fault.TOO_FEW: ("too few rounds or episodes to tell", f"Log at least {MIN_DRAWS}, and better thousands."),
    Fault.NO_HITS: ("the target policy earned no reward anywhere in the logs", _MORE_OVERLAP),
    Fault.LOW_ESS: (EXPLANATIONS[Fault.LOW_ESS][0], _MORE_OVERLAP),
    Fault.UNREACHED: (
        "the weights do not average 1, so the target policy takes actions that the logs lack, "
        "a probability is wrong, or clipping biases the value",
        "Keep the target to the behaviour policy's actions, check the logged probabilities, or raise clip.",
    ),
    Fault.HEAVY_TAIL: (EXPLANATIONS[Fault.HEAVY_TAIL][0], _MORE_OVERLAP),
    Fault.DOMINATED: ("a few rounds or episodes dominate the error", _MORE_OVERLAP),
}


class PolicyValue(Estimate):
    """An `Estimate` whose remedies suit logs, which cannot be drawn again from a better proposal."""

    def _complaint(self) -> str | None:
        faults = np.asarray(self.faults)
        for fault, (cause, remedy) in _EXPLANATIONS.items():
            if np.any(faults & fault.value):
                return f"{cause}{locate(faults, self.record.outputs)}. {remedy}"
        return super()._complaint()


def last_step_that_matters(stakes: Float[Array, " horizon"], stderr: Float[Array, ""]) -> Int[Array, ""]:
    """The step after which all rewards together could not move the value by much of its error.

    Weights degenerate as an episode goes on, but a discount can make that harmless.
    """
    remaining = jnp.cumsum(stakes[::-1])
    return jnp.sum(remaining[:-1] > _HARMLESS_BIAS * stderr, dtype=jnp.int32)


def overlap_faults(
    mean_weight: Array, ess: Array, n: int, reach: Array, bias: Array, stderr: Array
) -> Int[Array, ""]:
    """What is wrong with the weights. Missing weight could move the value by up to `reach` a unit."""
    gap = jnp.abs(mean_weight - 1)
    # A sample that lacks its largest weights understates their spread as well as their mean.
    noise = jnp.maximum(mean_weight, 1) * jnp.sqrt(jnp.maximum(1 / ess - 1 / n, 0))
    unbalanced = (gap > _SIGNIFICANT * noise) & (gap * reach > stderr)
    biased = jnp.abs(bias) > _HARMLESS_BIAS * stderr
    return flag(Fault.LOW_ESS, ess < MIN_DRAWS - 0.01) | flag(Fault.UNREACHED, unbalanced | biased)


def with_faults(estimate: Estimate, faults: Int[Array, ""]) -> PolicyValue:
    """The estimate with more faults, kept in its record too so that they outlast a merge."""
    fields = {field.name: getattr(estimate, field.name) for field in dataclasses.fields(estimate)}
    return dataclasses.replace(
        PolicyValue(**fields),
        faults=estimate.faults | faults,
        reliable=estimate.reliable & (faults == 0),
        record=dataclasses.replace(estimate.record, faults=estimate.record.faults | faults),
    )
