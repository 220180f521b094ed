"""How the evaluations are shared between the search for a proposal and the estimate."""

import dataclasses

MAX_DIMENSION = 512
CANDIDATES = 6
NEWTON_ROUNDS, STEP_FRACTIONS, PROBE_ROUNDS, VALLEY_FRACTIONS = 3, (3.0, 1.0, 0.4, 0.1), 4, (0.5, 0.15)
GRADIENT_COST = 3

# Past this, a longer search gains little, and its memory would grow.
_LONGEST_SEARCH = 2**18
_FEW_MODES, _MOST_MODES = 6, 12


@dataclasses.dataclass(frozen=True)
class Budget:
    dimension: int
    event: bool
    final: int
    """Evaluations for the estimate, its scouts included."""
    pilot: int
    """Points in the survey of each candidate. The first two surveys also explore."""
    starts: int
    climbs: int
    modes: int
    components: int
    rounds: int
    batch: int
    waves: int = 1
    """Searches for modes. `starts` and `modes` are for each."""

    @property
    def search(self) -> int:
        """The evaluations that the search makes."""
        per_mode = _per_mode(self.dimension, self.starts, self.event)
        climbing = (self.climbs + 2) * self.starts * GRADIENT_COST
        finding = self.waves * (climbing + self.modes * per_mode)
        return (CANDIDATES - self.event) * self.pilot + finding + self.rounds * self.batch


def share(n: int, dimension: int, event: bool) -> Budget | None:
    """The plan for a budget of n, or None if that is too small to adapt."""
    if dimension > MAX_DIMENSION:
        return None
    final = _final_points(n)
    final += min(final // 127, 1024)
    left = min(n - final, _LONGEST_SEARCH)
    pilot = _power_of_two(left // 16)
    # A gradient by differences must fit in the cost of one step of all the starts.
    starts = max(min(int(0.35 * left**0.5), 256), dimension // GRADIENT_COST + 1, 4)
    climbs = max(left // (5 * GRADIENT_COST * starts) - 2, 8)
    per_mode = _per_mode(dimension, starts, event)
    # A lost mode costs more than a rough fit, so a small budget goes to the first few modes before the rounds.
    few = min((left // 2 - 200) // per_mode, _FEW_MODES) if dimension <= 16 else 1
    modes = max(min(max(left // (4 * per_mode), few), _MOST_MODES, starts), 1)
    budget = Budget(dimension, event, final, pilot, starts, climbs, modes, modes + 1, 0, 0)
    if not event and modes >= 4 and GRADIENT_COST * (starts // 2) > dimension:
        budget = dataclasses.replace(budget, starts=starts // 2, modes=modes // 2, waves=2)
    left -= budget.search
    batch = _power_of_two(left // 6)
    if pilot < 16 or batch < 16:
        return None
    components = max(modes + 1, min(batch // (16 * dimension), _MOST_MODES + 1), 3)
    return dataclasses.replace(budget, components=components, rounds=left // batch, batch=batch)


def _final_points(n: int) -> int:
    """A power of two if one fits, since Sobol' points gain little from more. Otherwise a few large blocks."""
    whole = _power_of_two(n)
    options = [whole // 16 * blocks for blocks in (16, 8, 24, 12, 20, 10, 28, 14)]
    fitting = [final for final in options if 0.5 * n <= final <= 0.72 * n]
    if n < 4 * _LONGEST_SEARCH:
        return fitting[0] if fitting else max(whole // 2, 1)
    left = n - _LONGEST_SEARCH - 1024
    return left - left % (_power_of_two(left) // 8)


def slice_knots(dimension: int) -> int:
    """How many points on each side of a mode trace its shape along one axis."""
    return 14 if dimension <= 32 else 8


def _per_mode(dimension: int, starts: int, event: bool) -> int:
    valleys, hessian = len(VALLEY_FRACTIONS) * starts, GRADIENT_COST * (dimension + 1)
    if event:
        return valleys + hessian
    along_axes = 2 * dimension * (PROBE_ROUNDS + slice_knots(dimension))
    return valleys + NEWTON_ROUNDS * (hessian + len(STEP_FRACTIONS)) + along_axes


def _power_of_two(n: int) -> int:
    """The largest that is at most n, or 0."""
    return 1 << n.bit_length() - 1 if n > 0 else 0
