"""A spreadsheet's closing row of totals, which a model would take for an extreme example."""

import re

import numpy as np
import pandas as pd

from kstack.messages import KstackError, some
from kstack.problem.ids import TEXT_KINDS

_LABEL = re.compile(r"((grand|sub)\W?)?(totals?|sum|summe|gesamt|totale|average|mean)\W*", re.I)


def refuse_total_row(table: pd.DataFrame, converted: pd.DataFrame, where: str) -> None:
    """Raise an error if a closing row sums up the others. ``converted`` has the table's numbers."""
    # A row of totals may be followed by one of averages.
    for end in range(len(table), 2, -1):
        labelled = _ends_in_label(table.iloc[:end])
        if _ends_in_total(converted.iloc[:end], labelled):
            cells = some(table.iloc[end - 1].dropna().tolist())
            rows = "that row" if end == len(table) else "that row and those below it"
            raise KstackError(
                f"{where} ends in a row of totals (row {end:,}: {cells}). Remove {rows}."
            )
        if not labelled:
            return


def _ends_in_label(table: pd.DataFrame) -> bool:
    texts = table.iloc[-1][table.dtypes.map(lambda dtype: dtype.kind in TEXT_KINDS)]
    return any(
        isinstance(cell, str) and _LABEL.fullmatch(cell) and (table[name] == cell).sum() == 1
        for name, cell in texts.items()
    )


def _ends_in_total(table: pd.DataFrame, labelled: bool) -> bool:
    numbers = table.select_dtypes("number")
    if labelled:
        emptied = table.iloc[-1].isna() & table.iloc[:-1].notna().all()
        return any(emptied) or any(_ends_in_summary(column) for _, column in numbers.items())
    largest = numbers.iloc[-1].abs() > numbers.iloc[:-1][:1000].abs().max()
    candidates = numbers.loc[:, largest.fillna(False).astype(bool)]
    return any(_ends_in_large_sum(column) for _, column in candidates.items())


def _ends_in_summary(column: pd.Series) -> bool:
    *values, last = column.to_numpy(np.float64, na_value=np.nan)
    summaries = [np.nansum(values), np.nansum(values) / max(column.count() - 1, 1)]
    return column.nunique() > 2 and bool(np.isclose(summaries, last, 1e-4, 0.005).any())


def _ends_in_large_sum(column: pd.Series) -> bool:
    """Without a label, the sum must be too large and too exact to be an ordinary value."""
    values = column.dropna().to_numpy(np.float64)
    values, last = values[:-1], values[-1]
    large = np.count_nonzero(values) >= 10 and abs(last) > 3 * np.abs(values).max()
    return bool(large and np.isfinite(last) and np.isclose(values.sum(), last, 1e-6, 0))
