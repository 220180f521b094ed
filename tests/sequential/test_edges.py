import jax
import numpy as np
import pytest
from scipy import stats

from jaxis import Gaussian, Uniform
from jaxis.sequential import StateSpaceModel, particle_filter


def log_likelihood(key, drift, width):
    model = StateSpaceModel(
        Gaussian(0.0), lambda x, t: Gaussian(drift), lambda x, t: Uniform(x - width, x + width)
    )
    return particle_filter(key, model, [0.0, 1.0], n=10**5).log_likelihood


def test_an_observations_edge_may_follow_the_state_but_not_a_parameter(key):
    exact = (stats.norm.pdf(0) - stats.norm.pdf(2)) / (stats.norm.cdf(2) - 0.5)
    np.testing.assert_allclose(jax.grad(lambda drift: log_likelihood(key, drift, 1.0))(0.0), exact, atol=0.02)
    with pytest.raises(ValueError, match="edge of the observation's support"):
        jax.grad(lambda width: log_likelihood(key, 0.0, width))(1.0)
