"""Direction numbers of the Sobol' sequence (Joe and Kuo 2008), from the table that SciPy ships."""

from functools import lru_cache
from importlib import resources

import numpy as np
from jaxtyping import UInt32

BITS = 32
MAX_DIMENSION = 21201


@lru_cache(maxsize=16)
def direction_numbers(dimension: int) -> UInt32[np.ndarray, "32 dimension"]:
    """Row b is what bit b of a point's Gray code adds to each coordinate, as a binary fraction.

    >>> (direction_numbers(2)[:3] / 2**32).tolist()
    [[0.5, 0.5], [0.25, 0.75], [0.125, 0.625]]
    """
    polynomials, initial = (column[:dimension] for column in _table())
    degrees = np.frexp(polynomials)[1] - 1
    numbers = np.zeros((BITS, dimension), np.int64)
    numbers[: initial.shape[1]] = initial.T
    for row in range(BITS):
        recurrence = numbers[row - degrees, np.arange(dimension)]
        for lag in range(1, min(row, degrees.max()) + 1):
            coefficient = (lag <= degrees) & (polynomials >> np.maximum(degrees - lag, 0))
            recurrence ^= coefficient * (numbers[row - lag] << lag)
        numbers[row] = np.where(row < degrees, numbers[row], recurrence)
    # The first coordinate is van der Corput's sequence, which has no polynomial.
    numbers[:, 0] = 1
    return (numbers << np.arange(BITS - 1, -1, -1)[:, None]).astype(np.uint32)


@lru_cache(maxsize=1)
def _table() -> tuple[np.ndarray, np.ndarray]:
    # SciPy's public interface reaches the last direction numbers only by stepping through 2^31 points.
    path = resources.files("scipy") / "stats" / "_sobol_direction_numbers.npz"
    with path.open("rb") as file, np.load(file) as table:
        return table["poly"].astype(np.int64), table["vinit"]
