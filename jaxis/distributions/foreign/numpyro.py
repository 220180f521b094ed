"""NumPyro's distributions, which declare their supports."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxis.distributions.foreign import families, quantiles
from jaxis.distributions.foreign.inversion import by_inversion
from jaxis.distributions.foreign.law import Law, Library, Reader, Slot, carry, float_type
from jaxis.distributions.foreign.support import POSITIVE, REALS, SIMPLEX, UNKNOWN, Support, integers, union

_ELEMENTWISE = {"AffineTransform", "ExpTransform", "IdentityTransform", "PowerTransform"}
_ELEMENTWISE |= {"SigmoidTransform", "SoftplusTransform"}


def declared_support(constraint: Any) -> Support:
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    kind = type(constraint).__name__
    if kind in ("NoneType", "_Dependent"):
        return UNKNOWN
    if kind in ("_Real", "_Simplex", "_Boolean"):
        return {"_Real": REALS, "_Simplex": SIMPLEX, "_Boolean": integers(0, 1)}[kind]
    if constraint.event_dim == 0 and (
        hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")
    ):
        bounds = getattr(constraint, "lower_bound", -math.inf), getattr(constraint, "upper_bound", math.inf)
        return integers(*bounds) if constraint.is_discrete else Support(bounds)
    return Support(
        None, constraint, constraint.feasible_like, constraint.is_discrete, known_edges=kind != "_Cat"
    )


def _other(d: Any, slot: Slot) -> Law:
    support = declared_support(d.support)
    return Law(support) if d.event_shape else by_inversion(slot, support, d.icdf, d.cdf)


def _mixture(d: Any, slot: Slot) -> Law:
    parts = getattr(d, "component_distributions", None) or [d.component_distribution]
    axis = -1 - len(d.event_shape) if hasattr(d, "component_distribution") else None
    supports = [slot.read_alone(part).support for part in parts]
    # A component's cdf is not to be trusted outside its own support.
    invertible = not d.event_shape and all(support.everywhere for support in supports)
    return by_inversion(slot, union(supports), None, d.cdf) if invertible else Law(union(supports, axis))


def _is_elementwise(transform: Any) -> bool:
    if hasattr(transform, "parts"):
        return all(map(_is_elementwise, transform.parts))
    if hasattr(transform, "base_transform"):
        return _is_elementwise(transform.base_transform)
    return type(transform).__name__ in _ELEMENTWISE


def _transformed(d: Any, slot: Slot) -> Law:
    def forward(x: Array) -> Array:
        for transform in d.transforms:
            x = transform(x)
        return x

    def inverse(y: Array) -> Array:
        for transform in reversed(d.transforms):
            y = transform.inv(y)
        return y

    # A named family declares its support. Otherwise NumPyro reports the last codomain, which may be wider.
    declared = declared_support(d.support)
    owner = next(cls for cls in type(d).__mro__ if "support" in vars(cls))
    exact = owner.__name__ != "TransformedDistribution" or declared.test is not None
    return slot.push(
        d.base_dist,
        forward,
        inverse,
        elementwise=all(map(_is_elementwise, d.transforms)),
        onto=all(declared_support(end).everywhere for t in d.transforms for end in (t.domain, t.codomain)),
        support=declared if exact else None,
    )


def _truncated(d: Any, slot: Slot) -> Law:
    if type(d.base_dist).__name__ != "Normal":
        return _other(d, slot)
    low, high = getattr(d, "low", -math.inf), getattr(d, "high", math.inf)
    return families.truncated_normal(slot, d.base_dist.loc, d.base_dist.scale, low, high)


def _colour(d: Any) -> Any:
    return lambda z: d.loc + jnp.einsum("...ij,...j->...i", d.scale_tril, z, precision="highest")


def _matrix_normal(d: Any, slot: Slot) -> Law:
    def colour(z: Array) -> Array:
        rows, columns = d.scale_tril_row, d.scale_tril_column
        return d.loc + jnp.einsum("...ij,...jk,...lk->...il", rows, z, columns, precision="highest")

    return families.multivariate_normal(slot, colour)


def _random_walk(d: Any, slot: Slot) -> Law:
    return families.multivariate_normal(slot, lambda z: jnp.expand_dims(d.scale, -1) * jnp.cumsum(z, axis=-1))


def _categorical(d: Any, slot: Slot, name: str) -> Law:
    return families.categorical(slot, lambda: d.logits, jnp.shape(getattr(d, name))[-1])


def _point(d: Any) -> tuple[tuple[int, ...], Any]:
    return tuple(d.shape()), jnp.result_type(int) if getattr(
        d.support, "is_discrete", False
    ) else float_type()


_FAMILIES: dict[str, Reader] = {
    "BernoulliLogits": lambda d, s: families.bernoulli(s, lambda: d.logits),
    "BernoulliProbs": lambda d, s: families.bernoulli(s, lambda: jnp.log(d.probs) - jnp.log1p(-d.probs)),
    "Beta": lambda d, s: families.beta(s, d.concentration1, d.concentration0),
    "CategoricalLogits": lambda d, s: _categorical(d, s, "logits"),
    "CategoricalProbs": lambda d, s: _categorical(d, s, "probs"),
    "Cauchy": lambda d, s: families.shifted(s, quantiles.cauchy, d.loc, d.scale),
    "Delta": lambda d, s: Law(dataclasses.replace(UNKNOWN, discrete=True)),
    "Dirichlet": lambda d, s: families.dirichlet(s, d.concentration),
    "ExpandedDistribution": lambda d, s: s.read(d.base_dist),
    "Exponential": lambda d, s: families.exponential(s, d.rate),
    "FoldedDistribution": lambda d, s: carry(
        s.read(d.base_dist), s, jnp.abs, jnp.abs, False, False, POSITIVE
    ),
    "Gamma": lambda d, s: families.gamma(s, d.concentration, d.rate),
    "GaussianRandomWalk": _random_walk,
    "Gumbel": lambda d, s: families.shifted(s, quantiles.gumbel, d.loc, d.scale),
    "HalfCauchy": lambda d, s: families.half_line(s, quantiles.half_cauchy, d.scale),
    "HalfNormal": lambda d, s: families.half_line(s, quantiles.half_normal, d.scale),
    "Independent": lambda d, s: s.read(d.base_dist),
    "InverseGamma": lambda d, s: families.inverse_gamma(s, d.concentration, d.rate),
    "Kumaraswamy": lambda d, s: families.kumaraswamy(s, d.concentration1, d.concentration0),
    "Laplace": lambda d, s: families.shifted(s, quantiles.laplace, d.loc, d.scale),
    "LeftTruncatedDistribution": _truncated,
    "Logistic": lambda d, s: families.shifted(s, quantiles.logistic, d.loc, d.scale),
    "LogNormal": lambda d, s: families.log_normal(s, d.loc, d.scale),
    "LowRankMultivariateNormal": lambda d, s: families.multivariate_normal(s, _colour(d)),
    "MaskedDistribution": lambda d, s: Law(UNKNOWN),
    "MatrixNormal": _matrix_normal,
    "MixtureBase": _mixture,
    "MultivariateNormal": lambda d, s: families.multivariate_normal(s, _colour(d)),
    "MultivariateStudentT": lambda d, s: families.multivariate_t(s, d.df, _colour(d)),
    "Normal": lambda d, s: families.normal(s, d.loc, d.scale),
    "Pareto": lambda d, s: families.pareto(s, d.alpha, d.scale),
    "RightTruncatedDistribution": _truncated,
    "StudentT": lambda d, s: families.student_t(s, d.df, d.loc, d.scale),
    "TransformedDistribution": _transformed,
    "TwoSidedTruncatedDistribution": _truncated,
    "Uniform": lambda d, s: families.uniform(s, d.low, d.high),
    "Unit": lambda d, s: Law(UNKNOWN),
    "Weibull": lambda d, s: families.weibull(s, d.concentration, d.scale),
}

NUMPYRO = Library("numpyro", "sample", _FAMILIES, _other, _point, lambda d, key: d.sample(key))
