"""The one reader of table files, and the one way that files are written."""

import os
import warnings
import zlib
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from lzma import LZMAError
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

import pandas as pd
from pyarrow import ArrowException

from kstack.messages import KstackError, notice, some
from kstack.problem.delimited import dialect, is_unnamed, read_delimited, split_first_line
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
    Without a ``header``, columns are called "0", "1" and so on. A saved pandas index is dropped,
    as is any column without a name, unless ``keep_index`` is set or an option names it.
    """
    with reading(path) as file:
        if file.suffix.lower() in PARQUET:
            frame = _index_as_columns(pd.read_parquet(file))
        else:
            options = dialect(file, header)
            found = (
                {find_column(options["names"], name) for name in given} - {None}
                for given in (verbatim, text, labels)
            )
            frame = read_delimited(file, options, *found)
        nameless = [name for name in filter(is_unnamed, frame) if name not in (*verbatim, *labels)]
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
            from pyarrow.parquet import read_schema

            schema = read_schema(file)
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
    except (*UNREADABLE, ArrowException) as error:
        raise KstackError(
            f"Cannot read {path} as a table: {error}. Download or save it again."
        ) from error


def _index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    return frame.reset_index(drop=True)
