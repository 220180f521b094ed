import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.stats import qmc

from jaxis.points.directions import direction_numbers
from jaxis.points.sobol import MAX_DIMENSION, MAX_POINTS, sobol_bits

words = st.integers(0, 2**32 - 1)
seeds = st.tuples(words, words).map(np.uint32)


def scipy_bits(start, count, dimension):
    engine = qmc.Sobol(dimension, scramble=False, bits=32)
    return (engine.random_base2((start + count - 1).bit_length())[start : start + count] * 2**32).astype(
        np.uint32
    )


def replicates(runs, count, dimension):
    """Uniforms from consecutive seeds, which are the hardest for a hash to tell apart."""
    seeds = np.stack([np.zeros(runs), np.arange(runs)], axis=1).astype(np.uint32)
    return (np.asarray(jax.vmap(lambda seed: sobol_bits(seed, 0, count, dimension))(seeds)) + 0.5) / 2**32


def nested_uniform_replicates(runs, count, dimension):
    """Owen's definition: a coin for each node of the binary tree of leading digits, in each coordinate."""
    random, depth = np.random.default_rng(0), (count - 1).bit_length()
    cells = scipy_bits(0, count, dimension).astype(int) >> (32 - depth)
    scrambled = np.tile(cells, (runs, 1, 1))
    for level in range(depth):
        coins = random.integers(2, size=(runs, 2**level, dimension))
        scrambled ^= coins[:, cells >> (depth - level), np.arange(dimension)] << (depth - level - 1)
    return (scrambled + random.random(scrambled.shape)) / 2**depth


def integration_errors(uniforms):
    return np.mean(np.prod(np.exp(uniforms) / (np.e - 1), axis=-1), axis=-1) - 1


@pytest.mark.parametrize(
    ("start", "count", "dimension"),
    [(0, 1, 1), (3072, 1000, 3), (2**19, 2**12, 2), (64, 33, 4096), (0, 16, MAX_DIMENSION)],
)
def test_plain_points_equal_scipys(start, count, dimension):
    chunk = jax.jit(lambda start: sobol_bits(None, start, count, dimension))(np.uint32(start))
    np.testing.assert_array_equal(chunk, scipy_bits(start, count, dimension))


def test_direction_numbers_equal_scipys_to_the_last_bit():
    # No public call reaches the later numbers in reasonable time.
    table = getattr(qmc.Sobol(MAX_DIMENSION, scramble=False, bits=32), "_sv", None)
    if table is None:
        pytest.skip("SciPy keeps its direction numbers elsewhere")
    np.testing.assert_array_equal(direction_numbers(MAX_DIMENSION), table.T)


def test_the_last_point_is_the_last_direction_number():
    np.testing.assert_array_equal(sobol_bits(None, MAX_POINTS - 4, 4, 2)[-1], direction_numbers(2)[-1])


@given(seeds, st.integers(0, 7))
def test_a_chunk_does_not_depend_on_its_size_or_on_later_dimensions(seed, chunk):
    whole = np.asarray(sobol_bits(seed, 0, 1024, 5))
    np.testing.assert_array_equal(sobol_bits(seed, 128 * chunk, 100, 3), whole[128 * chunk :][:100, :3])


@given(seeds, st.integers(0, 2**22 - 1))
def test_scrambling_keeps_one_point_in_every_elementary_box(seed, chunk):
    points = np.asarray(sobol_bits(seed, 1024 * chunk, 1024, 5)).astype(int)
    np.testing.assert_array_equal(np.sort(points >> 22, axis=0).T, np.tile(np.arange(1024), (5, 1)))
    for digits in range(11):
        boxes = points[:, 0] >> (32 - digits) << (10 - digits) | points[:, 1] >> (22 + digits)
        assert len(np.unique(boxes)) == 1024


def test_each_point_is_uniform_on_the_square_and_in_its_last_digits():
    uniforms = replicates(20_000, 16, 2)
    squares = np.floor(8 * uniforms).astype(int) @ [8, 1]
    last_digits = (uniforms[..., 0] * 2**32).astype(int) % 64
    for cells in np.concatenate([squares, last_digits], axis=1).T:
        assert stats.chisquare(np.bincount(cells, minlength=64)).pvalue > 1e-3 / 32


def test_variance_falls_like_the_cube_of_n():
    uniforms, counts = replicates(400, 4096, 1), 2 ** np.arange(4, 13)
    variances = [np.mean(integration_errors(uniforms[:, :count]) ** 2) for count in counts]
    # One point in each stratum gives the integral of f'^2 / (12 n^3); 400 runs measure that to 7%.
    np.testing.assert_allclose(variances, (np.e + 1) / (np.e - 1) / 24 / counts**3.0, rtol=0.28)


@pytest.mark.parametrize(("count", "dimension"), [(16, 2), (256, 1), (256, 4)])
def test_errors_are_distributed_as_under_nested_uniform_scrambling(count, dimension):
    ours = integration_errors(replicates(5000, count, dimension))
    owens = integration_errors(nested_uniform_replicates(5000, count, dimension))
    assert stats.ks_2samp(ours, owens).pvalue > 1e-3
    # A linear scrambling has the same variance, but a far larger fourth moment.
    for power in 2, 4:
        assert stats.ttest_ind(ours**power, owens**power).pvalue > 1e-3


@pytest.mark.parametrize(
    ("start", "count", "dimension", "message"),
    [
        (0, 4, MAX_DIMENSION + 1, "at most 21201 dimensions"),
        (0, MAX_POINTS + 1, 1, r"has 2\*\*32 points"),
        (MAX_POINTS, 4, 1, r"has 2\*\*32 points"),
        (3, 3, 1, "multiple of 4"),
        (0, 0, 1, "positive"),
    ],
)
def test_points_that_the_sequence_lacks_are_refused(start, count, dimension, message):
    with pytest.raises(ValueError, match=message):
        sobol_bits(None, start, count, dimension)
