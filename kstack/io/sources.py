"""Finding prediction files in paths, folders and globs, and summarising what was found."""

import glob
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kstack._typing import FilePath
from kstack.data.folds import VALIDATION, PackedFolds
from kstack.data.readers import PARQUET
from kstack.data.writers import DRAFTS
from kstack.exceptions import KstackError
from kstack.io.alignment import as_lines
from kstack.io.prediction_file import FileRows, read_file, read_metadata, read_rows
from kstack.messages import some
from kstack.scoring.kinds import missing_rows

PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".p")
_EXTENSION = re.compile(
    r"(\.(csv|tsv|txt|npy|npz|parquet|pq|pkl|pickle|joblib|pth?|p|zip|gz|bz2|xz))+$", re.I
)
_OOF_WORDS = {"oof", "oofs"}
#: Of several test halves for one file, the one with the earliest of these is taken.
_TEST_WORDS = ("test", "pred", "preds", "prediction", "predictions", "submission", "sub")
_FILLER_WORDS = {"train", "prob", "probs", "proba", "probas"}


@dataclass(frozen=True)
class Source:
    """One file to import: kstack's own, with its header, or someone else's with its test half."""

    path: Path
    header: dict[str, Any] | None = None
    test: Path | None = None
    #: Whether it was found in a folder or by a glob, and not named.
    from_glob: bool = False


@dataclass
class FoundFiles:
    """The files to import, with a notice for those skipped and an error for each damaged one."""

    #: The paths that were searched.
    given: FilePath | Sequence[FilePath] | None = None
    sources: list[Source] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def headers(self) -> list[dict[str, Any]]:
        """The headers of kstack's own files."""
        return [source.header for source in self.sources if source.header]


def find_sources(given: FilePath | Sequence[FilePath]) -> FoundFiles:
    """Sort the files that ``given`` stands for into sources, test halves and the rest."""
    files: dict[Path, bool] = {}
    patterns = [given] if isinstance(given, str | os.PathLike) else given
    for pattern in patterns:
        files |= _expand(Path(pattern).expanduser())
    found, others, listing = FoundFiles(given), [], cache(_listing)
    # Some ways of listing a folder, such as Path.rglob, also find what a killed writer left.
    files = {
        path: from_glob
        for path, from_glob in files.items()
        if not path.parent.name.startswith(DRAFTS)
    }
    for path, from_glob in files.items():
        try:
            header = read_metadata(path) if path.suffix.lower() in PARQUET else None
        except KstackError as error:
            found.errors.append(str(error))
            continue
        # Named among others, a file is still a test half if its name says so.
        named_as_source = not from_glob and (
            len(files) == 1 or rank_as_test_half(path.name) is None
        )
        if header is not None:
            found.sources.append(Source(path, header, from_glob=from_glob))
        elif named_as_source or is_oof(path.name) or path.suffix.lower() == ".npz":
            test = _find_test_half(path, listing(path.parent))
            found.sources.append(Source(path, test=test, from_glob=from_glob))
        else:
            others.append(path)
    unused = [path for path in others if path not in {source.test for source in found.sources}]
    if halves := [path.name for path in unused if rank_as_test_half(path.name) is not None]:
        found.notices.append(
            f"Skipping {some(halves)}: no out-of-fold file goes with such a test half."
        )
    if rest := [path.name for path in unused if rank_as_test_half(path.name) is None]:
        found.notices.append(
            f"Skipping {some(rest)}: not named as predictions, like oof_x and test_x."
        )
    if not found.sources and not found.errors:
        found.notices.append(f"There are no prediction files in {given}.")
    return found


def inspect_files(paths: Sequence[Path]) -> tuple[pd.DataFrame, FoundFiles]:
    """One row for each file. Files with the same letter under ``folds`` share their folds."""
    found, rows = find_sources(paths), []
    letters: dict[Hashable, str] = {}
    signature = _FoldSignature()
    for source in found.sources:
        if source.header is None:
            half = f"with {source.test.name}" if source.test else "with no test half"
            rows.append({"file": source.path.name, "model": f"not a kstack file; {half}"})
            continue
        try:
            file = read_file(source.path, source.header)
        except KstackError as error:
            found.errors.append(str(error))
            continue
        header, estimator = source.header, source.header.get("estimator")
        folds = "unknown"
        if n_splits := len(file.rows.roles):
            letter = letters.setdefault(signature(file.rows), _letter(len(letters)))
            folds = f"{letter} ({n_splits if n_splits > 1 else 'holdout'})"
        rows.append(
            {
                "file": source.path.name,
                **{key: header[key] for key in ("author", "name", "level")},
                "model": estimator.get("class", "") if isinstance(estimator, dict) else "",
                "kind": header["kind"],
                "stated score": f"{header.get('metric', '')} {header.get('score', np.nan):.5f}",
                "rows": f"{np.count_nonzero(~missing_rows(file.oof)):,}",
                "test rows": f"{len(file.test):,}",
                "folds": folds,
            }
        )
    table = pd.DataFrame(rows, dtype=object)
    return table.astype(str).mask(table.isna(), ""), found


