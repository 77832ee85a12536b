"""ROC curves of several members on the same rows."""

from collections.abc import Hashable, Sequence

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import RocCurveDisplay

from kstack.messages import KstackError, count, suggest
from kstack.problem import formulas
from kstack.problem.ids import text_of
from kstack.problem.likeness import thin
from kstack.problem.predictions import Predictions
from kstack.problem.problem import Problem
from kstack.problem.types import Array
from kstack.report.canvas import Place, add_legend, axes_at, colours, open_frame, plain, room_for
from kstack.report.choosing import shared_rows, target_number

#: More points than this on a curve are closer together than the pixels.
_POINTS = 1000


def draw_roc(
    members: Sequence[Predictions],
    bold: Predictions | None,
    target: Hashable | None,
    label: Hashable | None,
    place: Place,
) -> Axes:
    """A curve for each member: that of one class or target, or else the mean of all of theirs."""
    problem, rows = members[0].problem, shared_rows(members)
    columns, subject = _columns(problem, target, label)
    weights = None if problem.weights is None else problem.weights[rows]
    truth = problem.truth(rows).reshape(len(rows), -1) == 1
    columns = [k for k in columns if 0 < np.count_nonzero(truth[:, k]) < len(rows)]
    if not columns:
        raise KstackError(
            f"The {count(len(rows), 'row')} that these members cover do not hold both sides of a "
            "ROC curve. Use a larger holdout, or choose another class."
        )
    names = [plain(member.name) for member in members]
    ax = axes_at(place, 6.9 + room_for(names), max(5, 0.22 * len(names) + 1))
    lines, areas = [], []
    for member, colour in zip(members, colours(len(members)), strict=True):
        scores = member.oof[rows].reshape(len(rows), -1)
        each = [(truth[:, k], scores[:, k], weights) for k in columns]
        areas.append(np.mean([formulas.auc(*one) for one in each]))
        fpr, tpr = _mean_curve([_curve(*one) for one in each])
        display = RocCurveDisplay(fpr=fpr, tpr=tpr, roc_auc=areas[-1]).plot(ax)
        if member is bold:
            display.line_.set(color="black", linewidth=2, zorder=3)
        else:
            display.line_.set(color=colour, linewidth=1.2)
        lines.append(display.line_)
    ax.plot([0, 1], [0, 1], ":", color="0.6", linewidth=1)
    labels = [f"{area:.4f}  {name}" for area, name in zip(areas, names, strict=True)]
    beside = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "alignment": "left"}
    add_legend(ax, lines, labels, title=f"AUC on {count(len(rows), 'row')}", **beside)
    ax.set_title(f"ROC: {subject}")
    open_frame(ax)
    return ax


def _columns(
    problem: Problem, target: Hashable | None, label: Hashable | None
) -> tuple[Sequence[int], str]:
    """The columns of the predictions to draw, and what to call them."""
    if problem.task == "regression":
        raise KstackError(
            "A ROC curve needs classes, and this stack is a regression. Use plot.residuals()."
        )
    if label is not None and problem.task == "binary":
        raise KstackError("label= picks one of three or more classes. Leave it out here.")
    names = problem.columns
    if target is None and len(problem.targets) > 1:
        return range(len(names)), "mean over the targets"
    number = target_number(problem, target)
    if problem.task == "binary":
        own = problem.targets[number]
        return [number], f"{plain(own.name, 24)} = {plain(own.labels[-1], 20)}"
    if label is None:
        return range(len(names)), "mean of each class against the rest"
    if text_of(label) not in names:
        raise KstackError(f"There is no class {label!r}. {suggest(label, names)}")
    return [names.index(text_of(label))], f"{plain(label, 24)} against the rest"


def _curve(positive: Array, score: Array, weights: Array | None) -> tuple[Array, Array]:
    """The exact false and true positive rates, at enough thresholds to draw."""
    sides = ~positive, positive
    thresholds = np.unique(np.concatenate([thin(np.sort(score[side]), _POINTS) for side in sides]))
    steps = len(thresholds) - thresholds.searchsorted(score, "right")
    false, true = (
        np.bincount(steps + 1, side if weights is None else side * weights).cumsum()
        for side in sides
    )
    return false / false[-1], true / true[-1]


def _mean_curve(curves: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(curves) == 1:
        return curves[0]
    fpr = np.linspace(0, 1, _POINTS + 1)
    return np.append(0, fpr), np.append(0, np.mean([np.interp(fpr, *one) for one in curves], 0))
