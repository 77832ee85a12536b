"""Drawing each plot with matplotlib. `kstack.report.plots` chooses the members to draw."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType
from scipy import sparse
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.metrics import (
    ConfusionMatrixDisplay,
    PredictionErrorDisplay,
    RocCurveDisplay,
    confusion_matrix,
)

from kstack._typing import Array, Table
from kstack.data.dataset import Dataset
from kstack.data.ids import text_of
from kstack.data.tables import select, subsample
from kstack.exceptions import KstackError
from kstack.messages import count, some, suggest
from kstack.report.html import score_text
from kstack.report.tables import (
    best_first,
    require_classes,
    shared_rows,
    target_number,
    true_and_predicted,
)
from kstack.scoring import formulas
from kstack.scoring.kinds import to_log
from kstack.scoring.predictions import Predictions

#: Axes to draw on, an empty figure to size and fill, or None for a new figure of pyplot's.
Canvas: TypeAlias = Axes | Figure | None
MUTED = "0.4"
_GRID_COLOUR = "0.9"
#: With more members than this, a number no longer fits in a cell.
_MAX_ANNOTATED_MEMBERS = 14
#: With more rows than this, they are set closer, and the smallest weights are left out.
_MANY_ROWS = 30
_NORMALIZED_OVER = {
    None: "",
    "true": "each true class",
    "pred": "each predicted class",
    "all": "all rows",
}
#: With more classes than this, a number no longer fits in a cell.
_MAX_ANNOTATED_CLASSES = 15
#: How many rows are drawn, and how many of the largest errors besides.
_RESIDUAL_DOTS, _WORST_RESIDUALS = 4000, 50
#: More points than this on a curve are closer together than the pixels.
_ROC_POINTS = 1000
#: Decision regions: the grid's points along each axis, and the rows drawn over it.
_GRID_STEPS = 200
_REGION_DOTS = 600
_MARKERS = "os^Dv<>pPX"
#: Newer scikit-learn releases need ``n_classes``, and use the caller's colours only if it is two.
_BOUNDARY_OPTIONS = dict.fromkeys(
    inspect.signature(DecisionBoundaryDisplay).parameters.keys() & {"n_classes"}, 2
)


def draw_scores(members: Sequence[Predictions], levels: Mapping[str, int], canvas: Canvas) -> Axes:
    """A dot for each member's score, with a tick for each fold and a bar for their spread."""
    metric = members[0].dataset.metric
    if not any(member.scorable for member in members):
        raise KstackError(
            f"{members[0].kind.capitalize()}s have no {metric.name}, so there is no score to draw. "
            "Add a level with Linear(), which turns them into probabilities."
        )
    members = sorted(best_first(members), key=lambda member: -levels[member.name])
    names = [label_text(member.name) for member in members]
    # Scores on different rows do not compare, so the picture must not hide that.
    rows_differ = len({np.count_nonzero(member.covered) for member in members}) > 1
    values = [_score_label(member, with_rows=rows_differ) for member in members]
    ax = _axes_with_rows(names, values, canvas)
    palette = _colours(max(levels.values()))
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
        "borderaxespad": 1.5 if len(names) > _MANY_ROWS else 0.3,
        "ncols": min(len(keys), 5),
    }
    _add_legend(ax, list(keys.values()), list(keys), handletextpad=0.4, columnspacing=1, **above)
    better = "higher" if metric.greater_is_better else "lower"
    ax.set_xlabel(f"Out-of-fold {label_text(metric.name)} ({better} is better)")
    return ax