def shared_folds(found: FoundFiles) -> Path | None:
    """The file whose folds a blend adopts: of those that cover fewest rows, the commonest folds."""
    groups: dict[tuple[float, Hashable], list[Path]] = {}
    signature = _FoldSignature()
    for source in found.sources:
        if source.header is not None and source.header["level"] == 1:
            try:
                file = read_rows(source.path)
            except KstackError:
                continue  # The import names it, together with the other bad files.
            if file.roles:
                covered = np.count_nonzero(np.max(file.roles, axis=0) == VALIDATION) / len(file.ids)
                groups.setdefault((covered, signature(file)), []).append(source.path)
    if not groups:
        return None
    return groups[min(groups, key=lambda key: (key[0], -len(groups[key])))][0]


def words(name: object) -> list[str]:
    """The words of a file's or a column's name.

    >>> words("OOF_lgbm-v2.csv.gz")
    ['oof', 'lgbm', 'v2']
    """
    return [word for word in re.split(r"[-_ ]+", _EXTENSION.sub("", str(name)).lower()) if word]


def model_name(name: object) -> str:
    """A name less the words that say which half it is.

    >>> model_name("oof_preds_cat.npy"), model_name("cat_test.csv")
    ('cat', 'cat')
    """
    return "_".join(
        word for word in words(name) if word not in {*_OOF_WORDS, *_TEST_WORDS, *_FILLER_WORDS}
    )


def is_oof(name: object) -> bool:
    """Whether a name marks an out-of-fold half."""
    return bool(_OOF_WORDS.intersection(words(name)))


def rank_as_test_half(name: object) -> int | None:
    """How surely a name marks a test half, 0 being the surest; None if it does not."""
    marks = [_TEST_WORDS.index(word) for word in words(name) if word in _TEST_WORDS]
    return None if is_oof(name) or "sample" in words(name) else min(marks, default=None)


def is_path(source: object) -> TypeGuard[FilePath | Sequence[FilePath]]:
    """Whether ``source`` is one path or several, and not predictions."""
    if isinstance(source, list | tuple) and source:
        return all(isinstance(item, str | os.PathLike) for item in source)
    return isinstance(source, str | os.PathLike)


def absolute_paths(sources: Iterable[object]) -> list[str]:
    """Those of ``sources`` that are paths, and not tables or arrays."""
    paths = (source for source in sources if isinstance(source, str | os.PathLike))
    return [str(Path(path).expanduser().absolute()) for path in paths]


def _expand(path: Path) -> dict[Path, bool]:
    """The files that a path stands for, and whether a folder or a glob found each."""
    if path.is_file():
        return {path: False}
    if path.is_dir():
        return dict.fromkeys(_listing(path), True)
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        raise KstackError(f"There is no file or folder {path} (working folder: {Path.cwd()}).")
    return {
        file: True for match in matches for file in _expand(match) if _EXTENSION.search(file.name)
    }


def _listing(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if not file.name.startswith("."))
    return [file for file in files if _EXTENSION.search(file.name) and file.is_file()]


def _find_test_half(path: Path, beside: Sequence[Path]) -> Path | None:
    """The file in ``beside`` whose name best marks it as the test half of ``path``."""
    # Beside a train.csv, test.csv holds the competition's features.
    features = ["test"] if any(words(file.name) == ["train"] for file in beside) else None
    ranked = [
        (rank, file.suffix != path.suffix, file)
        for file in beside
        if (rank := rank_as_test_half(file.name)) is not None
        and model_name(file.name) == model_name(path.name)
        and words(file.name) != features
        and file != path
    ]
    return min(ranked)[-1] if ranked else None


class _FoldSignature:
    """Gives the same value for files that split the same ids in the same way, in any order."""

    _ids: pa.Array | None = None

    def __call__(self, file: FileRows) -> Hashable:
        # One author's files share their order, and comparing is far cheaper than sorting.
        if self._ids is None or not self._ids.equals(file.ids):
            self._ids, self._order = file.ids, pc.sort_indices(file.ids).to_numpy()
            self._digest = sha256(as_lines(file.ids.take(self._order))).digest()
        splits = PackedFolds.of([roles[self._order] for roles in file.roles]).splits
        return self._digest, frozenset(splits)


def _letter(number: int) -> str:
    return chr(ord("A") + number % 26) + str(number // 26 or "")
