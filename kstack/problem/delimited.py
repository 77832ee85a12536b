"""Reading a CSV as people save it. `files.read_table` is the way in."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Hashable
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd

from kstack.messages import KstackError, some

#: What pandas calls a column without a name, also once it has been saved again.
UNNAMED = r"Unnamed: \d+(?:\.\d+)*"
_SEPARATORS = (",", ";", "\t", "|")
# What pandas reads as a gap, less "None": that is a gap in a feature but a class in a target.
_GAPS = (
    *("", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "-NaN", "-nan", "NULL", "null"),
    *("#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
_RESPELLED = r"(?:0\d+|true|false|TRUE|FALSE)\s*"
_NUMBER_WITH_MARKS = r"[-+]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?|[-+]?\d{1,3}(?:[,.]\d{3})+(?:[,.]\d+)?"


def split_first_line(file: Path) -> tuple[dict[str, Any], list[str]]:
    """The options that split the first line into most cells, and those cells."""
    options: list[dict[str, Any]] = [
        {"sep": sep, "skipinitialspace": True, "index_col": False} for sep in _SEPARATORS
    ]
    lines = [
        pd.read_csv(file, header=None, nrows=1, dtype=object, na_filter=False, **o) for o in options
    ]
    option, line = max(zip(options, lines, strict=True), key=lambda pair: pair[1].shape[1])
    for other in options if line.shape[1] == 1 else ():
        pd.read_csv(file, header=None, nrows=2, **other)  # Fails if the first line is a title.
    return option, [cell.strip() for cell in line.iloc[0]]


def dialect(file: Path, header: bool = True) -> dict[str, Any]:
    """The options to read a CSV with, which include its column names."""
    options, cells = split_first_line(file)
    names = [
        (f"Unnamed: {k}" if not cell or is_unnamed(cell) else cell) if header else str(k)
        for k, cell in enumerate(cells)
    ]
    # pandas would rename a repeated column, and a second copy of the target would be a feature.
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise KstackError(
            f"{file} has several columns called {some(repeated)}. Rename them, or add a first "
            "line that names the columns."
        )
    return {**options, "names": names, "header": 0 if header else None}


def is_unnamed(name: Hashable) -> bool:
    """Whether a column has no name of its own, as a saved pandas index has none."""
    return bool(re.fullmatch(UNNAMED, str(name)))


def read_delimited(
    file: Path,
    options: dict[str, Any],
    verbatim: set[Hashable],
    text: set[Hashable],
    labels: set[Hashable],
) -> pd.DataFrame:
    """Read a file in its `dialect`. `files.read_table` explains the sets of columns."""
    names, as_text = options["names"], verbatim | text
    if own := [name for name in names if name in labels]:
        # Labels such as 01 or TRUE must go into a submission as they came, not as 1 or True.
        start = pd.read_csv(file, nrows=1000, usecols=own, dtype=str, **options).fillna("")
        as_text |= {name for name, one in start.items() if one.str.fullmatch(_RESPELLED).any()}
    gaps = dict.fromkeys(labels, _GAPS) | dict.fromkeys(verbatim, ("",))
    parsing: dict[str, Any] = {
        "dtype": {name: str for name in names if name in as_text},
        "keep_default_na": False,
        "na_values": {name: gaps.get(name, (*_GAPS, "None")) for name in names},
    }
    # Reading in blocks is up to three times as fast, except for very wide tables.
    in_blocks = len(names) < 1000
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            frame: pd.DataFrame = pd.read_csv(file, low_memory=in_blocks, **parsing, **options)
    except pd.errors.DtypeWarning:  # The blocks gave one column several types.
        frame = pd.read_csv(file, low_memory=False, **parsing, **options)

    for name in [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]:
        values = pd.Series(frame[name].unique()).dropna()
        if pd.api.types.infer_dtype(values) == "string":
            if (values != (bare := values.str.strip())).any():
                # Without its spaces, a cell may be a gap, a number or a truth value.
                again = frame[name].str.strip().to_csv(index=False, quoting=csv.QUOTE_ALL)
                frame[name] = pd.read_csv(StringIO(again), low_memory=False, **parsing)[name]
            if name not in as_text:
                _refuse_decimal_commas(bare, name, file)
    if len(names) == 1:
        return frame
    if frame[names[0]].hasnans:
        frame = _without_empty_rows(frame)
    # A spreadsheet pads a title with separators, which makes the real names the first row.
    if len(frame) and all(map(is_unnamed, names[1:])) and isinstance(frame.iat[0, 1], str):
        raise pd.errors.ParserError(f"it holds only {names[0]!r}")
    return frame


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Spreadsheets leave rows of bare separators, whose gaps have turned integers into floats."""
    if (filled := frame.notna().any(axis=1)).all():
        return frame
    frame = frame[filled].reset_index(drop=True).infer_objects()
    floats = frame.select_dtypes(float)
    whole = floats.columns[((floats % 1 == 0) & (floats.abs() < 2**53)).all()]
    return frame.astype(dict.fromkeys(whole, "int64"))


def _refuse_decimal_commas(values: pd.Series, name: Hashable, file: Path) -> None:
    if all(part.str.fullmatch(_NUMBER_WITH_MARKS).all() for part in (values[:20], values)):
        marked = values[values.str.contains(",", regex=False)]
        if len(marked):
            raise KstackError(
                f"Column {name!r} of {file} holds numbers written with a comma, such as "
                f"{marked.iloc[0]!r}, which may mark decimals or thousands. Read the file with "
                "pandas.read_csv(decimal=',') or (thousands=','), and pass the frame."
            )