def draw_weights(member: Predictions, canvas: Canvas) -> Axes:
    """A bar for each weight of a combiner, the largest first."""
    if member.weights is None:
        raise KstackError(
            f"{member.name!r} has no weights. Name a combiner, such as BestWeights() or Linear()."
        )
    weights = member.weights.sort_values(key=abs, ascending=False, kind="stable")
    shown = weights[:_MANY_ROWS]
    if len(weights) > _MANY_ROWS and shown.any():
        shown = shown[shown != 0]
    names, values = (
        [label_text(name) for name in shown.index],
        [f"{weight:.3f}" for weight in shown],
    )
    ax = _axes_with_rows(names, values, canvas)
    ax.barh(range(len(shown)), shown, 0.7, color=["C3" if weight < 0 else "C0" for weight in shown])
    ax.axvline(0, color=MUTED, lw=0.8)
    several = len(member.dataset.targets) > 1
    label = "Weight, as the mean over the targets" if several else "Weight"
    if len(rest := weights[len(shown) :]):
        label += f" (not drawn: {len(rest):,} more, with {rest.abs().sum():.3f} in absolute sum)"
    ax.set(title=f"Weights in '{label_text(member.name)}'", xlabel=label)
    return ax


def draw_correlations(table: pd.DataFrame, canvas: Canvas) -> Axes:
    """A heat map in which members with similar errors sit together."""
    if len(table) < 2:
        raise KstackError(
            f"Correlations need two members, and there is only {table.index[0]!r}. Add another."
        )
    distances = squareform(1 - table.fillna(0).to_numpy(), checks=False)
    order = leaves_list(linkage(distances, "average"))
    names = [label_text(name, 28) for name in table.index[order]]
    values = table.to_numpy()[np.ix_(order, order)]
    np.fill_diagonal(values, np.nan)

    size = len(names)
    annotated = size <= _MAX_ANNOTATED_MEMBERS
    side = max(2.6, 0.55 * size) if annotated else min(max(6.0, 0.11 * size), 14)
    points = min(10, 62 * side / size)
    margin = _text_width(names, points)
    ax = get_axes(canvas, side + margin + 1.3, side + margin * (0.75 if annotated else 1) + 0.7)
    image = ax.imshow(
        values, colormaps["viridis"].with_extremes(bad="0.93"), vmax=1, interpolation="none"
    )
    ax.figure.colorbar(image, cax=ax.inset_axes((1 + 0.15 / side, 0, 0.16 / side, 1)))
    ax.set_xticks(
        range(size),
        names,
        fontsize=points,
        rotation=45 if annotated else 90,
        rotation_mode="anchor",
        ha="right",
        va="center",
    )
    ax.set_yticks(range(size), names, fontsize=points)
    ax.tick_params(length=0)
    ax.tick_params(axis="x", pad=8 if annotated else 3)
    ax.spines[:].set_visible(False)
    ax.set_title("Correlation of errors")
    if annotated:
        for row, column in np.argwhere(~np.isnan(values)):
            value = values[row, column]
            colour = "black" if value > 0.45 * np.nanmin(values) + 0.55 else "white"
            ax.text(column, row, f"{value:.3f}", ha="center", va="center", color=colour, fontsize=9)
    return ax


def draw_confusion(
    member: Predictions, target: Hashable | None, normalize: str | None, canvas: Canvas
) -> Axes:
    """The rows, or their weight, by true and predicted class."""
    dataset = member.dataset
    require_classes(dataset, "A confusion matrix")
    if normalize not in _NORMALIZED_OVER:
        raise KstackError(f"normalize={normalize!r} must be 'true', 'pred', 'all' or None.")
    number = target_number(dataset, target)
    true, y_pred, weights = true_and_predicted(member)
    known = dataset.targets[number].has_label(shared_rows([member]))
    true, y_pred = dataset.by_target(true)[number][known], dataset.by_target(y_pred)[number][known]
    weights = None if weights is None else weights[known]
    names = [label_text(label, 24) for label in dataset.targets[number].labels]
    size = len(names)
    table = confusion_matrix(
        true, y_pred, labels=range(size), sample_weight=weights, normalize=normalize
    )
    annotated = size <= _MAX_ANNOTATED_CLASSES
    side = max(3.2, 0.62 * size) if annotated else min(max(7.0, 0.11 * size), 14)
    points = min(10, 56 * side / size)
    margin = _text_width(names, points)
    upright = margin > 0.75 * side / size
    if normalize:
        values_format = ".2f"
    elif weights is None:
        values_format = ",.0f"
    else:
        values_format = _weight_format(table.max())
    ax = get_axes(canvas, side + margin + 1.4, side + 1.2 + (margin if upright else 0))
    ConfusionMatrixDisplay(table, display_labels=names).plot(
        ax=ax,
        cmap="Blues",
        include_values=annotated,
        values_format=values_format,
        xticks_rotation="vertical" if upright else "horizontal",
        colorbar=not annotated,
        im_kw={"interpolation": "none"},
    )
    ax.tick_params(labelsize=points, length=0)
    ax.spines[:].set_color("0.8")
    shares = f"\nas shares of {_NORMALIZED_OVER[normalize]}" if normalize else ""
    rows = count(len(true), "row" if weights is None else "weighted row")
    ax.set_title(f"{_title(member, number)}\n{rows}{shares}", fontsize="medium")
    return ax


