"""The one reader of table files, and the one way that files are written."""

import os
import re
import warnings
import zlib
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from lzma import LZMAError
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

import pandas as pd
from pyarrow import ArrowException

from kstack.messages import KstackError, notice, some
from kstack.problem.delimited import Parsing, dialect, is_unnamed, read_delimited, split_first_line
from kstack.problem.types import FilePath

PARQUET = (".parquet", ".pq")
#: How the name of a folder starts that holds a file while it is being written.
DRAFTS = ".writing-"
#: What damaged or locked files raise, plain or compressed.
UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, BadZipFile, LZMAError, zlib.error)


def find_column(columns: Iterable[Hashable], name: Hashable) -> Hashable | None:
    """The column called ``name``, in another letter case if that is the only match."""
    columns = list(columns)
    if name in columns:
        return name
    alike = [column for column in columns if str(column).casefold() == str(name).casefold()]
    return alike[0] if len(alike) == 1 else None


def match_columns(names: Iterable[Hashable], among: Iterable[Hashable]) -> dict[Hashable, Hashable]:
    """The column for each name that has one. A column is never taken from its exact namesake."""
    names, among = list(names), set(among)
    spare = among.difference(names)
    found = {name: name if name in among else find_column(spare, name) for name in names}
    return {name: column for name, column in found.items() if column is not None}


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
            options = dialect(file, header)
            frame = read_delimited(file, options, _for_columns(parsing, options["names"]))
        named = (*parsing.verbatim, *parsing.labels)
        nameless = [name for name in filter(is_unnamed, frame) if name not in named]
        if keep_index or not nameless:
            return frame
        if lost := [n for n in nameless if frame[n].dtype.kind not in "iu" and frame[n].count()]:
            notice(f"Leaving out {some(lost)} of {path}. To use a column, give it a name.")
        return frame.drop(columns=nameless)


def first_line(path: FilePath) -> list[str]:
    """The cells of a CSV's first line, whether or not they are column names."""
    with reading(path) as file:
        return split_first_line(file)[1]


def read_header(path: FilePath) -> list[str]:
    """The column names of a table file, without reading its rows."""
    with reading(path) as file:
        if file.suffix.lower() in PARQUET:
            from pyarrow.parquet import ParquetDataset

            schema = ParquetDataset(file).schema
            # An index that is a plain range is kept in the metadata, and not as a column.
            levels = (schema.pandas_metadata or {}).get("index_columns", ())
            ranges = [one["name"] for one in levels if isinstance(one, dict) and one["name"]]
            stored = [name for name in schema.names if not name.startswith("__index_")]
            names = list(dict.fromkeys([*ranges, *stored]))
        else:
            names = dialect(file)["names"]
        return [name for name in names if not is_unnamed(name)]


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
        with TemporaryDirectory(dir=final.parent, prefix=DRAFTS) as folder:
            yield Path(folder, final.name)
    except OSError as error:
        raise KstackError(
            f"Cannot write {path}: {error.strerror or error}. Free the space or pick another path."
        ) from error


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
            "must start with its column names: remove any title above them, or mend that row."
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


def _for_columns(parsing: Parsing, names: Collection[Hashable]) -> Parsing:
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


def _read_parquet(file: Path) -> pd.DataFrame:
    frame = pd.read_parquet(file)
    # The columns that a table is partitioned by come back as categories, whatever they were.
    for name in {folder.name.partition("=")[0] for folder in file.glob("**/*=*")} & set(frame):
        frame[name] = frame[name].astype(object).infer_objects()
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    return frame.reset_index(drop=True)
