"""The one way in which jaxis takes a distribution."""

from typing import Any

from jaxis.distributions.base import Distribution
from jaxis.distributions.foreign.adopt import adopt, is_foreign
from jaxis.distributions.product import Product
from jaxis.distributions.wrapped import from_protocol


def is_log_density(candidate: Any) -> bool:
    """Whether this is a bare function, which can be evaluated but not sampled."""
    return callable(candidate) and not hasattr(candidate, "log_prob") and not _is_scipy(candidate)


def as_distribution(candidate: Any, name: str) -> Distribution:
    """A `Distribution` from whatever a user may pass as one. `name` is what errors call it."""
    if isinstance(candidate, Distribution):
        return candidate
    if isinstance(candidate, type):
        raise TypeError(f"{name} is the class {candidate.__name__}. Call it with its parameters.")
    if is_foreign(candidate):
        return adopt(name, candidate)
    if hasattr(candidate, "sample") and hasattr(candidate, "log_prob"):
        return from_protocol(name, candidate)
    if isinstance(candidate, dict) and candidate:
        return Product({key: as_distribution(part, f"{name}[{key!r}]") for key, part in candidate.items()})
    if isinstance(candidate, tuple | list) and candidate:
        parts = [as_distribution(part, f"{name}[{index}]") for index, part in enumerate(candidate)]
        return Product(getattr(candidate, "_make", type(candidate))(parts))
    if _is_scipy(candidate):
        raise TypeError(
            f"{name} is a scipy.stats distribution, which JAX cannot trace. Use one of jaxis's, such as "
            "jaxis.Gaussian, or the same family from NumPyro, Distrax or TFP."
        )
    raise TypeError(
        f"{name} must be a distribution, but is a {type(candidate).__name__}. Use one such as "
        "jaxis.Gaussian, a dict or tuple of them, or an object with the methods sample(key) and log_prob(x)."
    )


def _is_scipy(candidate: Any) -> bool:
    return type(candidate).__module__.startswith("scipy.stats")
