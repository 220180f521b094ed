"""How a budget of evaluations is split into particles and rounds."""

import math
from typing import NamedTuple

from jaxis.inputs import require

GRADIENT_COST = 3
_PILOT, _SETTLING = 0.45, 0.1
_FEWEST_ROUNDS, _ENOUGH_ROUNDS = 10, 100
_FEWEST_PARTICLES = 32


class Budget(NamedTuple):
    """A round weighs every particle and moves it once."""

    particles: int
    pilot: int
    """The rounds of the pilot run, of which the last are `settling`."""
    settling: int
    main: int
    dense: bool
    """Whether there are enough particles to fit a full covariance."""
    spent: int


def split_budget(n: int, d: int, particles: int | None, use_gradient: bool, kernel_cost: int) -> Budget:
    evaluation = GRADIENT_COST if use_gradient else 1
    move = evaluation + kernel_cost
    if particles is None:
        # Both the particles and the rounds must grow with the budget: the one for modes, the other for mixing.
        particles = math.isqrt(GRADIENT_COST * n // move)
        if 2 * d <= n // (move * _ENOUGH_ROUNDS):
            particles = max(particles, 2 * d)
        particles = max(particles // 8 * 8, _FEWEST_PARTICLES)
    require(particles >= 2, "particles must be at least 2. Leave it out to have it chosen.")
    least = particles * (2 * evaluation + _FEWEST_ROUNDS * move)
    require(n >= least, f"n is {n}, but annealing {particles} particles takes {least} evaluations. Raise n.")
    rounds = (n // particles - 2 * evaluation) // move
    pilot = int(_PILOT * rounds)
    spent = particles * (2 * evaluation + rounds * move)
    return Budget(particles, pilot, int(_SETTLING * rounds), rounds - pilot, particles >= 1.5 * d, spent)
