"""Reading CSV and Parquet files, and matching column names.

`read_table` is the entry point. Most of the rest deals with CSV files that spreadsheets have saved:
other separators, stray spaces and quotes, empty rows, and titles above the header.
"""

import csv
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import StringIO
from lzma import LZMAError
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, ZipFile

import pandas as pd
from pyarrow import ArrowException

from kstack._typing import FilePath
from kstack.data.amounts import decimal_mark_of
from kstack.data.dates import compact_date_columns
from kstack.data.ids import holds_strings, text_of
from kstack.exceptions import KstackError
from kstack.messages import notice, some

#: What pandas calls a column without a name, also once it has been saved again.
UNNAMED = r"Unnamed: \d+(?:\.\d+)*"
#: What pandas reads as a missing value.
MISSING = (
    *("", "None", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "-NaN", "-nan", "NULL", "null"),
    *("#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
_SEPARATORS = (",", ";", "\t", "|")
#: A whole number that may have a point between its thousands, such as 1.204.
_THOUSANDS = r"-?(?:[1-9]\d{0,2}\.\d{3}|\d{1,3})"
#: Labels that pandas would parse and then write differently: 01 as 1, or TRUE as True.
_CHANGED_BY_PARSING = r"(?:0\d+|true|false|TRUE|FALSE)\s*"
#: The suffixes of Parquet files.
PARQUET = (".parquet", ".pq")
#: What damaged or locked files raise, plain or compressed.
UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, BadZipFile, LZMAError, zlib.error)


@dataclass(frozen=True)
class Parsing:
    """The columns of a CSV that need other parsing than pandas' default."""

    #: Columns that stay as written, so that the ids ``007`` and ``NA`` survive.
    verbatim: Collection[Hashable] = ()
    #: Columns that are always text, each with its levels that pandas would read as missing.
    text: Mapping[Hashable, Collection[str]] = field(default_factory=dict)
    #: Target columns, in which "None" is a class, and "NA" may be one.
    labels: Collection[Hashable] = ()
    #: The columns in ``keep_raw=``.
    raw: Collection[Hashable] = ()
    #: The decimal mark, if the user gave one.
    decimal: str | None = None
    #: Columns that stay text if they have numbers such as 007, which a submission may copy.
    keep_zeros: Collection[Hashable] = ()


def read_table(
    path: FilePath, parsing: Parsing | None = None, *, header: bool = True, keep_index: bool = False
) -> pd.DataFrame:
    """Read a CSV (plain or compressed) or Parquet file.

    Without a ``header``, columns are called "0", "1" and so on. A saved pandas index is dropped,
    as is any column without a name, unless ``keep_index`` is set or ``parsing`` names it.
    """
    parsing = parsing or Parsing()
    with reading(path) as file:
        if file.suffix.lower() in PARQUET:
            frame = _read_parquet(file)
        else:
            options = _csv_options(file, header)
            frame = _read_csv(file, options, _with_file_spelling(parsing, options["names"]))
        named = (*parsing.verbatim, *parsing.labels)
        nameless = [name for name in filter(_is_unnamed, frame) if name not in named]
        if keep_index or not nameless:
            return frame
        if lost := [n for n in nameless if frame[n].dtype.kind not in "iu" and frame[n].count()]:
            notice(f"Leaving out {some(lost)} of {path}. To use a column, give it a name.")
        return frame.drop(columns=nameless)


def read_header(path: FilePath) -> list[str]:
    """The column names of a table file, without reading its rows."""
    with reading(path) as file:
        if file.suffix.lower() in PARQUET:
            from pyarrow.parquet import ParquetDataset

            schema = ParquetDataset(file).schema
            # An index that is a plain range is kept in the metadata, and not as a column.
            levels = (schema.pandas_metadata or {}).get("index_columns", ())
            ranges = [
                level["name"] for level in levels if isinstance(level, dict) and level["name"]
            ]
            stored = [name for name in schema.names if not name.startswith("__index_")]
            names = list(dict.fromkeys([*ranges, *stored]))
        else:
            names = _csv_options(file)["names"]
        return [name for name in names if not _is_unnamed(name)]


def first_line(path: FilePath) -> list[str]:
    """The cells of a CSV's first line, whether or not they are column names."""
    with reading(path) as file:
        return _split_first_line(file)[1]


@contextmanager
def reading(path: FilePath) -> Iterator[Path]:
    """Yield the path of a table file, and explain whatever goes wrong in reading it."""
    file = Path(path).expanduser()
    if not is_table_file(file):
        raise KstackError(f"There is no file {path} (working folder: {Path.cwd()}).")
    try:
        with warnings.catch_warnings(), _unpacked(file) as file:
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
            "must start with its column names: remove any title above them, or fix that row."
        ) from error
    except ImportError as error:
        raise KstackError(f"Cannot unpack {path}: {error} Or unpack it yourself.") from error
    except (*UNREADABLE, ArrowException) as error:
        raise KstackError(
            f"Cannot read {path} as a table: {error}. Download or save it again."
        ) from error


