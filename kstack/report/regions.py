"""Decision regions: the class that each member gives to a grid over two features."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap, to_rgba_array
from matplotlib.lines import Line2D
from scipy import sparse
from sklearn.inspection import DecisionBoundaryDisplay

from kstack.messages import KstackError, count, some
from kstack.problem.likeness import thin
from kstack.problem.predictions import Predictions
from kstack.problem.tables import select
from kstack.problem.types import Array, Table
from kstack.report.canvas import add_legend, colours, new_figure, plain, room_for
from kstack.report.choosing import shared_rows, target_number
from kstack.report.classes import require_classes
from kstack.report.markup import score_text

_STEPS = 200
_DOTS = 600
_MARKERS = "os^Dv<>pPX"
#: Newer releases want the number of classes, and leave the colours to the caller only for two.
_OWN_COLOURS = dict.fromkeys(
    inspect.signature(DecisionBoundaryDisplay).parameters.keys() & {"n_classes"}, 2
)


def draw_regions(
    members: Sequence[Predictions],
    features: Sequence[Hashable] | None,
    target: Hashable | None,
    predict: Callable[[Table], Mapping[str, Predictions]],
) -> Array:
    """A panel for each member. ``predict`` gives their predictions for new rows."""
    problem = members[0].problem
    require_classes(problem, "A picture of decision regions")
    for member in members:
        member.require_classes()
    number, rows = target_number(problem, target), thin(shared_rows(members), _DOTS)
    pair = _two_features(problem.X, features)
    xx0, xx1 = np.meshgrid(*(_steps(column) for _, column in pair.items()))
    grid = _typical_rows(pd.DataFrame(problem.X), xx0.size)
    grid[pair.columns[0]], grid[pair.columns[1]] = xx0.ravel(), xx1.ravel()
    if problem.id_parts:  # Members may learn from the id, so it is held at a typical value too.
        grid[problem.ids.name] = problem.ids[problem.n_rows // 2]
    predicted = predict(grid)
    responses = [problem.by_target(predicted[m.name].test_labels())[number] for m in members]

    own = problem.targets[number]
    names, codes = [plain(label, 24) for label in own.labels], own.codes(own.y[rows])
    palette = to_rgba_array(colours(len(names)))
    pale = {"cmap": ListedColormap(0.7 + 0.3 * palette), "vmin": -0.5, "vmax": len(names) - 0.5}
    markers = np.resize(list(_MARKERS), len(names))
    axes = _panels(len(members), room_for(names))
    for ax, member, response in zip(axes, members, responses, strict=True):
        display = DecisionBoundaryDisplay(
            xx0=xx0, xx1=xx1, response=response.reshape(xx0.shape), **_OWN_COLOURS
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
        score = f"{plain(problem.metric.name)} {score_text(member.score)}" * member.scorable
        ax.set_title(f"{plain(member.name, 30)}\n{score}", fontsize="medium")
        ax.spines[:].set_color("0.8")

    figure, (across, up) = axes[0].figure, pair.columns
    held = " (other features at typical values)" if problem.X.shape[1] > 2 else ""
    prefix = "" if isinstance(problem.X, pd.DataFrame) else "feature "
    figure.supxlabel(f"{prefix}{plain(across)}{held}", fontsize="medium")
    figure.supylabel(f"{prefix}{plain(up)}", fontsize="medium")
    keys = [Line2D([], [], ls="", marker=m, color=c) for m, c in zip(markers, palette, strict=True)]
    add_legend(figure, keys, names, loc="outside right upper", title=plain(own.name, 24))
    return axes


def _two_features(X: Table, features: Sequence[Hashable] | None) -> pd.DataFrame:
    """The two columns, as floats."""
    if sparse.issparse(X):
        raise KstackError("Decision regions need a dense table. Pass the stack X.toarray().")
    frame = pd.DataFrame(X)
    numeric = [name for name, one in frame.items() if one.dtype.kind in "iuf"]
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


def _steps(column: pd.Series) -> Array:
    # No margin around the data: a member may fail on values that cannot occur, as below zero.
    if not column.min() < column.max():
        raise KstackError(f"{column.name!r} does not vary. Pass other features=(a, b).")
    return np.linspace(column.min(), column.max(), _STEPS)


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


def _panels(number: int, legend_width: float) -> Array:
    across = number if number <= 3 else 2 if number == 4 else 3
    down = -(-number // across)
    figure = new_figure()
    figure.set_size_inches(3.1 * across + legend_width + 1.5, 3.1 * down + 0.5)
    axes = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
    for spare in range(number, len(axes)):
        axes[spare].remove()
        axes[spare - across].tick_params(labelbottom=True)
    return np.asarray(axes[:number])
