"""What the pictures share: axes to draw on, colours, and names that stay text."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kstack.problem.ids import text_of

#: Axes to draw on, an empty figure to size and fill, or None for a new figure of pyplot's.
Place: TypeAlias = Axes | Figure | None

GRID = "0.9"
MUTED = "0.4"


def axes_at(place: Place, width: float, height: float) -> Axes:
    """The axes of a place. Call it after every check, or a notebook shows an empty figure."""
    if isinstance(place, Axes):
        return place
    figure = new_figure() if place is None else place
    figure.set_size_inches(width, height)
    return figure.add_subplot()


def new_figure() -> Figure:
    """A figure that ``pyplot.show`` opens, and that a notebook shows at the end of the cell."""
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained")


def plain(name: object, most: int = 36) -> str:
    r"""A user's name as a label: on one line, shortened in the middle, and never a formula.

    >>> print(plain("$a$\tb"), plain("lightgbm-deep-seed-7", most=11))
    \$a\$ b light…eed-7
    """
    text = "".join(letter if letter.isprintable() else " " for letter in text_of(name))
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
    return text.replace("$", r"\$")


def room_for(labels: Iterable[str], points: float = 10) -> float:
    """About how many inches the longest label takes."""
    return max(map(len, labels)) * points / 125


def add_legend(
    owner: Axes | Figure, handles: Sequence[Artist], labels: Sequence[str], **options: Any
) -> None:
    # The labels go in afterwards, since matplotlib drops those that start with an underscore.
    legend = owner.legend(handles, [" "] * len(handles), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def colours(number: int) -> list[Any]:
    """That many colours, all different."""
    if number <= 10:
        return [colormaps["tab10"](k) for k in range(number)]
    return list(colormaps["turbo"](np.linspace(0.05, 0.95, number)))


def open_frame(ax: Axes, grid: Any = "both") -> None:
    """A light grid behind the data, in place of a box around it."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis=grid, color=GRID)
    ax.set_axisbelow(True)
