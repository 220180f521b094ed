"""Fit a local-level model to the Nile's flow by gradient ascent on a particle filter's log likelihood.

Run: python examples/nile.py

data/nile.csv holds the annual flow at Aswan from 1871 to 1970, in 10^8 cubic metres. It is in the public
domain, and was copied from the data sets of statsmodels.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxis import Gaussian
from jaxis.sequential import StateSpaceModel, particle_filter, particle_smoother

years, flow = np.loadtxt(Path(__file__).parent / "data" / "nile.csv", delimiter=",", skiprows=1, unpack=True)


def local_level(log_variances):
    noise, drift = jnp.exp(log_variances / 2)
    return StateSpaceModel(
        initial=Gaussian(1000.0, 100.0),
        transition=lambda level, t: Gaussian(level, drift),
        observation=lambda level, t: Gaussian(level, noise),
    )


@jax.jit
def maximum_likelihood(key, log_variances, steps=200):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.2, steps), b2=0.9)

    def loss(log_variances, key):
        return -particle_filter(key, local_level(log_variances), flow, n=2000).log_likelihood

    def step(carry, key):
        log_variances, state = carry
        update, state = optimizer.update(jax.grad(loss)(log_variances, key), state)
        return (log_variances + update, state), None

    return jax.lax.scan(step, (log_variances, optimizer.init(log_variances)), jax.random.split(key, steps))[
        0
    ][0]


if __name__ == "__main__":
    fit_key, smooth_key = jax.random.split(jax.random.key(0))
    fitted = maximum_likelihood(fit_key, jnp.log(jnp.array([5000.0, 5000.0])))
    print("Variances of the observations and of the level's steps:", np.exp(fitted).round())

    smoothed = particle_smoother(smooth_key, local_level(fitted), flow, n=10**4)
    print(smoothed.filtered)
    print("The level fell fastest in", int(years[1 + np.argmin(np.diff(smoothed.mean))]))
    for year, mean, variance in list(zip(years, smoothed.mean, smoothed.variance, strict=True))[::11]:
        print(f"{year:.0f}: {mean:4.0f} ± {variance**0.5:.0f}")
