"""How a budget is cut into chunks."""

import dataclasses
import math
from typing import Any

import jax

from jaxis.engine.problem import Problem
from jaxis.points import sobol
from jaxis.points.noise import Noise
from jaxis.staging.batching import footprint
from jaxis.weights.pareto import tail_length

MAX_DRAWS = 10**14

# Elements in a chunk's largest array. On CPU, less leaves cores idle and more leaves the cache. A GPU needs
# enough work in each kernel to hide its launch.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**20, 2**25
_MIN_CHUNK = 64
# XLA vectorises a loop only if its threads get equal shares, so chunks are multiples of one of these.
_GRANULES = (3840, 960, 240, 48, 16, 1)
_SOBOL_REPLICATES = 16
_GROUPED_REPLICATES = 240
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
        return self.size // max(self.size // _GRANULES[0], 1)

    @property
    def tail_length(self) -> int:
        """A lane hides its second-largest term, so the tail is kept short enough for few to have one in it."""
        exact = self.chunks == 1 and self.lanes == self.size
        return min(tail_length(self.draws), self.lanes if exact else max(self.lanes // 8, 15))


def make_plan(problem: Problem, n: int, points: str, scout: bool = True) -> Plan:
    """Spend at most n evaluations, and all of them unless the points come in fixed numbers."""
    if n > MAX_DRAWS:
        raise ValueError(f"n = {n:.3g} is above the limit of {MAX_DRAWS:.0e}. Use a better proposal instead.")
    most, calls_host = largest_chunk(problem)
    scouts = (
        min(n // _DRAWS_PER_SCOUT, _MOST_SCOUTS, most)
        if scout and problem.sampled is not problem.target
        else 0
    )
    draws = n - scouts
    if points in ("sobol", "net"):
        plan = _sobol_plan(draws, most)
        return dataclasses.replace(
            plan, points=points if plan.draws <= sobol.MAX_POINTS else "sobol", scouts=scouts
        )
    # Each replicate gets whole pairs, and enough points to spread over the strata.
    replicates = 1 if points == "iid" else min(_GROUPED_REPLICATES, math.isqrt(draws // 2), most // 2)
    points, block = (points, 2 * replicates) if replicates > 1 else ("iid", 1)
    chunks = -(-draws // most)
    if calls_host:
        # The host would see the padding, and each call may be costly.
        chunks = next((k for k in range(chunks, 2 * chunks) if draws % k == 0), chunks)
        size = draws // (chunks * block) * block
        return Plan(points, size * chunks, size, max(replicates, 1), scouts)
    size = -(-draws // chunks)
    granule = next(g for g in (math.lcm(g, block) for g in _GRANULES) if 32 * g <= size or g == block)
    return Plan(points, draws, -(-size // granule) * granule, max(replicates, 1), scouts)


def largest_chunk(problem: Problem) -> tuple[int, bool]:
    """The most draws that a chunk should hold, and whether evaluating them calls back to Python."""

    def evaluate(noise: Noise) -> Any:
        draw = problem.draw(noise)
        return draw, problem.values(draw.point), problem.controls and problem.controls[0](draw.point)

    width, calls_host = footprint(evaluate, problem.source.noise)
    controls = 1 if problem.controls is None else problem.controls[1].size
    per_draw = max(width, problem.source.noise_size, sum(problem.outputs.sizes) * controls)
    elements = _CPU_ELEMENTS if jax.default_backend() == "cpu" else _ACCELERATOR_ELEMENTS
    return max(elements // per_draw, _MIN_CHUNK), calls_host


def _sobol_plan(draws: int, most: int) -> Plan:
    """Sobol' points are balanced in powers of two, so the number of replicates, 8 to 16, takes up the rest."""
    if draws < 2:
        raise ValueError("Sobol' points need n of at least 2, for an error bar. Raise n.")
    each = 1 << (draws // (_SOBOL_REPLICATES + 1)).bit_length()
    if each > sobol.MAX_POINTS:
        raise ValueError(
            f"The Sobol' sequence has {sobol.MAX_POINTS} points, which allows n up to "
            f"{_SOBOL_REPLICATES * sobol.MAX_POINTS}. Merge several runs, or use points='iid'."
        )
    replicates = draws // each
    per_chunk = min(each, 1 << max((most // replicates).bit_length() - 1, 1))
    return Plan("sobol", replicates * each, replicates * per_chunk, replicates)