def draw_residuals(member: Predictions, target: Hashable | None, canvas: Canvas) -> Axes:
    """Each row's error against its prediction, on the scale where the metric counts it."""
    dataset = member.dataset
    if dataset.task != "regression":
        raise KstackError(
            "Residuals are for regression, and this stack has classes. Use plot.confusion_matrix()."
        )
    number = target_number(dataset, target)
    rows = dataset.targets[number].labelled_rows(shared_rows([member]))
    true, y_pred = dataset.targets[number].y[rows], dataset.by_target(member.oof)[number][rows]
    if dataset.metric.log:
        true, y_pred = np.log1p(true), to_log(y_pred)
    weights = np.ones(len(rows)) if dataset.weights is None else dataset.weights[rows]
    # A plain sample would miss the outliers, which are what one looks for here.
    worst = np.argsort(weights * (true - y_pred) ** 2)[-_WORST_RESIDUALS:]
    shown = np.union1d(subsample(np.arange(len(rows)), _RESIDUAL_DOTS), worst)
    areas = np.clip(weights[shown] / weights.mean(), 0.1, 10) * (20 if len(shown) < 500 else 9)

    ax = get_axes(canvas, 7, 4.6)
    dots = {"s": areas, "alpha": 0.45, "linewidths": 0, "rasterized": True}
    PredictionErrorDisplay(y_true=true[shown], y_pred=y_pred[shown]).plot(
        ax, scatter_kwargs=dots, line_kwargs={"linewidth": 1}
    )
    if dataset.metric.log:
        ax.set(xlabel="log1p(predicted)", ylabel="log1p(actual) - log1p(predicted)")
    description = count(len(rows), "row")
    if len(shown) < len(rows):
        description = f"{len(shown):,} of {description}, including the {_WORST_RESIDUALS} worst"
    if dataset.weights is not None:
        description += "; larger dots weigh more"
    ax.set_title(f"{_title(member, number)}\n{description}", fontsize="medium")
    add_grid(ax)
    return ax


