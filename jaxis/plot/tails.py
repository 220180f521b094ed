"""The tail of the weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from jaxis.estimators.reweight import weigh
from jaxis.estimators.weighted_draws import WeightedDraws
from jaxis.inputs import require
from jaxis.plot.canvas import REFERENCE, as_axes, with_legend
from jaxis.plot.results import require_one_run, weights_and_values
from jaxis.weights.estimate import Estimate
from jaxis.weights.verdict import tail_shape

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def tail(source: Any, f: Any = None, /, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Log-log axes with the largest weights against the share of draws that reach each.

    `source` is `WeightedDraws`, log weights or an `Estimate`. An estimate keeps the terms w|f|, so those are
    shown, for its worst output. So they are for draws with a function `f`, and for log weights with values.

    The curve is a generalised Pareto tail with the fitted k, through the smallest and the median of the
    points. A tail that ends flatter than the dashed slope of k = 0.5 has infinite variance.
    """
    if isinstance(source, Estimate):
        require(f is None, "An estimate already holds its values of f. Leave f out.")
        estimate, what = source, "w|f|"
    else:
        self_normalize = isinstance(source, WeightedDraws) and source.self_normalize and f is not None
        estimate = weigh(*weights_and_values(source, f), self_normalize)
        what = "weight" if f is None else "w|f|"
    require_one_run(estimate)
    moments = estimate.record.moments
    worst = 0 if len(moments.tail) == 1 else int(np.argmax(tail_shape(moments)))
    largest, k = np.asarray(moments.tail, float)[worst], float(estimate.pareto_k)
    require(
        np.isfinite(largest) & np.isfinite(float(estimate.ess)),
        "A weight or a value is NaN or infinite, so there is no tail to draw. Check f and the log densities.",
    )
    largest = largest[largest > 0]
    require(
        largest.size > 0,
        f"Every {what} is zero, so there is no tail to draw. Move the proposal to where p|f| is positive.",
    )
    sizes = largest / largest[-1]
    rank = np.arange(1, sizes.size + 1)
    shares, rarity = rank / float(moments.draws), sizes.size / rank

    ax = as_axes(ax)
    shape = f"k = {k:.2f}" if np.isfinite(k) else "tied, no k" if k < 0 else "too few to fit k"
    # Terms that are nearly equal can have a large k, and yet be too small to matter.
    shape += ", yet judged reliable" if k > 0.5 and estimate.reliable else ""
    (points,) = ax.loglog(sizes, shares, ".", markersize=4, label=f"{label}: {shape}" if label else shape)
    if np.isfinite(k):
        scale = (np.median(sizes) - 1) / special.boxcox(2, k)
        curve = 1 + scale * special.boxcox(rarity, k)
        # Far beyond the largest point, the curve would show weights that nobody saw.
        seen = curve <= sizes[0] ** 1.5
        ax.plot(curve[seen], shares[seen], color=points.get_color(), linewidth=1)
    ax.plot(np.sqrt(rarity), shares, label="k = 0.5: flatter is infinite variance", **REFERENCE)
    ax.set(xlabel=f"{what}, relative to the start of the tail", ylabel="share of draws at least this large")
    # Under a decade, matplotlib labels every minor tick as a power of ten, and they collide.
    ax.xaxis.set_major_formatter("{x:g}")
    ax.tick_params(axis="x", which="minor", labelbottom=bool(ax.get_xlim()[1] < 10))
    ax.xaxis.set_minor_formatter("{x:g}")
    return with_legend(ax)
