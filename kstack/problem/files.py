"""The one reader of table files, and the one way that files are written."""

import os
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile

import pandas as pd

from kstack.messages import KstackError, some
from kstack.problem.types import FilePath

PARQUET = (".parquet", ".pq")
_SEPARATORS = (",", ";", "\t", "|")
# What pandas reads as a gap, less "None": that is a gap in a feature but a class in a target.
_GAPS = (
    *("", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "-NaN", "-nan", "NULL", "null"),
    *("#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
_RESPELLED = r"0\d+|true|false|TRUE|FALSE"
_NUMBER_WITH_MARKS = r"[-+]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?|[-+]?\d{1,3}(?:[,.]\d{3})+(?:[,.]\d+)?"


def find_column(columns: Iterable[Hashable], name: Hashable) -> Hashable | None:
    """The column called ``name``, in another letter case if that is the only match."""
    columns = list(columns)
    if name in columns:
        return name
    alike = [column for column in columns if str(column).casefold() == str(name).casefold()]
    return alike[0] if len(alike) == 1 else None


def read_table(
    path: FilePath,
    *,
    verbatim: Collection[Hashable] = (),
    text: Collection[Hashable] = (),
    labels: Collection[Hashable] = (),
    header: bool = True,
    keep_index: bool = False,
) -> pd.DataFrame:
    """Read a CSV (plain or compressed) or Parquet file.

    A CSV's ``verbatim`` columns stay as written, so that the ids ``007`` and ``NA`` survive.
    Its ``text`` columns are never taken for numbers. In ``labels``, "None" is not a gap.
    Without a ``header``, columns are called "0", "1" and so on. A saved pandas index is dropped
    unless ``keep_index`` is set.
    """
    with _reading(path) as file:
        if file.suffix.lower() in PARQUET:
            frame = pd.read_parquet(file)
            return frame.reset_index(drop=not any(frame.index.names))
        frame = _read_csv(file, verbatim, text, labels, header)
        nameless = [] if keep_index else [name for name in frame.columns if _unnamed(name)]
        return frame.drop(columns=[name for name in nameless if _is_row_number(frame[name])])


def first_line(path: FilePath) -> list[str]:
    """The cells of a CSV's first line, whether or not they are column names."""
    with _reading(path) as file:
        return _first_line(file)[1]


def read_header(path: FilePath) -> list[str]:
    """The column names of a table file, without reading its rows."""
    with _reading(path) as file:
        if file.suffix.lower() in PARQUET:
            from pyarrow.parquet import read_schema

            return [name for name in read_schema(file).names if not name.startswith("__index_")]
        return [name for name in _dialect(file)[1] if not _unnamed(name)]


@contextmanager
def written_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a path to write to, which replaces ``path`` only once it is whole."""
    with _draft_of(path) as draft:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(Path(path).expanduser())


def check_writable(path: FilePath) -> None:
    """Fail now if a file could not be written at ``path`` later."""
    with _draft_of(path) as draft:
        draft.touch()


@contextmanager
def _draft_of(path: FilePath) -> Iterator[Path]:
    final = Path(path).expanduser()
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=final.parent, prefix=".writing-") as folder:
            yield Path(folder, final.name)
    except OSError as error:
        raise KstackError(
            f"Cannot write {path}: {error.strerror or error}. Free the space or pick another path."
        ) from error


@contextmanager
def _reading(path: FilePath) -> Iterator[Path]:
    file = Path(path).expanduser()
    if not file.is_file():
        raise KstackError(f"There is no file {path} (working folder: {Path.cwd()}).")
    try:
        with warnings.catch_warnings():
            # pandas only warns when it drops the fields that a row has beyond the header.
            warnings.simplefilter("error", pd.errors.ParserWarning)
            yield file
    except UnicodeDecodeError as error:
        raise KstackError(
            f"{path} is not UTF-8 text. Save it as a UTF-8 CSV or as Parquet."
        ) from error
    except pd.errors.EmptyDataError as error:
        raise KstackError(f"{path} is empty. Download or save it again.") from error
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise KstackError(
            f"The rows of {path} do not match its first line ({str(error).strip()}). The file "
            "must start with its column names: remove any title above them, or mend that row."
        ) from error
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise KstackError(
            f"Cannot read {path} as a table: {error}. Download or save it again."
        ) from error


def _first_line(file: Path) -> tuple[dict[str, Any], list[str]]:
    """The options that split the first line into most cells, and those cells."""
    options: list[dict[str, Any]] = [
        {"sep": sep, "skipinitialspace": True, "index_col": False} for sep in _SEPARATORS
    ]
    lines = [
        pd.read_csv(file, header=None, nrows=1, dtype=str, na_filter=False, **o) for o in options
    ]
    option, line = max(zip(options, lines, strict=True), key=lambda pair: pair[1].shape[1])
    return option, [cell.strip() for cell in line.iloc[0]]


def _dialect(file: Path, header: bool = True) -> tuple[dict[str, Any], list[str]]:
    """The options to read a CSV with, and its column names."""
    options, cells = _first_line(file)
    names = [(cell or f"Unnamed: {k}") if header else str(k) for k, cell in enumerate(cells)]
    # pandas would rename a repeated column, and a second copy of the target would be a feature.
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise KstackError(
            f"{file} has several columns called {some(repeated)}. Rename them, or add a first "
            "line that names the columns."
        )
    return {**options, "names": names, "header": 0 if header else None}, names


def _unnamed(name: str) -> bool:
    return name.startswith("Unnamed: ")


def _read_csv(
    file: Path,
    verbatim: Collection[Hashable],
    text: Collection[Hashable],
    labels: Collection[Hashable],
    header: bool,
) -> pd.DataFrame:
    options, names = _dialect(file, header)
    as_text = {find_column(names, name) for name in (*verbatim, *text)}
    if own := [found for name in labels if (found := find_column(names, name)) is not None]:
        # Labels such as 01 or TRUE must go into a submission as they came, not as 1 or True.
        start = pd.read_csv(file, nrows=1000, dtype=str, **options)[own].fillna("")
        as_text |= {name for name, one in start.items() if one.str.fullmatch(_RESPELLED).any()}
    gaps: dict[Hashable, tuple[str, ...]] = {
        **{find_column(names, name): _GAPS for name in labels},
        **{find_column(names, name): ("",) for name in verbatim},
    }
    frame: pd.DataFrame = pd.read_csv(
        file,
        dtype={name: str for name in names if name in as_text},
        keep_default_na=False,
        na_values={name: gaps.get(name, (*_GAPS, "None")) for name in names},
        low_memory=False,
        **options,
    )

    filled = frame.notna().any(axis=1)
    if not filled.all() and frame.shape[1] > 1:
        # Spreadsheets leave rows of bare separators, whose gaps have turned integers into floats.
        frame = frame[filled].reset_index(drop=True).infer_objects()
        whole = [name for name, one in frame.select_dtypes(float).items() if (one % 1 == 0).all()]
        frame = frame.astype(dict.fromkeys(whole, "int64"))
    for name in list(frame.columns):
        if pd.api.types.infer_dtype(frame[name]) == "string":
            frame[name] = frame[name].str.strip()
            if name not in as_text:
                _refuse_decimal_commas(frame[name], file)
    return frame


def _is_row_number(column: pd.Series) -> bool:
    """Whether a nameless column is a saved pandas index, or nothing at all."""
    return bool(column.isna().all() or (column.dtype.kind in "iu" and column.is_unique))


def _refuse_decimal_commas(column: pd.Series, file: Path) -> None:
    values = column.dropna()
    if all(part.str.fullmatch(_NUMBER_WITH_MARKS).all() for part in (values[:20], values)):
        marked = values[values.str.contains(",", regex=False)]
        if len(marked):
            raise KstackError(
                f"Column {column.name!r} of {file} holds numbers written with a comma, such as "
                f"{marked.iloc[0]!r}, which may mark decimals or thousands. Read the file with "
                "pandas.read_csv(decimal=',') or (thousands=','), and pass the frame."
            )
