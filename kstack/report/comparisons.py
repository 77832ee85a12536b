"""Pictures with a row for each member: scores, error correlations and weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from kstack.messages import KstackError, count
from kstack.problem.predictions import Predictions
from kstack.report.canvas import (
    MUTED,
    Place,
    add_legend,
    axes_at,
    colours,
    open_frame,
    plain,
    room_for,
)
from kstack.report.choosing import best_first
from kstack.report.markup import score_text

#: With more members than this, a number no longer fits in a cell.
_MOST_NUMBERED = 14
#: With more rows than this, they are set closer, and the lightest weights are left out.
_MANY = 30


def draw_scores(members: Sequence[Predictions], levels: Mapping[str, int], place: Place) -> Axes:
    """A dot for each member's score, with a tick for each fold and a bar for their spread."""
    metric = members[0].problem.metric
    if not any(member.scorable for member in members):
        raise KstackError(
            f"{members[0].kind.capitalize()}s have no {metric.name}, so there is no score to draw. "
            "Add a level with Linear(), which turns them into probabilities."
        )
    members = sorted(best_first(members), key=lambda member: -levels[member.name])
    names = [plain(member.name) for member in members]
    rows = [np.count_nonzero(member.covered) for member in members]
    # Scores on different rows do not compare, so the picture must not hide that.
    values = [
        score_text(member.score) + (f" on {count(int(own), 'row')}" if len(set(rows)) > 1 else "")
        if member.scorable
        else f"{member.kind}s: no score"
        for member, own in zip(members, rows, strict=True)
    ]
    ax = _rows_of(names, values, place)
    palette = colours(max(levels.values()))
    for row, member in enumerate(members):
        colour = palette[levels[member.name] - 1]
        if len(folds := member.fold_scores) > 1:
            ends = member.score + member.spread * np.array([-1, 1])
            ax.plot(ends, [row, row], color=colour, alpha=0.25, lw=7, solid_capstyle="butt")
            ax.plot(folds, [row] * len(folds), "|", color=colour, ms=7)
        ax.plot(member.score, row, "o", color=colour, mec="white", ms=8)

    shown = sorted({levels[member.name] for member in members})
    keys = {f"level {n}": Line2D([], [], marker="o", ls="", color=palette[n - 1]) for n in shown}
    if any(len(member.fold_scores) > 1 for member in members):
        keys["one fold"] = Line2D([], [], marker="|", ls="", color=MUTED, ms=7)
        keys["± 1 std"] = Line2D([], [], color=MUTED, alpha=0.25, lw=7, solid_capstyle="butt")
    above = {
        "loc": "lower center",
        "bbox_to_anchor": (0.5, 1),
        "borderaxespad": 1.5 if len(names) > _MANY else 0.3,
        "ncols": min(len(keys), 5),
    }
    add_legend(ax, list(keys.values()), list(keys), handletextpad=0.4, columnspacing=1, **above)
    better = "higher" if metric.greater_is_better else "lower"
    ax.set_xlabel(f"Out-of-fold {plain(metric.name)} ({better} is better)")
    return ax


def draw_weights(member: Predictions, place: Place) -> Axes:
    """A bar for each weight of a combiner, the heaviest first."""
    if member.weights is None:
        raise KstackError(
            f"{member.name!r} has no weights. Name a combiner, such as BestWeights() or Linear()."
        )
    weights = member.weights.sort_values(key=abs, ascending=False, kind="stable")
    shown = weights[:_MANY]
    if len(weights) > _MANY and shown.any():
        shown = shown[shown != 0]
    names, values = [plain(name) for name in shown.index], [f"{one:.3f}" for one in shown]
    ax = _rows_of(names, values, place)
    ax.barh(range(len(shown)), shown, 0.7, color=["C3" if one < 0 else "C0" for one in shown])
    ax.axvline(0, color=MUTED, lw=0.8)
    several = len(member.problem.targets) > 1
    label = "Weight, as the mean over the targets" if several else "Weight"
    if len(rest := weights[len(shown) :]):
        label += f" (not drawn: {len(rest):,} more, with {rest.abs().sum():.3f} in absolute sum)"
    ax.set(title=f"Weights in '{plain(member.name)}'", xlabel=label)
    return ax


def _rows_of(names: Sequence[str], values: Sequence[str], place: Place) -> Axes:
    """Axes with a row for each name, which has its value at the right."""
    many = len(names) > _MANY
    points, step = (8, 0.17) if many else (10, 0.3)
    width = 5.6 + room_for(names, points) + room_for(values, points)
    ax = axes_at(place, width, 1.3 + step * len(names))
    ax.set_yticks(range(len(names)), names, fontsize=points)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    open_frame(ax, "both" if many else "x")
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    ax.tick_params(axis="x", labeltop=many)
    right = ax.secondary_yaxis("right")
    right.set_yticks(range(len(names)), values, fontsize=points, color=MUTED)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    return ax


def draw_correlations(table: pd.DataFrame, place: Place) -> Axes:
    """A heat map in which members that err alike sit together."""
    if len(table) < 2:
        raise KstackError(
            f"Correlations need two members, and there is only {table.index[0]!r}. Add another."
        )
    distances = squareform(1 - table.fillna(0).to_numpy(), checks=False)
    order = leaves_list(linkage(distances, "average"))
    names = [plain(name, 28) for name in table.index[order]]
    values = table.to_numpy()[np.ix_(order, order)]
    np.fill_diagonal(values, np.nan)

    size = len(names)
    numbered = size <= _MOST_NUMBERED
    side = max(2.6, 0.55 * size) if numbered else min(max(6.0, 0.11 * size), 14)
    points = min(10, 62 * side / size)
    margin = room_for(names, points)
    ax = axes_at(place, side + margin + 1.3, side + margin * (0.75 if numbered else 1) + 0.7)
    image = ax.imshow(
        values, colormaps["viridis"].with_extremes(bad="0.93"), vmax=1, interpolation="none"
    )
    ax.figure.colorbar(image, cax=ax.inset_axes((1 + 0.15 / side, 0, 0.16 / side, 1)))
    slant: dict[str, Any] = {
        "rotation": 45 if numbered else 90,
        "ha": "right",
        "rotation_mode": "anchor",
    }
    ax.set_xticks(range(size), names, fontsize=points, va="center", **slant)
    ax.set_yticks(range(size), names, fontsize=points)
    ax.tick_params(length=0)
    ax.tick_params(axis="x", pad=8 if numbered else 3)
    ax.spines[:].set_visible(False)
    ax.set_title("Correlation of errors")
    for row, column in np.argwhere(~np.isnan(values)) if numbered else ():
        value = values[row, column]
        colour = "black" if value > 0.45 * np.nanmin(values) + 0.55 else "white"
        ax.text(column, row, f"{value:.3f}", ha="center", va="center", color=colour, fontsize=9)
    return ax
