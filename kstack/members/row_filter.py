"""``train_on=``: the training rows that a member learns from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kstack._typing import Array, Rows, Table
from kstack.data.dataset import Dataset
from kstack.exceptions import KstackError
from kstack.messages import count

TrainOn: TypeAlias = Callable[[Table], ArrayLike]


@dataclass(frozen=True, eq=False)
class RowFilter:
    """A mask of the rows to learn from, or else the table from which a function makes one.

    The function is called on each fit's own training rows. On all rows, a cut such as a quantile
    of the target would depend on the labels that are about to be scored.
    """

    mask: Array | None
    table: Table | None = None

    @classmethod
    def of(cls, given: TrainOn | ArrayLike, dataset: Dataset) -> "RowFilter":
        """Check ``train_on=``. A function is tried on all the rows."""
        if not callable(given):
            return cls(_check_mask(given, dataset.n_rows))
        row_filter = cls(None, dataset.training_table)
        try:
            row_filter.on(dataset.labelled_rows, given)
        except (LookupError, AttributeError, TypeError) as error:
            raise KstackError(
                f"train_on= fails on the training table: {type(error).__name__}: {error}"
            ) from error
        return row_filter

    def on(self, rows: Rows, function: TrainOn | None) -> "RowFilter":
        """The filter with the mask that a function gives for some rows."""
        assert function is not None
        assert self.table is not None
        part = self.table.take(rows) if isinstance(self.table, pd.DataFrame) else self.table[rows]
        mask = np.zeros(self.table.shape[0], bool)
        mask[rows] = _check_mask(function(part), len(rows))
        return RowFilter(mask)


def _check_mask(given: ArrayLike, n_rows: int) -> Array:
    mask = np.asarray(given)
    if mask.shape != (n_rows,) or not pd.Series(mask).isin([True, False]).all():
        raise KstackError(
            f"train_on= must give True or False for each of {count(n_rows, 'row')}, and gives "
            f"{mask.dtype} of shape {mask.shape}. Pass a mask, or a function such as "
            "lambda table: table['year'] > 2020."
        )
    if not mask.any():
        raise KstackError("train_on= keeps none of the training rows.")
    return mask.astype(bool)
