"""Whether an error bar can be trusted. No single statistic tells, so each way of failing has its own test."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxis.weights.moments import Moments
from jaxis.weights.pareto import MIN_TAIL_LENGTH, fit_pareto
from jaxis.weights.terms import ratio

MIN_DRAWS = 25
_OVERWHELMING_SHARE = 0.6
_EVEN = 1.5
# No light-tailed sample has a draw this many standard deviations out.
_OUTLIER = 8.0


class Limits(NamedTuple):
    """How heavy a tail may be, with the share of the squared deviations that the largest term may hold."""

    pareto_k: float
    heavy_tail_share: float
    dominant_share: float


_USUAL = Limits(0.5, 0.05, 0.125)
# An automatic proposal has heavy tails of its own, and an error bar that errs on the wide side. Its intervals
# cover up to these limits (benchmarks/accuracy.py).
_GUARDED = Limits(0.7, 0.2, 0.4)


class Fault(enum.IntFlag):
    NOT_FINITE = enum.auto()
    NO_WEIGHT = enum.auto()
    TOO_FEW = enum.auto()
    NO_HITS = enum.auto()
    UNREACHED = enum.auto()
    MODE_LEFT_OUT = enum.auto()
    LOW_ESS = enum.auto()
    HEAVY_TAIL = enum.auto()
    DOMINATED = enum.auto()
    UNDEFINED = enum.auto()
    EXTINCT = enum.auto()
    COLLAPSED = enum.auto()
    NOISY = enum.auto()
    UNMIXED = enum.auto()
    TOLERANCE_UNMET = enum.auto()


EXPLANATIONS = {
    Fault.UNDEFINED: (
        "a particle's weight is NaN or infinite",
        "Check the model's parameters, and that its log densities are finite or -inf. If an observation is "
        "partly missing, give its parts as a dict or tuple of distributions.",
    ),
    Fault.EXTINCT: (
        "every particle died",
        "The data are impossible at all the particles. Check the data and the model, or raise n.",
    ),
    Fault.COLLAPSED: (
        "the weight fell on a few particles",
        "Raise n or resample_below, guide the particles with a proposal, or look there for an outlier.",
    ),
    Fault.NOISY: (
        "the error of the log likelihood is above 1, so its bias is not small",
        "Raise n, or guide the particles with a proposal.",
    ),
    Fault.UNMIXED: (
        "the annealing was too fast for its particles to follow",
        "Raise n, or reparametrise the model so that its posterior is closer to a Gaussian.",
    ),
    Fault.NOT_FINITE: (
        "a value or a weight is NaN or infinite",
        "Make f and the densities finite wherever the target has mass, and check the distributions' parameters.",
    ),
    Fault.NO_WEIGHT: (
        "every weight is zero",
        "Use a proposal that overlaps the target's support.",
    ),
    Fault.TOO_FEW: (
        "too few draws to tell",
        f"Use at least {MIN_DRAWS} draws, and better thousands.",
    ),
    Fault.NO_HITS: (
        "no hit: f was zero at every draw",
        "The interval bounds the probability that it is not. Raise n, or use a proposal that reaches the event.",
    ),
    Fault.UNREACHED: (
        "the proposal misses a region where the target has mass and f matters",
        "Widen the proposal, or mix the target into it: Mixture([proposal, target], [0.9, 0.1]).",
    ),
    Fault.MODE_LEFT_OUT: (
        "the search found a mode that the proposal does not cover",
        "Raise n, split the region into parts with fewer modes, or give a Mixture as proposal.",
    ),
    Fault.LOW_ESS: (
        f"the weights leave an effective sample size (ESS) below {MIN_DRAWS}",
        "Bring the proposal closer to the target, for example with jaxis.fit, or raise n.",
    ),
    Fault.HEAVY_TAIL: (
        "the weighted values have a heavy tail (Pareto k > 0.5), so their variance may be infinite",
        "Use a wider or heavier-tailed proposal, or tune it with jaxis.fit.",
    ),
    Fault.DOMINATED: (
        "a few draws dominate the error",
        "Raise n, or move the proposal toward those draws with jaxis.fit.",
    ),
    Fault.TOLERANCE_UNMET: (
        "the run ended before its error was within the tolerance",
        "Raise the ceiling n, loosen rtol or atol, or use a better proposal. A value near zero needs atol.",
    ),
}


def tail_shape(moments: Moments) -> Float[Array, " outputs"]:
    """Pareto k of each output's largest terms. `moments.tail` must be in descending order."""
    tail, draws = jax.lax.stop_gradient(moments.tail), moments.draws
    # The rule of `pareto.tail_length`, for a traced count. The margin keeps rounding from adding one.
    length = jnp.ceil(jnp.minimum(draws / 5, 3 * jnp.sqrt(draws)) - 1e-3).astype(jnp.int32)
    length = jnp.minimum(length, tail.shape[-1] - 1)
    # Draws where f is zero are no part of the tail, and neither are the smaller half of the hits.
    hits = jnp.sum(tail > 0, axis=-1)
    lengths = jnp.where(hits > length, length, jnp.minimum(jnp.maximum(hits // 2, MIN_TAIL_LENGTH), length))
    threshold = jnp.take_along_axis(tail, lengths[:, None], axis=-1)
    k = jax.vmap(fit_pareto)(jnp.maximum(tail - threshold, 0), lengths)[0]
    # Too few values above the rest to fit are no bounded tail, if they tower over it.
    towering = (tail[:, 0] > 1e6 * tail[:, min(4, tail.shape[-1] - 1)]) & (_share(moments) > 0.9)
    return jnp.where(towering & (k == -jnp.inf), jnp.inf, k)


def judge(
    moments: Moments,
    pareto_k: Array,
    ess: Array,
    no_hits: Bool[Array, " outputs"],
    rounding: Array,
    guarded: bool,
) -> Int[Array, " outputs"]:
    """Each output's faults, as bits. `rounding` is the size of a term's rounding error."""
    limits, any_share = _GUARDED if guarded else _USUAL, _share(moments)
    # A term can fall no further than to zero, so it is the terms that stand out upward that warn of more.
    upward = ratio((moments.tail[:, 0] - jnp.abs(moments.mean)) ** 2, moments.spread)
    share = any_share if moments.self_normalize else jnp.minimum(upward, any_share)
    # With no tail to fit, it is a handful of hits or misses that dominate, which nothing guards against.
    dominated = jnp.where(
        pareto_k == -jnp.inf, any_share > _USUAL.dominant_share, share > limits.dominant_share
    )
    dominated |= any_share > _OVERWHELMING_SHARE
    # A nearly perfect proposal leaves terms that are nearly equal, whatever shape their spread has.
    even = (
        (moments.scale.weight_shift != 0)
        & (moments.tail[:, 0] < _EVEN * jnp.abs(moments.mean))
        & (pareto_k > -jnp.inf)
    )
    scattered = (moments.largest_residual > 64 * rounding) & ~(even & (not moments.self_normalize))
    tests = {
        Fault.NOT_FINITE: ~jnp.isfinite(moments.mean + moments.spread + moments.sums.weight),
        Fault.NO_WEIGHT: moments.sums.weight == 0,
        Fault.TOO_FEW: moments.draws < MIN_DRAWS,
        Fault.NO_HITS: no_hits,
        Fault.LOW_ESS: moments.self_normalize & (ess < MIN_DRAWS - 0.01),
        Fault.HEAVY_TAIL: scattered & (pareto_k > limits.pareto_k) & (share > limits.heavy_tail_share),
        Fault.DOMINATED: scattered & dominated & (any_share * moments.draws > _OUTLIER**2),
    }
    return jnp.asarray(sum(flag(fault, failed) for fault, failed in tests.items()), jnp.int32)


def flag(fault: Fault, failed: Array | bool) -> Int[Array, "..."]:
    return jnp.where(failed, jnp.int32(fault.value), 0)


def explain(faults: int) -> tuple[str, str]:
    """The cause and the remedy of the most basic fault among these."""
    return next(text for fault, text in EXPLANATIONS.items() if faults & fault)


def _share(moments: Moments) -> Float[Array, " outputs"]:
    """How much of the squared deviations the largest one holds."""
    return ratio(moments.largest_residual**2, moments.spread)