def draw_roc(
    members: Sequence[Predictions],
    final: Predictions | None,
    target: Hashable | None,
    label: Hashable | None,
    canvas: Canvas,
) -> Axes:
    """A curve for each member: that of one class or target, or else the mean of all of theirs."""
    dataset, rows = members[0].dataset, shared_rows(members)
    columns, subject = _roc_columns(dataset, target, label)
    weights = None if dataset.weights is None else dataset.weights[rows]
    truth = dataset.truth(rows).reshape(len(rows), -1) == 1
    columns = [k for k in columns if 0 < np.count_nonzero(truth[:, k]) < len(rows)]
    if not columns:
        raise KstackError(
            f"The {count(len(rows), 'row')} that these members cover do not hold both sides of a "
            "ROC curve. Use a larger holdout, or choose another class."
        )
    several = len(dataset.targets) > 1
    labelled = {k: dataset.targets[k if several else 0].has_label(rows) for k in columns}
    names = [label_text(member.name) for member in members]
    ax = get_axes(canvas, 6.9 + _text_width(names), max(5, 0.22 * len(names) + 1))
    lines, areas = [], []
    for member, colour in zip(members, _colours(len(members)), strict=True):
        scores = member.oof[rows].reshape(len(rows), -1)
        by_column = [
            (truth[known, k], scores[known, k], None if weights is None else weights[known])
            for k, known in labelled.items()
        ]
        areas.append(np.mean([formulas.auc(*arrays) for arrays in by_column]))
        fpr, tpr = _mean_curve([_roc_curve(*arrays) for arrays in by_column])
        display = RocCurveDisplay(fpr=fpr, tpr=tpr, roc_auc=areas[-1]).plot(ax)
        if member is final:
            display.line_.set(color="black", linewidth=2, zorder=3)
        else:
            display.line_.set(color=colour, linewidth=1.2)
        lines.append(display.line_)
    ax.plot([0, 1], [0, 1], ":", color="0.6", linewidth=1)
    labels = [f"{area:.4f}  {name}" for area, name in zip(areas, names, strict=True)]
    beside = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "alignment": "left"}
    _add_legend(ax, lines, labels, title=f"AUC on {count(len(rows), 'row')}", **beside)
    ax.set_title(f"ROC: {subject}")
    add_grid(ax)
    return ax


