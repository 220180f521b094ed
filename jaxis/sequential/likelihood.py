"""A filter's log likelihood, with its error bar and the verdict on it."""

import warnings
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import special

from jaxis.inputs import is_traced, require
from jaxis.weights.estimate import UnreliableError, UnreliableWarning
from jaxis.weights.verdict import MIN_DRAWS, Fault, explain, flag

_LOWEST_ESS = 10
# Beyond this the bias of the log, which is half its variance, is no longer small beside the error bar.
_LARGEST_STDERR = 1.0


class Likelihood(eqx.Module):
    """The log of an unbiased estimate of the likelihood."""

    log_likelihood: Float[Array, ""]
    stderr: Float[Array, ""]
    """The standard error of `log_likelihood`, rounding included."""
    faults: Int[Array, ""]
    worst_step: Int[Array, ""]
    """The first step at which every particle died or a weight was NaN, or else the step of the lowest ESS."""

    @property
    def reliable(self) -> Bool[Array, ""]:
        """Whether the error bar can be trusted."""
        return self.faults == 0

    @property
    def failed_at(self) -> Int[Array, ""]:
        """The first step at which every particle died or a weight was NaN, or -1."""
        return jnp.where(jnp.isfinite(self.log_likelihood), -1, self.worst_step)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The ends of a confidence interval for the log likelihood, shifted up by the bias of the log."""
        require(0 < level < 1, f"level must lie between 0 and 1, such as 0.95, but is {level}.")
        center = self.log_likelihood + self.stderr**2 / 2
        reach = float(special.ndtri((1 + level) / 2)) * self.stderr
        return center - reach, center + reach

    def check(self) -> Self:
        """The result itself, or an `UnreliableError` that names the cause, the step and the remedy."""
        if is_traced(self.faults):
            message = "The log likelihood is unreliable. Return it from jit and print it to see the cause."
            return eqx.error_if(self, ~self.reliable, message)
        if complaint := self._complaint():
            raise UnreliableError(f"The log likelihood is unreliable: {complaint}")
        return self

    def announce(self) -> Self:
        """The result itself, after a warning to the caller's caller if it is known to be unreliable."""
        if not is_traced(self.faults) and (complaint := self._complaint()):
            warnings.warn(f"The log likelihood is unreliable: {complaint}", UnreliableWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        if is_traced((self.log_likelihood, self.faults)):
            return f"{type(self).__name__}(<traced>)"
        value, error = (
            np.array2string(np.asarray(x), precision=3, suppress_small=True)
            for x in (self.log_likelihood, self.stderr)
        )
        complaint = self._complaint()
        return f"log likelihood {value} ± {error} {f'UNRELIABLE: {complaint}' if complaint else 'reliable'}"

    def _complaint(self) -> str | None:
        faults, steps = np.ravel(self.faults), np.ravel(self.worst_step)
        failed = np.flatnonzero(faults)
        if not failed.size:
            return None
        fault, step = int(faults[failed[0]]), steps[failed[0]]
        cause, remedy = explain(fault)
        place = "" if fault in (Fault.TOO_FEW, Fault.NOISY) else f" at step {step}"
        runs = f" (in run {failed[0]}; {failed.size} of {faults.size} runs fail)" if faults.size > 1 else ""
        return f"{cause}{place}{runs}. {remedy}"


def judge_filter(log_likelihood: Array, stderr: Array, lowest_ess: Array, n: int) -> Int[Array, ""]:
    """The most basic fault of a run, or zero."""
    tests = {
        Fault.EXTINCT: log_likelihood == -jnp.inf,
        Fault.UNDEFINED: ~jnp.isfinite(log_likelihood),
        Fault.TOO_FEW: n < MIN_DRAWS,
        Fault.COLLAPSED: lowest_ess < _LOWEST_ESS,
        Fault.NOISY: ~(stderr <= _LARGEST_STDERR),
    }
    first = jnp.int32(0)
    for fault, failed in tests.items():
        first = jnp.where(first == 0, flag(fault, failed), first)
    return first