def is_table_file(path: Path) -> bool:
    """Whether there is a file, or a folder that holds the parts of one Parquet table."""
    return path.is_file() or (path.is_dir() and path.suffix.lower() in PARQUET)


def find_column(columns: Iterable[Hashable], name: Hashable) -> Hashable | None:
    """The column called ``name``, in another letter case if that is the only match."""
    columns = list(columns)
    if name in columns:
        return name
    matches = [column for column in columns if str(column).casefold() == str(name).casefold()]
    return matches[0] if len(matches) == 1 else None


def match_columns(names: Iterable[Hashable], among: Iterable[Hashable]) -> dict[Hashable, Hashable]:
    """Map each name to its column, as `find_column` does, and leave out those that have none.

    A column that matches one name exactly is never given to another name.
    """
    names, among = list(names), set(among)
    unclaimed = among.difference(names)
    found = {name: name if name in among else find_column(unclaimed, name) for name in names}
    return {name: column for name, column in found.items() if column is not None}


@contextmanager
def _unpacked(file: Path) -> Iterator[Path]:
    """The file itself, or the table in a zip to which macOS has added entries of its own."""
    if file.suffix.lower() != ".zip":
        yield file
        return
    with ZipFile(file) as archive, TemporaryDirectory() as folder:
        entries = archive.namelist()
        tables = [name for name in entries if not re.search(r"(^|/)(__MACOSX/|\.|$)", name)]
        yield Path(archive.extract(tables[0], folder)) if len(entries) > len(tables) == 1 else file


def _read_parquet(file: Path) -> pd.DataFrame:
    frame = pd.read_parquet(file)
    # The columns that a table is partitioned by come back as categories, whatever they were.
    for name in {folder.name.partition("=")[0] for folder in file.glob("**/*=*")} & set(frame):
        frame[name] = frame[name].astype(object).infer_objects()
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    return frame.reset_index(drop=True)


def _csv_options(file: Path, header: bool = True) -> dict[str, Any]:
    """The options to read a CSV with, which include its column names."""
    options, cells = _split_first_line(file)
    if header:
        names = [
            f"Unnamed: {k}" if not cell or _is_unnamed(cell) else cell
            for k, cell in enumerate(cells)
        ]
    else:
        names = [str(k) for k in range(len(cells))]
    # pandas would rename a repeated column, and a second copy of the target would be a feature.
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise KstackError(
            f"{file} has several columns called {some(repeated)}. Rename them, or add a first "
            "line that names the columns."
        )
    return {**options, "names": names, "header": 0 if header else None}


def _split_first_line(file: Path) -> tuple[dict[str, Any], list[str]]:
    """The options that split the first line into most cells, and those cells."""
    options: list[dict[str, Any]] = [
        {"sep": sep, "skipinitialspace": True, "index_col": False} for sep in _SEPARATORS
    ]
    lines = [
        pd.read_csv(file, header=None, nrows=1, dtype=object, na_filter=False, **o) for o in options
    ]
    option, line = max(zip(options, lines, strict=True), key=lambda pair: pair[1].shape[1])
    if line.shape[1] == 1:
        for other in options:
            pd.read_csv(file, header=None, nrows=2, **other)  # Fails if the first line is a title.
    return option, [cell.strip() for cell in line.iloc[0]]


def _is_unnamed(name: Hashable) -> bool:
    """Whether a column has no name in the file, like a saved pandas index."""
    return bool(re.fullmatch(UNNAMED, str(name)))


