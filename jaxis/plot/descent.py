"""A fit's history."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxis.adaptive.fit import Fit
from jaxis.plot.canvas import as_axes, with_legend
from jaxis.plot.results import require_one_run

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def history(fit: Fit, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Axes with the relative variance of one draw at each step of a fit, which should fall and level off.

    Steps at which f was zero at every draw have no variance, and are marked along the top.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"history takes a Fit, but got a {type(fit).__name__}. Pass what jaxis.fit returns.")
    require_one_run(fit.estimate)
    variance = np.asarray(fit.history, float)
    steps, blind = np.arange(1, variance.size + 1), variance == np.inf

    ax = as_axes(ax)
    (line,) = ax.plot(steps, np.where(blind, np.nan, variance), linewidth=1, label=label)
    if blind.any():
        top = np.full(blind.sum(), 0.97)
        note = "f was zero at every draw"
        ax.plot(
            steps[blind], top, "|", color=line.get_color(), transform=ax.get_xaxis_transform(), label=note
        )
    if np.any((variance > 0) & ~blind):
        ax.set_yscale("log")
    ax.set(xlabel="step", ylabel="relative variance of one draw")
    return with_legend(ax)