def draw_regions(
    members: Sequence[Predictions],
    features: Sequence[Hashable] | None,
    target: Hashable | None,
    predict: Callable[[Table], Mapping[str, Predictions]],
) -> Array:
    """A subplot for each member. ``predict`` gives their predictions for new rows."""
    dataset = members[0].dataset
    require_classes(dataset, "A picture of decision regions")
    for member in members:
        member.require_classes()
    number = target_number(dataset, target)
    rows = subsample(dataset.targets[number].labelled_rows(shared_rows(members)), _REGION_DOTS)
    pair = _two_features(dataset.X, features)
    xx0, xx1 = np.meshgrid(*(_grid_values(column) for _, column in pair.items()))
    grid = _typical_rows(pd.DataFrame(dataset.X), xx0.size)
    grid[pair.columns[0]], grid[pair.columns[1]] = xx0.ravel(), xx1.ravel()
    if dataset.id_parts:  # Members may learn from the id, so it is held at a typical value too.
        grid[dataset.ids.name] = dataset.ids[dataset.n_rows // 2]
    predicted = predict(grid)
    responses = [
        dataset.by_target(predicted[member.name].test_labels())[number] for member in members
    ]

    drawn_target = dataset.targets[number]
    names, codes = (
        [label_text(label, 24) for label in drawn_target.labels],
        drawn_target.codes(drawn_target.y[rows]),
    )
    palette = to_rgba_array(_colours(len(names)))
    pale = {"cmap": ListedColormap(0.7 + 0.3 * palette), "vmin": -0.5, "vmax": len(names) - 0.5}
    markers = np.resize(list(_MARKERS), len(names))
    axes = _subplots(len(members), _text_width(names))
    for ax, member, response in zip(axes, members, responses, strict=True):
        display = DecisionBoundaryDisplay(
            xx0=xx0, xx1=xx1, response=response.reshape(xx0.shape), **_BOUNDARY_OPTIONS
        )
        display.plot("pcolormesh", ax, rasterized=True, **pale)
        for code in np.unique(codes):
            x, y = pair.to_numpy()[rows[codes == code]].T
            style = {
                "color": palette[code],
                "marker": markers[code],
                "edgecolors": "white",
                "zorder": 3,
            }
            ax.scatter(x, y, 24 if len(rows) < 200 else 12, linewidths=0.4, clip_on=False, **style)
        score = ""
        if member.scorable:
            score = f"{label_text(dataset.metric.name)} {score_text(member.score)}"
        ax.set_title(f"{label_text(member.name, 30)}\n{score}", fontsize="medium")
        ax.spines[:].set_color("0.8")

    figure, (across, up) = axes[0].figure, pair.columns
    held = " (other features at typical values)" if dataset.X.shape[1] > 2 else ""
    prefix = "" if isinstance(dataset.X, pd.DataFrame) else "feature "
    figure.supxlabel(f"{prefix}{label_text(across)}{held}", fontsize="medium")
    figure.supylabel(f"{prefix}{label_text(up)}", fontsize="medium")
    keys = [
        Line2D([], [], ls="", marker=marker, color=colour)
        for marker, colour in zip(markers, palette, strict=True)
    ]
    _add_legend(
        figure, keys, names, loc="outside right upper", title=label_text(drawn_target.name, 24)
    )
    return axes


def get_axes(canvas: Canvas, width: float, height: float) -> Axes:
    """The axes to draw on. Call it after every check, or a notebook shows an empty figure."""
    if isinstance(canvas, Axes):
        return canvas
    figure = _new_figure() if canvas is None else canvas
    figure.set_size_inches(width, height)
    return figure.add_subplot()


def label_text(name: object, most: int = 36) -> str:
    r"""A user's name as a label: on one line, shortened in the middle, and never a formula.

    >>> print(label_text("$a$\tb"), label_text("lightgbm-deep-seed-7", most=11))
    \$a\$ b light…eed-7
    """
    text = "".join(letter if letter.isprintable() else " " for letter in text_of(name))
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
    return text.replace("$", r"\$")


def add_grid(ax: Axes, grid: Literal["both", "x"] = "both") -> None:
    """A light grid behind the data, in place of a box around it."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis=grid, color=_GRID_COLOUR)
    ax.set_axisbelow(True)


def _new_figure() -> Figure:
    """A figure that ``pyplot.show`` opens, and that a notebook shows at the end of the cell."""
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained")


def _text_width(labels: Iterable[str], points: float = 10) -> float:
    """About how many inches the longest label takes."""
    return max(map(len, labels)) * points / 125


def _add_legend(
    owner: Axes | Figure, handles: Sequence[Artist], labels: Sequence[str], **options: Any
) -> None:
    # The labels go in afterwards, since matplotlib drops those that start with an underscore.
    legend = owner.legend(handles, [" "] * len(handles), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _colours(number: int) -> list[ColorType]:
    """That many colours, all different."""
    if number <= 10:
        return [colormaps["tab10"](k) for k in range(number)]
    return list(colormaps["turbo"](np.linspace(0.05, 0.95, number)))


def _axes_with_rows(names: Sequence[str], values: Sequence[str], canvas: Canvas) -> Axes:
    """Axes with a row for each name, which has its value at the right."""
    many = len(names) > _MANY_ROWS
    points, step = (8, 0.17) if many else (10, 0.3)
    width = 5.6 + _text_width(names, points) + _text_width(values, points)
    ax = get_axes(canvas, width, 1.3 + step * len(names))
    ax.set_yticks(range(len(names)), names, fontsize=points)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    add_grid(ax, "both" if many else "x")
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    ax.tick_params(axis="x", labeltop=many)
    right = ax.secondary_yaxis("right")
    right.set_yticks(range(len(names)), values, fontsize=points, color=MUTED)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    return ax


def _title(member: Predictions, number: int) -> str:
    return f"{label_text(member.name, 24)} on {label_text(member.dataset.targets[number].name, 24)}"


def _weight_format(largest: float) -> str:
    """For sums of weights, which may be on any scale."""
    return ",.0f" if 100 <= largest < 1e6 else ".3g"


def _roc_columns(
    dataset: Dataset, target: Hashable | None, label: Hashable | None
) -> tuple[Sequence[int], str]:
    """The columns of the predictions to draw, and what to call them."""
    if dataset.task == "regression":
        raise KstackError(
            "A ROC curve needs classes, and this stack is a regression. Use plot.residuals()."
        )
    if label is not None and dataset.task == "binary":
        raise KstackError("label= picks one of three or more classes. Leave it out here.")
    names = dataset.columns
    if target is None and len(dataset.targets) > 1:
        return range(len(names)), "mean over the targets"
    number = target_number(dataset, target)
    if dataset.task == "binary":
        drawn_target = dataset.targets[number]
        positive = label_text(drawn_target.labels[-1], 20)
        return [number], f"{label_text(drawn_target.name, 24)} = {positive}"
    if label is None:
        return range(len(names)), "mean of each class against the rest"
    if text_of(label) not in names:
        raise KstackError(f"There is no class {label!r}. {suggest(label, names)}")
    return [names.index(text_of(label))], f"{label_text(label, 24)} against the rest"


def _roc_curve(positive: Array, score: Array, weights: Array | None) -> tuple[Array, Array]:
    """The exact false and true positive rates, at enough thresholds to draw."""
    sides = ~positive, positive
    thresholds = np.unique(
        np.concatenate([subsample(np.sort(score[side]), _ROC_POINTS) for side in sides])
    )
    steps = len(thresholds) - thresholds.searchsorted(score, "right")
    false, true = (
        np.bincount(steps + 1, side if weights is None else side * weights).cumsum()
        for side in sides
    )
    return false / false[-1], true / true[-1]


def _mean_curve(curves: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(curves) == 1:
        return curves[0]
    fpr = np.linspace(0, 1, _ROC_POINTS + 1)
    return np.append(0, fpr), np.append(0, np.mean([np.interp(fpr, *curve) for curve in curves], 0))


def _two_features(X: Table, features: Sequence[Hashable] | None) -> pd.DataFrame:
    """The two columns, as floats."""
    if sparse.issparse(X):
        raise KstackError("Decision regions need a dense table. Pass the stack X.toarray().")
    frame = pd.DataFrame(X)
    numeric = [name for name, column in frame.items() if column.dtype.kind in "iuf"]
    names = list(frame.columns) if features is None else np.ravel(np.array(features, object))
    if len(names) != 2 or names[0] == names[1]:
        raise KstackError(
            f"Decision regions are drawn on two features, and the stack has "
            f"{count(X.shape[1], 'feature')}. Pass features=(a, b), two of: {some(numeric, 10)}."
        )
    pair: pd.DataFrame = select(frame, list(names))
    for name in names:
        if name not in numeric:
            raise KstackError(
                f"{name!r} does not hold numbers, so it cannot be an axis. Pass features=(a, b), "
                f"two of: {some(numeric, 10)}."
            )
    return pair.astype(float).replace([-np.inf, np.inf], np.nan)


def _grid_values(column: pd.Series) -> Array:
    # No margin around the data: a member may fail on values that cannot occur, as below zero.
    if not column.min() < column.max():
        raise KstackError(f"{column.name!r} does not vary. Pass other features=(a, b).")
    return np.linspace(column.min(), column.max(), _GRID_STEPS)


def _typical_rows(frame: pd.DataFrame, size: int) -> pd.DataFrame:
    """Copies of one row with each column's middle number or date, or else its commonest value."""
    typical = {}
    for name, column in frame.items():
        known = column.dropna() if column.notna().any() else column
        if column.dtype.kind in "iufMm":
            position = int(known.array.argsort()[len(known) // 2])
        else:
            codes = pd.factorize(known, use_na_sentinel=False)[0]
            position = int(np.argmax(codes == np.bincount(codes).argmax()))
        # Taken from the column, so that its type and categories are kept.
        typical[name] = known.take(np.full(size, position)).reset_index(drop=True)
    return pd.DataFrame(typical)


def _subplots(number: int, legend_width: float) -> Array:
    across = 2 if number == 4 else min(number, 3)
    down = -(-number // across)
    figure = _new_figure()
    figure.set_size_inches(3.1 * across + legend_width + 1.5, 3.1 * down + 0.5)
    axes = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
    for spare in range(number, len(axes)):
        axes[spare].remove()
        axes[spare - across].tick_params(labelbottom=True)
    return np.asarray(axes[:number])


def _score_label(member: Predictions, *, with_rows: bool) -> str:
    if not member.scorable:
        return f"{member.kind}s: no score"
    if with_rows:
        return f"{score_text(member.score)} on {count(int(member.covered.sum()), 'row')}"
    return score_text(member.score)
