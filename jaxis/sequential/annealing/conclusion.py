"""From the two runs to an `Estimate`."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxis.estimators.reweight import record_draws
from jaxis.points.counter import Seed
from jaxis.sequential.annealing.tempering import Run
from jaxis.sequential.derivatives import derivative_only
from jaxis.sequential.population import Weights, family_weights
from jaxis.weights.conclusion import conclude
from jaxis.weights.estimate import Estimate
from jaxis.weights.moments import as_digits
from jaxis.weights.verdict import MIN_DRAWS, Fault, flag

# By Markov's inequality, an unbiased pilot exceeds the log evidence by this much in under 1% of runs.
_LOST_EVIDENCE = 5.0


def conclude_runs(pilot: Run, main: Run, log_weights: Weights, spent: int, seed: Seed) -> Estimate:
    """The families of the main run's first particles count as independent draws (Chan and Lai 2013).

    `log_weights` are the main run's, with their derivatives.
    """
    log_evidence = pilot.log_evidence + main.log_evidence
    finite, n = jnp.isfinite(log_evidence), len(log_weights)
    families = family_weights(jnp.exp(main.log_weights + math.log(n)), main.founders)
    record = record_draws(jnp.where(finite, jnp.log(families), log_evidence), None, False)
    shift = jnp.where(finite, log_evidence, 0) + derivative_only(jax.nn.logsumexp(log_weights))
    scale = record.moments.scale
    scale = scale._replace(weight_shift=scale.weight_shift + shift, shift=scale.shift + shift)
    record = eqx.tree_at(lambda record: record.moments.scale, record, scale)
    estimate = conclude(dataclasses.replace(record, spent=as_digits(spent), seeds=seed[None]))

    # A light family takes away at most its share, so only a heavy one can stand for evidence that was missed.
    outlier = ~estimate.reliable & (jnp.max(families) - 1 > 1 - jnp.min(families))
    unmixed = outlier | (estimate.ess < MIN_DRAWS) | (main.log_evidence < -_LOST_EVIDENCE)
    faults = (
        flag(Fault.UNDEFINED, ~(log_evidence < jnp.inf))
        | flag(Fault.EXTINCT, log_evidence == -jnp.inf)
        | flag(Fault.TOO_FEW if n < MIN_DRAWS else Fault.UNMIXED, finite & unmixed)
    )[None]
    record = dataclasses.replace(estimate.record, faults=faults)
    return dataclasses.replace(estimate, faults=faults, reliable=jnp.all(faults == 0), record=record)