def _with_file_spelling(parsing: Parsing, names: Collection[Hashable]) -> Parsing:
    """The same options, with the file's own spelling of each name."""
    text = match_columns(parsing.text, names)
    return replace(
        parsing,
        verbatim=set(match_columns(parsing.verbatim, names).values()),
        text={column: parsing.text[name] for name, column in text.items()},
        labels=set(match_columns(parsing.labels, names).values()),
        keep_zeros=set(match_columns(parsing.keep_zeros, names).values()),
        raw=set(match_columns(parsing.raw, names).values()),
    )


def _read_csv(file: Path, options: dict[str, Any], parsing: Parsing) -> pd.DataFrame:
    """Read a CSV, and undo what pandas' parsing gets wrong. ``options`` is from `_csv_options`."""
    # A cell that only starts with a quotation mark swallows the lines up to the next one.
    try:
        frame, spans_lines = _read_cells(file, options, parsing)
    except (pd.errors.ParserError, pd.errors.ParserWarning):
        if not _has_a_row_on_each_line(file, options):
            raise
        spans_lines = True
    if spans_lines and _has_a_row_on_each_line(file, options):
        options = {**options, "quoting": csv.QUOTE_NONE}
        frame, _ = _read_cells(file, options, parsing)

    _restore_text(frame, file, options, parsing)
    if frame.shape[1] == 1:
        return frame
    if frame.iloc[:, 0].hasnans:
        frame = _without_empty_rows(frame)
    _refuse_extra_headers(frame, file)
    return frame


def _read_cells(file: Path, options: dict[str, Any], parsing: Parsing) -> tuple[pd.DataFrame, bool]:
    """The table, and whether any of its cells spans several lines."""
    names, as_text = options["names"], {*parsing.verbatim, *parsing.text}
    if labels := [name for name in names if name in parsing.labels]:
        # Labels such as 01 or TRUE must go into a submission as they came, not as 1 or True.
        head = pd.read_csv(file, nrows=1000, usecols=labels, dtype=str, **options).fillna("")
        as_text |= {
            name for name, texts in head.items() if texts.str.fullmatch(_CHANGED_BY_PARSING).any()
        }
    levels: dict[Hashable, Collection[str]] = {
        name: MISSING[1:] if name in parsing.raw else ["None"] for name in labels
    }
    levels |= {**parsing.text, **dict.fromkeys(parsing.verbatim, MISSING[1:])}
    cells: dict[str, Any] = {
        "dtype": {name: str for name in names if name in as_text},
        "keep_default_na": False,
        "na_values": {name: set(MISSING).difference(levels.get(name, ())) for name in names},
    }
    # Reading in blocks is up to three times as fast, except for very wide tables.
    in_blocks = len(names) < 1000
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            frame: pd.DataFrame = pd.read_csv(file, low_memory=in_blocks, **cells, **options)
    except pd.errors.DtypeWarning:  # The blocks gave one column several types.
        frame = pd.read_csv(file, low_memory=False, **cells, **options)

    spans_lines = False
    for name in _text_columns(frame):
        values = pd.Series(frame[name].unique()).dropna()
        spans_lines = spans_lines or bool(values.str.contains("\n", regex=False).any())
        if (values != values.str.strip()).any():
            # Without its spaces, a cell may be missing, a number or a boolean.
            again = frame[name].str.strip().to_csv(index=False, quoting=csv.QUOTE_ALL)
            frame[name] = pd.read_csv(StringIO(again), low_memory=False, **cells)[name]
    return frame, spans_lines


def _restore_text(
    frame: pd.DataFrame, file: Path, options: dict[str, Any], parsing: Parsing
) -> None:
    """Put back, in place, the text that pandas misread: NA as a label, 1.204, 007 and 20240131."""
    labels = [name for name in _text_columns(frame) if name in parsing.labels]
    labels = [name for name in labels if frame[name].hasnans and name not in parsing.verbatim]
    for name, texts in _read_as_text(file, options, labels).items():
        frame[name] = _with_na_as_label(frame[name], texts)
    for name, texts in _columns_with_thousands_points(frame, file, options, parsing).items():
        frame[name] = texts.where(frame[name].notna())
    whole = [name for name in frame.select_dtypes(int) if name in parsing.keep_zeros]
    head = _read_as_text(file, options, whole, n_rows=100)
    padded = [name for name, texts in head.items() if texts.str.match(r"0\d").any()]
    for name, texts in _read_as_text(file, options, padded).items():
        frame[name] = texts
    for name in compact_date_columns(frame):
        if name not in (*parsing.labels, *parsing.raw):
            frame[name] = frame[name].map(text_of, na_action="ignore")


