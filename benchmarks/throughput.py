"""Samples per second beside plain JAX, NumPy and TFP, the cost of a gradient, and the latency of a call.

    uv run --extra bench python benchmarks/throughput.py [--one-core]

It runs unchanged on a GPU.
"""

import argparse
import os
import statistics
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--one-core", action="store_true", help="pin the process to one core (Linux)")
if parser.parse_args().one_core:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from tensorflow_probability.substrates import jax as tfp  # noqa: E402
from timing import best_seconds, print_table  # noqa: E402

import jaxis  # noqa: E402

KEY = jax.random.key(0)
ELEMENTS = 2 * 10**7 if jax.default_backend() == "cpu" else 10**9


def sigmoid_of_mean(x):
    return jax.nn.sigmoid(jnp.mean(x, axis=-1))


def log_normal(x, mean, scale, xp):
    return xp.sum(-0.5 * ((x - mean) / scale) ** 2 - xp.log(scale) - 0.9189385, axis=-1)


def weighted_sigmoid(d):
    """Every contender gets the parameters as data, and returns the mean and its spread."""
    n = ELEMENTS // d
    ones = np.ones(d, np.float32)
    on_host = (3.5 * ones, ones, (3.5 - 0.5 / d**0.5) * ones, ones)
    parameters = jax.device_put(on_host)

    def ours(key, p_mean, p_scale, q_mean, q_scale):
        p, q = jaxis.Gaussian(p_mean, p_scale), jaxis.Gaussian(q_mean, q_scale)
        return jaxis.expectation(key, sigmoid_of_mean, p, n=n, proposal=q)

    def with_gradient(key, p_mean, *rest):
        return jax.value_and_grad(lambda m: ((e := ours(key, m, *rest)).value, e), has_aux=True)(p_mean)

    def plain(key, p_mean, p_scale, q_mean, q_scale):
        x = q_mean + q_scale * jax.random.normal(key, (n, d))
        terms = jnp.exp(log_normal(x, p_mean, p_scale, jnp) - log_normal(x, q_mean, q_scale, jnp))
        terms = terms * sigmoid_of_mean(x)
        return jnp.mean(terms), jnp.std(terms)

    def with_tfp(key, p_mean, p_scale, q_mean, q_scale):
        p = tfp.distributions.MultivariateNormalDiag(p_mean, p_scale)
        q = tfp.distributions.MultivariateNormalDiag(q_mean, q_scale)

        def moments(x):
            term = jnp.exp(p.log_prob(x) - q.log_prob(x)) * sigmoid_of_mean(x)
            return jnp.stack([term, term**2], axis=-1)

        return tfp.monte_carlo.expectation(moments, q.sample(n, seed=key))

    def with_numpy(p_mean, p_scale, q_mean, q_scale):
        x = q_mean + q_scale * np.random.default_rng(0).standard_normal((n, d), np.float32)
        terms = np.exp(log_normal(x, p_mean, p_scale, np) - log_normal(x, q_mean, q_scale, np))
        terms = terms / (1 + np.exp(-np.mean(x, axis=-1)))
        return np.mean(terms), np.std(terms)

    jitted = {"jaxis": ours, "gradient": with_gradient, "plain": plain, "tfp": with_tfp}
    calls = {name: lambda f=jax.jit(f): f(KEY, *parameters) for name, f in jitted.items()}  # noqa: B008
    seconds = best_seconds({**calls, "numpy": lambda: with_numpy(*on_host)})
    rates = [n / seconds[name] / 1e6 for name in ("jaxis", "plain", "numpy", "tfp")]
    return [d, *rates, seconds["plain"] / seconds["jaxis"], seconds["gradient"] / seconds["jaxis"]]


def latency():
    def call(key=KEY):
        p, q = jaxis.Gaussian(3.5, 1.0), jaxis.Gaussian(3.0, 1.0)
        return jaxis.expectation(key, lambda x: jax.nn.sigmoid(x), p, n=1000, proposal=q)

    start = time.perf_counter()
    jax.block_until_ready(call())
    first = time.perf_counter() - start
    jitted = jax.jit(call)
    seconds = best_seconds({"eager": call, "jit": lambda: jitted(KEY)}, rounds=200)
    return [first, 1e3 * seconds["eager"], 1e3 * seconds["jit"]]


print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {len(os.sched_getaffinity(0))} CPU cores\n")
print_table(["first call, s", "repeat with a fresh lambda, ms", "inside jit, ms"], [latency()])
rows = [weighted_sigmoid(d) for d in (1, 10, 64)]
print_table(
    ["d", "jaxis, M/s", "plain JAX", "NumPy", "TFP", "jaxis / plain JAX", "with gradient / value"], rows
)
print(f"Geometric mean of jaxis / plain JAX: {statistics.geometric_mean(row[5] for row in rows):.1f}")
