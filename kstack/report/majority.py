"""How often a majority of independent voters is wrong."""

from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binom

from kstack._typing import Array
from kstack.exceptions import KstackError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def majority_vote_error(n: int, error: ArrayLike) -> float | Array:
    """The error rate of a majority vote on two classes, where the voters err independently.

    Parameters
    ----------
    n : int
        The number of voters. If it is even, a tie is wrong half of the time.
    error : float or array
        Each voter's own error rate. An array gives an array.

    Returns
    -------
    float or ndarray

    Examples
    --------
    >>> round(majority_vote_error(11, 0.25), 4)
    0.0343
    """
    if isinstance(n, bool) or not isinstance(n, Integral) or n < 1:
        raise KstackError(f"n={n!r} must be the number of voters, such as 11.")
    rates = np.asarray(error)
    if rates.dtype.kind not in "iuf" or not ((rates >= 0) & (rates <= 1)).all():
        raise KstackError(f"error={error!r} must be a rate from 0 to 1, such as 0.25.")
    wrong: Array = binom.sf(n // 2, n, rates) + binom.pmf(n / 2, n, rates) / 2
    return wrong if rates.ndim else float(wrong)


def plot_majority_vote_error(n: int, *, ax: "Axes | None" = None) -> "Axes":
    """Draw `majority_vote_error` for ``n`` voters against each voter's own error rate.

    Parameters
    ----------
    n : int
        The number of voters.
    ax : matplotlib Axes, optional
        Where to draw. By default, on a new pyplot figure.

    Returns
    -------
    matplotlib Axes
    """
    from kstack.report.drawing import MUTED, add_grid, get_axes

    rates = np.linspace(0, 1, 201)
    wrong = majority_vote_error(n, rates)
    ax = get_axes(ax, 5.5, 4.2)
    ax.plot(rates, wrong, linewidth=2, label=f"majority of {n:,}")
    ax.plot(rates, rates, ":", color=MUTED, label="one voter")
    ax.set(xlabel="Error rate of each independent voter", ylabel="Error rate of the vote")
    ax.legend(frameon=False, loc="upper left")
    add_grid(ax)
    return ax
