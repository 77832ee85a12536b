"""Pictures of where one member goes wrong: its confusion matrix and its residuals."""

from collections.abc import Hashable

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import ConfusionMatrixDisplay, PredictionErrorDisplay, confusion_matrix

from kstack.messages import KstackError, count
from kstack.problem.kinds import to_log
from kstack.problem.likeness import thin
from kstack.problem.predictions import Predictions
from kstack.report.canvas import Place, axes_at, open_frame, plain, room_for
from kstack.report.choosing import shared_rows, target_number
from kstack.report.classes import judged, require_classes

_SHARES = {None: "", "true": "each true class", "pred": "each predicted class", "all": "all rows"}
#: With more classes than this, a number no longer fits in a cell.
_MOST_NUMBERED = 15
#: How many rows are drawn, and how many of the largest errors besides.
_DOTS, _WORST = 4000, 50


def draw_confusion(
    member: Predictions, target: Hashable | None, normalize: str | None, place: Place
) -> Axes:
    """The rows, or their weight, by true and predicted class."""
    problem = member.problem
    require_classes(problem, "A confusion matrix")
    if normalize not in _SHARES:
        raise KstackError(f"normalize={normalize!r} must be 'true', 'pred', 'all' or None.")
    number = target_number(problem, target)
    *codes, weights = judged(member)
    true, said = (problem.by_target(own)[number] for own in codes)
    names = [plain(label, 24) for label in problem.targets[number].labels]
    size = len(names)
    table = confusion_matrix(
        true, said, labels=range(size), sample_weight=weights, normalize=normalize
    )
    numbered = size <= _MOST_NUMBERED
    side = max(3.2, 0.62 * size) if numbered else min(max(7.0, 0.11 * size), 14)
    points = min(10, 56 * side / size)
    margin = room_for(names, points)
    upright = margin > 0.75 * side / size
    ax = axes_at(place, side + margin + 1.4, side + 1.2 + upright * margin)
    ConfusionMatrixDisplay(table, display_labels=names).plot(
        ax=ax,
        cmap="Blues",
        include_values=numbered,
        values_format=".2f" if normalize else ",.0f" if weights is None else _format(table.max()),
        xticks_rotation="vertical" if upright else "horizontal",
        colorbar=not numbered,
        im_kw={"interpolation": "none"},
    )
    ax.tick_params(labelsize=points, length=0)
    ax.spines[:].set_color("0.8")
    shares = f"\nas shares of {_SHARES[normalize]}" if normalize else ""
    rows = count(len(true), "row" if weights is None else "weighted row")
    ax.set_title(f"{_subject(member, number)}\n{rows}{shares}", fontsize="medium")
    return ax


def draw_residuals(member: Predictions, target: Hashable | None, place: Place) -> Axes:
    """Each row's error against its prediction, on the scale where the metric counts it."""
    problem = member.problem
    if problem.task != "regression":
        raise KstackError(
            "Residuals are for regression, and this stack has classes. Use plot.confusion_matrix()."
        )
    number, rows = target_number(problem, target), shared_rows([member])
    true, said = problem.targets[number].y[rows], problem.by_target(member.oof)[number][rows]
    if problem.metric.log:
        true, said = np.log1p(true), to_log(said)
    weights = np.ones(len(rows)) if problem.weights is None else problem.weights[rows]
    # A plain sample would miss the outliers, which are what one looks for here.
    worst = np.argsort(weights * (true - said) ** 2)[-_WORST:]
    shown = np.union1d(thin(np.arange(len(rows)), _DOTS), worst)
    areas = np.clip(weights[shown] / weights.mean(), 0.1, 10) * (20 if len(shown) < 500 else 9)

    ax = axes_at(place, 7, 4.6)
    dots = {"s": areas, "alpha": 0.45, "linewidths": 0, "rasterized": True}
    PredictionErrorDisplay(y_true=true[shown], y_pred=said[shown]).plot(
        ax, scatter_kwargs=dots, line_kwargs={"linewidth": 1}
    )
    if problem.metric.log:
        ax.set(xlabel="log1p(predicted)", ylabel="log1p(actual) - log1p(predicted)")
    about = count(len(rows), "row")
    if len(shown) < len(rows):
        about = f"{len(shown):,} of {about}, including the {_WORST} worst"
    if problem.weights is not None:
        about += "; larger dots weigh more"
    ax.set_title(f"{_subject(member, number)}\n{about}", fontsize="medium")
    open_frame(ax)
    return ax


def _subject(member: Predictions, number: int) -> str:
    return f"{plain(member.name, 24)} on {plain(member.problem.targets[number].name, 24)}"


def _format(largest: float) -> str:
    """For sums of weights, which may be on any scale."""
    return ",.0f" if 100 <= largest < 1e6 else ".3g"
