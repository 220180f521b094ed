"""From a problem, a key and a budget to an estimate."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxis.engine.chunks import chunk_count, chunk_noise, drawer, evaluator
from jaxis.engine.derivatives import with_derivatives
from jaxis.engine.loop import fold
from jaxis.engine.plan import Plan, make_plan
from jaxis.engine.problem import Problem
from jaxis.engine.scouts import misses_mass
from jaxis.points.counter import Seed, seed_from_key
from jaxis.weights.conclusion import conclude, keep_top
from jaxis.weights.estimate import Estimate, Record
from jaxis.weights.moments import Moments, as_digits, merge_moments, no_draws, summarize
from jaxis.weights.verdict import Fault, flag


@functools.partial(jax.jit, static_argnames=("n", "points", "spent"))
def run(
    problem: Problem, key: PRNGKeyArray, n: int, points: str, spent: int = 0, faults: Array | int = 0
) -> Estimate:
    """The estimate from at most n evaluations. Compiled once for each structure of problem.

    `spent` and `faults` are those of the search for a proposal, if there was one.
    """
    plan, seed = make_plan(problem, n, points), seed_from_key(key)
    frozen = jax.lax.stop_gradient(problem)
    moments = keep_top(stream(frozen, plan, seed), plan.tail_length)
    missed = (
        misses_mass(frozen, moments, seed, plan.scouts)
        if plan.scouts
        else jnp.zeros(len(moments.center), bool)
    )
    record = Record(
        moments=with_derivatives(problem, plan, seed, moments),
        spent=as_digits(spent + plan.draws + plan.scouts),
        faults=jnp.int32(faults) | flag(Fault.UNREACHED, missed),
        seeds=seed[None],
        outputs=problem.outputs,
    )
    return conclude(record)


def stream(problem: Problem, plan: Plan, seed: Seed) -> Moments:
    """The moments of all the plan's draws, in the memory of one chunk."""
    draw, evaluate = drawer(problem), evaluator(problem)

    def part(index: Array) -> Moments:
        terms = evaluate(draw(chunk_noise(problem, plan, seed, index)), chunk_count(plan, index))
        return summarize(terms, problem.self_normalize, plan.lanes, plan.replicates)

    return fold(part, merge_moments, no_draws, plan.chunks)
