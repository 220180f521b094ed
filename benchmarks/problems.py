"""Problems with known answers. Each is written once, for any array module, so that peers can run it too."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxis


class Problem(NamedTuple):
    """`function(x, xp)` takes points on the last axis. Without bounds or a target, x is N(0, scale² I)."""

    verb: str
    function: Callable
    d: int
    truth: float
    bounds: list | None = None
    scale: float = 1.0
    target: Callable | None = None

    def solve(self, key, n, **options):
        def function(x):
            return self.function(x, jnp)

        if self.verb == "integrate":
            return jaxis.integrate(key, function, self.bounds, n=n, **options)
        target = self.target() if self.target else jaxis.Gaussian(np.zeros(self.d), self.scale)
        return getattr(jaxis, self.verb)(key, function, target, n=n, **{"proposal": "auto", **options})

    def error(self, estimate):
        """The relative error, and whether the 95% interval holds the truth. An evidence's truth is its log."""
        log_truth = self.truth if self.verb == "evidence" or self.truth < -100 else None
        if log_truth is not None:
            error = np.float64(estimate.log_value) - log_truth
            low, high = estimate.interval()
            quantile = np.float64((high - low) / (2 * estimate.stderr)) if estimate.stderr > 0 else 2.2
            return error, abs(error) <= quantile * float(estimate.log_stderr)
        low, high = map(np.float64, estimate.interval())
        return np.float64(estimate.value) / self.truth - 1, low <= self.truth <= high


def cube(d):
    return [(0.0, 1.0)] * d


def square(x, xp):
    return xp.sum(x**2, axis=-1)


def log_normal(x, mean, scale, xp):
    return -0.5 * ((x - mean) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi))


def linear(x, xp):
    return 5 - xp.sum(x, axis=-1) / np.sqrt(x.shape[-1])


def four_branch(x, xp):
    a, b = x[..., 0], x[..., 1]
    return xp.minimum(3 + 0.1 * (a - b) ** 2 - abs(a + b) / np.sqrt(2), 7 / np.sqrt(2) - abs(a - b))


def peak4(x, xp):
    return xp.exp(-100 * square(x - 0.5, xp))


def three(profile):
    return lambda x, xp: sum(xp.exp(-profile(square(x - c, xp))) for c in (0.23, 0.39, 0.74))


def correlated8(x, xp):
    cov = 0.05**2 * (0.1 * np.eye(8) + 0.9)
    y = (x - 0.5) @ np.linalg.cholesky(np.linalg.inv(cov))
    return xp.exp(-square(y, xp) / 2 - np.linalg.slogdet(2 * np.pi * cov)[1] / 2)


def diabetes():
    from sklearn.datasets import load_diabetes

    features, response = ((a - a.mean(0)) / a.std(0) for a in load_diabetes(return_X_y=True))
    gram, overlap, n = features.T @ features, features.T @ response, len(response)
    return lambda w, xp: (
        -(n + xp.sum((w @ gram - 2 * overlap) * w, axis=-1)) / (2 * 0.49) - n / 2 * np.log(2 * np.pi * 0.49)
    )


def banana(x, xp):
    return log_normal(x[..., 0], 0, 2, xp) + log_normal(x[..., 1], (x[..., 0] ** 2 - 4) / 2, 0.5, xp)


def four_modes(x, xp):
    modes = zip((0.4, 0.3, 0.2, 0.1), (0.5, 0.7, 0.4, 0.6), ((4, 4), (4, -4), (-4, 4), (-4, -4)), strict=True)
    a, b, c, d = (np.log(w) + xp.sum(log_normal(x, np.r_[m, 0, 0, 0], s, xp), axis=-1) for w, s, m in modes)
    return xp.logaddexp(xp.logaddexp(a, b), xp.logaddexp(c, d))


def average_price(x, xp, spot=50.0, volatility=0.3):
    d = x.shape[-1]
    path = x @ np.triu(np.ones((d, d))) * volatility / np.sqrt(d)
    return spot * xp.mean(xp.exp(path + (0.05 - volatility**2 / 2) * np.arange(1, d + 1) / d), axis=-1)


def asian(strike):
    return lambda x, xp: np.exp(-0.05) * xp.maximum(average_price(x, xp) - strike, 0)


RANKS = np.arange(1, 9)

