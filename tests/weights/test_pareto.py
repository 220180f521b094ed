import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxis.weights.pareto import fit_pareto, tail_length

SIZE = 300


def quantiles(k, length=SIZE):
    return stats.genpareto.isf((np.arange(length) + 0.5) / length, k)


def padded(values, filler=0.0):
    return np.concatenate([values, np.full(SIZE - len(values), filler)])


def test_tail_length_rounds_up_and_grows_with_autocorrelation():
    assert [tail_length(n) for n in (10, 21, 225, 901, 10**6)] == [2, 5, 45, 91, 3000]
    assert tail_length(10**4, r_eff=0.25) == 600


@pytest.mark.parametrize("k", [-0.3, 0.0, 0.5, 1.5])
def test_fit_agrees_with_maximum_likelihood(k):
    draws = 3 * np.sort(stats.genpareto.rvs(k, size=SIZE, random_state=0))[::-1]
    likeliest_k, _, likeliest_sigma = stats.genpareto.fit(draws, floc=0)
    fitted_k, sigma = fit_pareto(draws, SIZE)
    # The two estimators differ by far less than their standard error of (1 + k) / 17.
    assert fitted_k == pytest.approx((SIZE * likeliest_k + 5) / (SIZE + 10), abs=0.03)
    assert sigma == pytest.approx(likeliest_sigma, rel=0.03)


def test_values_past_a_traced_length_are_ignored(x64):
    lengths = np.array([20, 49, 100])
    tails = np.stack([padded(quantiles(0.7, length), np.nan) for length in lengths])
    alone = [fit_pareto(quantiles(0.7, length), int(length)) for length in lengths]
    np.testing.assert_allclose(np.transpose(jax.vmap(fit_pareto)(tails, lengths)), alone, rtol=1e-10)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_k_does_not_depend_on_the_scale(scale):
    k, sigma = fit_pareto(quantiles(0.5), SIZE)
    np.testing.assert_allclose(fit_pareto(scale * quantiles(0.5), SIZE), (k, scale * sigma), rtol=1e-4)


def test_values_above_a_tie_are_fitted_alone():
    above = padded(quantiles(1.0, 40))
    np.testing.assert_array_equal(fit_pareto(above, SIZE), fit_pareto(above, 40))


@pytest.mark.parametrize(
    ("tail", "length", "k"),
    [
        (np.zeros(SIZE), SIZE, -np.inf),
        (np.ones(SIZE), SIZE, -np.inf),
        (padded(np.ones(30)), SIZE, -np.inf),
        (padded([3.0, 1.0]), SIZE, -np.inf),
        (quantiles(0.0), 4, np.inf),
        (quantiles(0.0), 0, np.inf),
        (padded([1e30], 1e-20), SIZE, np.inf),
        (padded([np.inf], 1.0), SIZE, np.inf),
        (padded([np.nan], 1.0), SIZE, np.nan),
    ],
)
def test_k_says_why_there_is_no_fit(tail, length, k):
    np.testing.assert_array_equal(fit_pareto(tail, length), (k, 0))


@given(st.lists(st.floats(0, 2.0**127, width=32), min_size=1, max_size=40))
def test_finite_input_never_gives_nan(values):
    k, sigma = fit_pareto(padded(sorted(values, reverse=True)), len(values))
    assert not jnp.isnan(k)
    assert sigma >= 0
