"""One run of tempered sequential Monte Carlo along a path, in a fixed number of rounds."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxis.distributions.base import Scalar
from jaxis.points.counter import Seed, substream
from jaxis.points.noise import random_noise
from jaxis.sequential.annealing.budget import Budget
from jaxis.sequential.annealing.fitting import Scatter, fit_gaussian
from jaxis.sequential.annealing.moves import LONGEST_STEP, Walkers, hamiltonian_move, kernel_move
from jaxis.sequential.annealing.path import Evaluate, Path
from jaxis.sequential.annealing.schedule import next_stage, step_for_ess
from jaxis.sequential.population import Weights, effective_size, key_at, normalize, take
from jaxis.staging.staged import Staged
from jaxis.weights.resampling import resample

_ACCEPTANCE, _ACCEPTANCE_WITHOUT_GRADIENT = 0.85, 0.3


class Settings(eqx.Module):
    ess: Scalar
    resample_below: Scalar
    kernel: Staged | None
    budget: Budget = eqx.field(static=True)
    use_gradient: bool = eqx.field(static=True)


class Run(NamedTuple):
    path: Path
    walkers: Walkers
    log_weights: Weights
    """Normalised."""
    founders: Int[Array, " n"]
    log_evidence: Scalar
    temperature: Scalar
    step: Scalar
    stage: Int[Array, ""]
    stage_ends: Float[Array, " stages"]
    """Zero, then the temperature at which each stage ends, padded with ones."""
    rounds_left: Int[Array, ""]
    """In this stage."""
    scatter: Scatter
    """Of the rounds in which a pilot settles at the target."""


def temper(
    evaluate: Evaluate,
    settings: Settings,
    path: Path,
    step: Scalar,
    guess: Scalar,
    seed: Seed,
    pilot: Bool[Array, ""],
) -> Run:
    """The particles at the end of the path, with the log evidence less `guess`.

    Only a pilot refits its coordinates, since moves tuned in d² numbers to their own particles bias the evidence.
    """
    budget, d, dtype = settings.budget, path.center.size, path.center.dtype
    n, blocks = budget.particles, len(path.basis)
    climbing = jnp.where(pilot, budget.pilot - budget.settling, budget.main).astype(jnp.int32)
    threshold = n * jnp.where(pilot, jnp.maximum(settings.resample_below, 0.5), settings.resample_below)
    equal = jnp.full(n, -math.log(n), dtype)

    def log_ratios(run: Run) -> Weights:
        return run.walkers.site.log_density.target - run.walkers.site.log_density.start - guess

    def weighed(run: Run, temperature: Scalar) -> tuple[Weights, Weights, Scalar]:
        rise = temperature - run.temperature
        gain = jnp.where((rise > 0) & (run.log_weights > -jnp.inf), rise * log_ratios(run), 0)
        return normalize(run.log_weights + gain)

    def scatter(run: Run, temperature: Scalar) -> Scatter:
        site = run.walkers.site
        return Scatter.of(site.position, site.gradient.at(temperature), weighed(run, temperature)[1], blocks)

    def begin_stage(run: Run, turn: Array) -> Run:
        rise = step_for_ess(run.log_weights, log_ratios(run), settings.ess)
        end, rounds = next_stage(run.temperature, rise, settings.ess, climbing - turn, d)

        def refit() -> Run:
            fit = fit_gaussian(scatter(run, (run.temperature + end) / 2), n, settings.use_gradient)
            walkers = run.walkers._replace(site=fit.standardize(run.walkers.site))
            return run._replace(path=run.path.reframed(fit.shift, fit.factor), walkers=walkers)

        return jax.lax.cond(pilot, refit, lambda: run)._replace(
            stage=run.stage + 1,
            stage_ends=run.stage_ends.at[run.stage + 1].set(end),
            rounds_left=jnp.where(turn < climbing, rounds, budget.settling),
        )

    def resampled(run: Run, turn: Array) -> Run:
        ancestors = resample(key_at(seed, "resample", turn), run.log_weights)
        walkers, founders = take((run.walkers, run.founders), ancestors)
        return run._replace(walkers=walkers, founders=founders, log_weights=equal)

    def move(run: Run, turn: Array) -> Run:
        common = evaluate, run.path, run.walkers, run.temperature
        if settings.kernel is None:
            moved = hamiltonian_move(*common, run.step, seed, turn, settings.use_gradient)
        else:
            moved = kernel_move(*common, settings.kernel, seed, turn)
        wanted = _ACCEPTANCE if settings.use_gradient else _ACCEPTANCE_WITHOUT_GRADIENT
        acceptance = jnp.sum(jnp.exp(run.log_weights) * moved.acceptance)
        # A wild proposal may overflow, but a NaN among the particles must not pass for a zero density.
        nearby = moved.proposed.start >= jnp.min(run.walkers.site.log_density.start)
        undefined = jnp.any(nearby & jnp.isnan(moved.proposed.target))
        return run._replace(
            walkers=moved.walkers,
            step=jnp.minimum(run.step * jnp.exp(acceptance - wanted), LONGEST_STEP),
            log_evidence=jnp.where(undefined & jnp.isfinite(run.log_evidence), jnp.nan, run.log_evidence),
        )

    def one_round(turn: Array, run: Run) -> Run:
        run = jax.lax.cond(run.rounds_left == 0, begin_stage, lambda run, _: run, run, turn)
        end, left = run.stage_ends[run.stage], run.rounds_left
        temperature = jnp.where(left == 1, end, run.temperature + (end - run.temperature) / left)
        log_weights, weights, increment = weighed(run, temperature)
        run = run._replace(
            log_weights=log_weights,
            log_evidence=run.log_evidence + jnp.where(jnp.isfinite(run.log_evidence), increment, 0),
            temperature=temperature,
            rounds_left=left - 1,
        )
        run = move(
            jax.lax.cond(effective_size(weights) < threshold, resampled, lambda run, _: run, run, turn), turn
        )
        sums = jax.lax.cond(
            turn < climbing,
            lambda: run.scatter.sums,
            lambda: run.scatter.sums + scatter(run, temperature).sums,
        )
        return run._replace(scatter=Scatter(sums))

    noise = random_noise(substream(seed, "start"), 0, n * (2 * d + 1), 1, dtype)
    position, momentum = noise.normal[n:].reshape(2, n, d)
    zero, terms = jnp.zeros((), dtype), 2 * d // blocks + 1
    first = Run(
        path=path,
        walkers=Walkers(evaluate(path, position * path.widths), momentum, 2 * noise.tail[:n, 0]),
        log_weights=equal,
        founders=jnp.arange(n, dtype=jnp.int32),
        log_evidence=zero,
        temperature=zero,
        step=step,
        stage=jnp.int32(0),
        stage_ends=jnp.ones(budget.main + 1, dtype).at[0].set(0),
        rounds_left=jnp.int32(0),
        scatter=Scatter(jnp.zeros((blocks, terms, terms), dtype)),
    )
    rounds = jnp.where(pilot, budget.pilot, budget.main).astype(jnp.int32)
    return jax.lax.fori_loop(jnp.int32(0), rounds, one_round, first)
