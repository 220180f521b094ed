"""The automatic proposal on generated problems and on the awkward ones, beside plain Sobol' points.

uv run --extra bench python benchmarks/unseen.py [--n 1e5] [--problems 102 103] [--awkward] [--float32]
"""

import argparse
import statistics
import warnings

import jax
import numpy as np
from generated import FAMILIES, generate
from problems import AWKWARD
from timing import print_table

import jaxis

RATIO_CAP = 1e4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--n", type=float, default=1e5)
parser.add_argument("--problems", type=int, nargs="+", default=[102, 103], help="seeds of the generator")
parser.add_argument("--families", nargs="+", default=list(FAMILIES))
parser.add_argument("--keys", type=int, default=20)
parser.add_argument("--awkward", action="store_true", help="run the reliability and awkward problems instead")
parser.add_argument("--float32", action="store_true")
arguments = parser.parse_args()
jax.config.update("jax_enable_x64", not arguments.float32)
warnings.simplefilter("ignore", jaxis.UnreliableWarning)


def measure(problem, **options):
    """The RMSE, and how many runs miss yet pass, and are flagged."""
    runs = [problem.solve(jax.random.key(seed), arguments.n, **options) for seed in range(arguments.keys)]
    errors, covered = np.transpose([problem.error(run) for run in runs])
    reliable = np.array([bool(run.reliable) for run in runs])
    return float(np.sqrt(np.mean(errors**2))), int(np.sum(reliable & (covered == 0))), int(np.sum(~reliable))


generated = {
    f"{name} {seed}": generate(name, seed) for name in arguments.families for seed in arguments.problems
}
rows = []
for name, problem in (AWKWARD if arguments.awkward else generated).items():
    rmse, misses, flagged = measure(problem)
    plain = measure(problem, proposal=None, points="sobol")[0]
    rows.append(
        [name, problem.d, rmse, min(np.nan_to_num(plain / rmse, nan=np.inf), RATIO_CAP), misses, flagged]
    )
    jax.clear_caches()
print_table(["problem", "d", "RMSE", "plain Sobol' / jaxis", "miss and pass", "flagged"], rows)
total = len(rows) * arguments.keys
print(
    f"Of {total} runs, {sum(row[4] for row in rows)} miss and pass, and {sum(row[5] for row in rows)} are flagged."
)
gain = statistics.geometric_mean(row[3] for row in rows)
print(f"Geometric mean of the ratios, each capped at {RATIO_CAP:.0f}: {gain:.0f}")