def _text_columns(frame: pd.DataFrame) -> list[Hashable]:
    names = [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]
    return [name for name in names if holds_strings(frame[name])]


def _has_a_row_on_each_line(file: Path, options: dict[str, Any]) -> bool:
    """Whether every line has as many separators as the header, so that quotes can mean nothing."""
    lines = pd.read_csv(file, sep="\0", header=None, quoting=csv.QUOTE_NONE, dtype=str)[0].dropna()
    expected = len(options["names"]) - 1
    return expected > 0 and bool((lines.str.count(re.escape(options["sep"])) == expected).all())


def _read_as_text(
    file: Path, options: dict[str, Any], names: list[Hashable], n_rows: int | None = None
) -> dict[Hashable, pd.Series]:
    """The text of some columns."""
    if not names:
        return {}
    texts = pd.read_csv(file, usecols=names, dtype=str, na_filter=False, nrows=n_rows, **options)
    return {name: column.str.strip() for name, column in texts.items()}


def _with_na_as_label(parsed: pd.Series, texts: pd.Series) -> pd.Series:
    """NA is a class where it is the only other one, or one of several codes such as EU and AS."""
    others = pd.Series(parsed.dropna().unique())
    if len(others) == 1 or others.str.fullmatch("[A-Z]{2}").all():
        return parsed.mask(texts == "NA", "NA")
    return parsed


def _columns_with_thousands_points(
    frame: pd.DataFrame, file: Path, options: dict[str, Any], parsing: Parsing
) -> dict[Hashable, pd.Series]:
    """The text of the columns that were taken for floats, though their points mark thousands."""
    text_columns = [name for name in _text_columns(frame) if name not in parsing.verbatim]
    if (parsing.decimal or decimal_mark_of(frame, text_columns)) != ",":
        return {}
    floats = frame.select_dtypes(float)
    names = [name for name in floats if name not in parsing.raw and floats[name].mod(1).any()]
    grouped = {
        name: texts
        for name, texts in _read_as_text(file, options, names).items()
        if texts[frame[name].notna()].str.fullmatch(_THOUSANDS).all()
    }
    if parsing.decimal or not grouped:
        return grouped
    # The commas in the text columns may as well separate the items of a list.
    if len(grouped) < len(names):
        return {}
    if options["sep"] == ",":
        raise KstackError(
            f"{file} has numbers with a comma, so the point in {some(grouped)} may stand for "
            "decimals or thousands. Pass decimal='.' or decimal=',' (--decimal)."
        )
    return grouped


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop rows of bare separators, and restore the integers that their NaNs made floats."""
    if (filled := frame.notna().any(axis=1)).all():
        return frame
    frame = frame[filled].reset_index(drop=True).infer_objects()
    floats = frame.select_dtypes(float)
    whole = floats.columns[((floats % 1 == 0) & (floats.abs() < 2**53)).all()]
    return frame.astype(dict.fromkeys(whole, "int64"))


def _refuse_extra_headers(frame: pd.DataFrame, file: Path) -> None:
    """Refuse a title, a row of units or a repeated header, which would make numbers text."""
    names = frame.columns
    # A spreadsheet pads a title with separators, which makes the real names the first row.
    if len(frame) and all(map(_is_unnamed, names[1:])) and isinstance(frame.iat[0, 1], str):
        raise pd.errors.ParserError(f"it holds only {names[0]!r}")
    if len(frame) < 3 or frame.select_dtypes("number").iloc[0].count():
        return
    repeats = (frame[names[0]] == names[0]) & (frame[names[-1]] == names[-1])
    numbers = frame.iloc[:20].apply(pd.to_numeric, errors="coerce").notna()
    numeric = numbers.columns[numbers.iloc[1:].all()]
    units = not numbers.iloc[0].any() and frame[numeric].iloc[0].count() > 1
    if units or repeats.any():
        row = 0 if units else int(repeats.argmax())
        raise KstackError(
            f"Row {row + 1:,} of {file}, not counting its header, holds names or units in place "
            f"of values ({some(frame.iloc[row].dropna().tolist())}). Keep one line of column "
            "names, and remove the other."
        )