TABLE = {
    **{f"linear{d}": Problem("probability", linear, d, 2.8665157188e-7) for d in (2, 10, 100)},
    "four_branch": Problem("probability", four_branch, 2, 2.2227950662e-3),
    "product": Problem("probability", lambda x, xp: 12.5 - abs(x[..., 0] * x[..., 1]), 2, 8.0350859650e-7),
    "parabola": Problem(
        "probability", lambda x, xp: 5 - x[..., 1] - 0.5 * (x[..., 0] - 0.1) ** 2, 2, 3.0163119013e-3
    ),
    "peak4": Problem("integrate", peak4, 4, 9.8696044010e-4, [(-1.0, 1.0), *cube(3)]),
    "three_cusps": Problem("integrate", three(lambda r2: 50 * r2**0.5), 8, 1.2546594311e-8, cube(8)),
    "three_peaks": Problem("integrate", three(lambda r2: 100 * r2), 8, 2.9169079684e-6, cube(8)),
    "correlated8": Problem("integrate", correlated8, 8, 1.0, cube(8)),
    "genz_oscillatory": Problem(
        "integrate", lambda x, xp: xp.cos(np.pi / 2 + x @ (RANKS / 4)), 8, 0.56749837411, cube(8)
    ),
    "genz_product": Problem(
        "integrate",
        lambda x, xp: xp.prod(1 / (0.04 + (x - RANKS / 9) ** 2), axis=-1),
        8,
        1.8823610173e8,
        cube(8),
    ),
    "diabetes": Problem("evidence", diabetes(), 10, -496.5845444376),
    "banana": Problem("evidence", banana, 2, -5.2198751056, scale=5.0),
    "four_modes": Problem("evidence", four_modes, 5, -13.3051633231, scale=5.0),
    "asian16_55": Problem("expectation", asian(55), 16, 2.2117429),
    "asian64_80": Problem("expectation", asian(80), 64, 0.02794804),
}


def rp14_inputs():
    import numpyro.distributions as numpyro

    spread = 350 * np.sqrt(6) / np.pi
    gumbel = numpyro.Gumbel(1500 - np.euler_gamma * spread, spread)
    normals = [jaxis.Gaussian(*moments) for moments in ((39, 0.1), (400, 0.1), (250000, 35000))]
    return jaxis.Uniform(70, 80), normals[0], gumbel, *normals[1:]


def three_peaks20(x, xp):
    centers = [np.r_[[c] * 5, [0.45] * 15] for c in (0.23, 0.39, 0.74)]
    return 356047712484621.56 * sum(xp.exp(-100 * square(x - center, xp)) for center in centers)


def event(limit_state, d, truth, **rest):
    return Problem("probability", limit_state, d, truth, **rest)


# Structural reliability cases of the otbenchmark set, with recomputed answers, and large or awkward integrals.
AWKWARD = {
    "RP14": event(
        lambda x, xp: x[0] - 32 / (np.pi * x[1] ** 3) * xp.sqrt(x[2] ** 2 * x[3] ** 2 / 16 + x[4] ** 2),
        5,
        7.7285e-4,
        target=rp14_inputs,
    ),
    "RP25": event(
        lambda x, xp: xp.maximum(x[0] ** 2 - 8 * x[1] + 16, -16 * x[0] + x[1] + 32), 2, 4.148566e-5
    ),
    "RP31": event(lambda x, xp: 2 - x[1] + 256 * x[0] ** 4, 2, 3.2266812e-3),
    "RP35": event(
        lambda x, xp: xp.minimum(2 - x[1] + xp.exp(-0.1 * x[0] ** 2) + (0.2 * x[0]) ** 4, 4.5 - x[0] * x[1]),
        2,
        3.478946e-3,
    ),
    "RP63": event(lambda x, xp: 0.1 * square(x[1:], xp) - 4.5 - x[0], 100, 3.769436e-4),
    "band": event(lambda x, xp: xp.maximum(4 - x[0], x[0] - 4.05), 1, 6.062425e-6),
    "corner": event(lambda x, xp: 3 - xp.min(x), 2, 1.822225e-6),
    "far_tail": event(lambda x, xp: 25 - x[0], 1, -316.639408),
    "three_peaks20": Problem("integrate", three_peaks20, 20, 0.9991466, cube(20)),
    "wide_peak4": Problem("integrate", peak4, 4, 9.8696044010e-4, [(-2.0, 2.0), *[(0.0, 2.0)] * 3]),
    "rosenbrock10": Problem(
        "evidence",
        lambda x, xp: -xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
        10,
        -43.1084,
        target=lambda: jaxis.Uniform(np.full(10, -5.0), 5.0),
    ),
}
