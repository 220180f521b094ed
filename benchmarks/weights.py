"""`psis` and `resample` beside ArviZ and BlackJAX. Run: python benchmarks/weights.py"""

from functools import partial

import arviz
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.diagnostics import psis_weights
from blackjax.smc import resampling
from timing import best_seconds, print_table

from jaxis.weights.resampling import resample
from jaxis.weights.smoothing import psis

METHODS = ["systematic", "stratified", "multinomial", "residual"]


def arviz_psis(log_weights):
    if hasattr(arviz, "psislw"):
        return arviz.psislw(log_weights)
    from arviz_stats.base import array_stats

    return array_stats.psislw(log_weights)


def psis_row(dtype):
    """Each library gets the layout that it asks for: the peers want draws along the last axis."""
    rows = np.random.default_rng(0).normal(size=(1000, 4000)).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        seconds = best_seconds(
            {
                "jaxis": partial(psis, jnp.asarray(rows.T)),
                "arviz": partial(arviz_psis, rows),
                "blackjax": partial(jax.jit(jax.vmap(psis_weights)), jnp.asarray(rows)),
            },
            rounds=3,
        )
    ours, *peers = seconds.values()
    return [dtype, *(1e3 * time for time in seconds.values()), min(peers) / ours]


def resample_row(method, size, steps):
    """Both start from log weights. With several steps they run in a scan, as in a particle filter."""

    def blackjax(key, log_weights):
        return getattr(resampling, method)(key, jax.nn.softmax(log_weights), size)

    keys = jax.random.split(jax.random.key(0), steps)
    log_weights = jax.random.normal(jax.random.key(1), (steps, size))

    def timed(call):
        if steps == 1:
            return partial(jax.jit(call), keys[0], log_weights[0])
        return partial(jax.jit(partial(jax.lax.map, lambda step: call(*step))), (keys, log_weights))

    calls = {"jaxis": timed(partial(resample, method=method)), "blackjax": timed(blackjax)}
    ours, peer = best_seconds(calls, rounds=9).values()
    return [method, size, 1e3 * ours / steps, 1e3 * peer / steps, peer / ours]


if __name__ == "__main__":
    print(f"jax {jax.__version__}, arviz {arviz.__version__}\n")
    print_table(
        ["psis, 4,000 draws by 1,000 columns", "jaxis ms", "ArviZ ms", "BlackJAX ms", "speed-up on the best"],
        [psis_row(dtype) for dtype in ("float32", "float64")],
    )
    print_table(
        ["resample", "weights", "jaxis ms", "BlackJAX ms", "speed-up"],
        [resample_row(method, *shape) for shape in ((10**6, 1), (1000, 200)) for method in METHODS],
    )
