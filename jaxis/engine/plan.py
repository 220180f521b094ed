"""How a budget is cut into chunks."""

import dataclasses
import math

import jax

from jaxis.engine.problem import Problem
from jaxis.points import sobol
from jaxis.staging.staged import width
from jaxis.weights.pareto import tail_length

POINTS = ("iid", "sobol", "antithetic", "stratified")
MAX_DRAWS = 10**15

# Elements in a chunk's largest array. On CPU, less leaves cores idle and more leaves the cache. A GPU needs
# enough work in each kernel to hide its launch.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**20, 2**25
_MIN_CHUNK = 64
_LANES = 4096
_SOBOL_REPLICATES = 16
_GROUPED_REPLICATES = 256
_MOST_SCOUTS, _DRAWS_PER_SCOUT = 1024, 128


@dataclasses.dataclass(frozen=True)
class Plan:
    points: str
    draws: int
    size: int
    """Draws in a chunk. The last chunk may be padded."""
    replicates: int = 1
    """Independent sets of dependent points, or 1 if all points are independent."""
    scouts: int = 0
    """Evaluations at draws from the target, which look for what the proposal misses."""

    @property
    def chunks(self) -> int:
        return -(-self.draws // self.size)

    @property
    def lanes(self) -> int:
        return self.size // max(self.size // _LANES, 1)

    @property
    def tail_length(self) -> int:
        """Lanes hide their second-largest term, so the tail is kept short enough for few to have one in it."""
        exact = self.chunks == 1 and self.lanes == self.size
        return min(tail_length(self.draws), self.lanes if exact else max(self.lanes // 8, 15))


def make_plan(problem: Problem, n: int, points: str, scout: bool = True) -> Plan:
    """Spend at most n evaluations, and all of them unless the points come in fixed numbers."""
    if n > MAX_DRAWS:
        raise ValueError(f"n = {n:.3g} is above the limit of {MAX_DRAWS:.0e}. Use a better proposal instead.")
    most = _largest_chunk(problem)
    scouts = min(n // _DRAWS_PER_SCOUT, _MOST_SCOUTS, most) if scout and problem.proposal is not None else 0
    draws = n - scouts
    if points == "sobol":
        plan = _sobol_plan(problem, draws, most)
        return dataclasses.replace(plan, scouts=min(n - plan.draws, 2 * scouts))
    if points != "iid" and draws >= 32:
        # Each replicate gets whole pairs, and enough points to spread over the strata.
        replicates = min(_GROUPED_REPLICATES, math.isqrt(draws // 2), max(most // 2, 2))
        size = _even_size(-(-draws // (2 * replicates)), max(most // (2 * replicates), 1)) * 2 * replicates
        return Plan(points, draws, size, replicates, scouts)
    size = _even_size(draws, most)
    chunks = -(-draws // size)
    if scouts and draws % size and chunks <= scouts:
        size = draws // chunks
        draws = size * chunks
    return Plan("iid", draws, size, scouts=n - draws)


def _largest_chunk(problem: Problem) -> int:
    def evaluate(noise: jax.Array) -> object:
        draw = problem.draw(noise)  # pyright: ignore[reportArgumentType]
        return draw, problem.values(draw.point), problem.controls and problem.controls[0](draw.point)

    controls = 1 if problem.controls is None else problem.controls[1].size
    outputs = sum(problem.outputs.sizes) * controls
    per_draw = max(width(evaluate, problem.source.noise), problem.source.noise_size, outputs)
    elements = _CPU_ELEMENTS if jax.default_backend() == "cpu" else _ACCELERATOR_ELEMENTS
    return max(elements // per_draw, _MIN_CHUNK)


def _even_size(total: int, most: int) -> int:
    """A chunk size that divides the total if one is near, so that no evaluation is wasted on padding."""
    fewest = -(-total // most)
    smallest = -(-total // fewest)
    return next(
        (total // k for k in range(fewest, min(2 * fewest, fewest + 10**4) + 1) if total % k == 0), smallest
    )


def _sobol_plan(problem: Problem, draws: int, most: int) -> Plan:
    """Sobol' points are balanced in powers of two, so the number of replicates takes up the rest."""
    if draws < 2:
        raise ValueError("Sobol' points need n of at least 2, for an error bar. Raise n.")
    each = 1 << (draws // _SOBOL_REPLICATES).bit_length()
    each = each // 2 if draws // max(each // 2, 1) <= _SOBOL_REPLICATES and each > 1 else each
    if each > sobol.MAX_POINTS:
        raise ValueError(
            f"The Sobol' sequence has {sobol.MAX_POINTS} points, which allows n up to "
            f"{_SOBOL_REPLICATES * sobol.MAX_POINTS}. Merge several runs, or use points='iid'."
        )
    replicates = draws // each
    per_chunk = min(each, 1 << max((most // replicates).bit_length() - 1, 1))
    return Plan("sobol", replicates * each, replicates * per_chunk, replicates)
