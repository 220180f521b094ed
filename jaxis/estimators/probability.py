"""The probability of an event, however rare."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

from jaxtyping import PRNGKeyArray

from jaxis.engine.posing import stage_scalar
from jaxis.estimators.arguments import Options, answer, pose_for
from jaxis.weights.estimate import Estimate


def probability(
    key: PRNGKeyArray,
    limit_state: Callable[[Any], Any],
    target: Any,
    *,
    n: int | float,
    proposal: Any = "auto",
    **options: Unpack[Options],
) -> Estimate:
    """P(limit_state(X) < 0) for X from `target`. Read `.log_value` where the value underflows.

    `limit_state` returns a margin, such as capacity less load, whose size shows the way to the event. The
    result is differentiable with respect to the target's parameters and those inside `limit_state`.

    >>> round(float(probability(key, lambda x: 25 - x, jaxis.Gaussian(0.0), n=10**4).log_value), 1)
    -316.6
    """
    problem = pose_for(None, target, proposal, options)
    margin = stage_scalar(limit_state, "limit_state", problem.source.point, "margin")
    return answer(key, dataclasses.replace(problem, f=margin, event=True), n, proposal, options)
