"""Make a fitted proposal safe. The best fit to the draws seen often has too light a tail for those unseen."""

from jaxis.adaptive.families import with_fields
from jaxis.distributions.base import Distribution
from jaxis.distributions.elliptical import Gaussian, StudentT
from jaxis.distributions.mixture import Mixture
from jaxis.engine.problem import Problem

_WIDE_SHARE, _TARGET_SHARE = 0.1, 0.02
_WIDE_DF = 3.0


def defended(fitted: Distribution, problem: Problem) -> Distribution:
    """The proposal mixed with components that keep the estimator's variance finite.

    Each Gaussian gets a twin at its own mean, which costs far less than a share of the target would: of the
    target's scale if that is Gaussian, and a Student-t otherwise. Other targets also get a small share.
    """
    target = None if problem.lebesgue else problem.target

    def with_twin(part: Distribution) -> Distribution:
        if isinstance(part, Mixture):
            return with_fields(part, components=tuple(map(with_twin, part.components)))
        if not isinstance(part, Gaussian):
            return part
        if isinstance(target, Gaussian):
            twin = with_fields(target, mean=part.mean)
        else:
            shape = StudentT(_WIDE_DF, part.mean, **({"cov": part.cov} if part.full else {}))
            twin = with_fields(shape, scale=part.scale)
        return Mixture([part, twin], [1 - _WIDE_SHARE, _WIDE_SHARE])

    safe = with_twin(fitted)
    if target is None or (isinstance(target, Gaussian) and isinstance(fitted, Gaussian | StudentT | Mixture)):
        return safe
    return Mixture([safe, target], [1 - _TARGET_SHARE, _TARGET_SHARE])
