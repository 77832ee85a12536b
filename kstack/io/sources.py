"""Which files a path, a folder or a glob stands for, and which test half goes with which."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kstack.data.folds import VALIDATION, PackedFolds
from kstack.data.readers import PARQUET
from kstack.data.writers import DRAFTS
from kstack.exceptions import KstackError
from kstack.io.alignment import as_lines
from kstack.io.prediction_file import FileRows, read_file, read_metadata, read_rows
from kstack.messages import some
from kstack.scoring.kinds import missing_rows

PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".p")
_ENDING = re.compile(
    r"(\.(csv|tsv|txt|npy|npz|parquet|pq|pkl|pickle|joblib|pth?|p|zip|gz|bz2|xz))+$", re.I
)
_OOF = {"oof", "oofs"}
#: Of several test halves for one file, the one with the earliest of these is taken.
_TEST = ("test", "pred", "preds", "prediction", "predictions", "submission", "sub")
_FILLER = {"train", "prob", "probs", "proba", "probas"}


@dataclass(frozen=True)
class Source:
    """One file to import: kstack's own, with its header, or someone else's with its test half."""

    path: Path
    header: dict[str, Any] | None = None
    test: Path | None = None
    #: Whether it was found in a folder or by a glob, and not named.
    from_glob: bool = False


@dataclass
class Found:
    #: The paths that were searched.
    given: Any = None
    sources: list[Source] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def words(name: object) -> list[str]:
    """The words of a file's or a column's name.

    >>> words("OOF_lgbm-v2.csv.gz")
    ['oof', 'lgbm', 'v2']
    """
    return [word for word in re.split(r"[-_ ]+", _ENDING.sub("", str(name)).lower()) if word]


def model_name(name: object) -> str:
    """A name less the words that say which half it is.

    >>> model_name("oof_preds_cat.npy"), model_name("cat_test.csv")
    ('cat', 'cat')
    """
    return "_".join(word for word in words(name) if word not in {*_OOF, *_TEST, *_FILLER})


def is_oof(name: object) -> bool:
    return bool(_OOF.intersection(words(name)))


def as_test_half(name: object) -> int | None:
    """How surely a name marks a test half, 0 being the surest; None if it does not."""
    marks = [_TEST.index(word) for word in words(name) if word in _TEST]
    return None if is_oof(name) or "sample" in words(name) else min(marks, default=None)


def is_path(source: Any) -> bool:
    """Whether ``source`` is one path or several, and not predictions."""
    several = isinstance(source, list | tuple) and len(source) > 0
    return all(isinstance(one, str | os.PathLike) for one in (source if several else [source]))


def absolute_paths(sources: Iterable[Any]) -> list[str]:
    """Those of ``sources`` that are paths, and not tables or arrays."""
    paths = (source for source in sources if isinstance(source, str | os.PathLike))
    return [str(Path(path).expanduser().absolute()) for path in paths]


def find_sources(given: Any) -> Found:
    """Sort the files that ``given`` stands for into sources, test halves and the rest."""
    files: dict[Path, bool] = {}
    for one in given if isinstance(given, list | tuple) else [given]:
        files |= _expand(Path(one).expanduser())
    found, others, listing = Found(given), [], cache(_listing)
    # Some ways of listing a folder, such as Path.rglob, also find what a killed writer left.
    files = {
        path: swept for path, swept in files.items() if not path.parent.name.startswith(DRAFTS)
    }
    for path, from_glob in files.items():
        try:
            header = read_metadata(path) if path.suffix.lower() in PARQUET else None
        except KstackError as error:
            found.errors.append(str(error))
            continue
        # Named among others, a file is still a test half if its name says so.
        alone = not from_glob and (len(files) == 1 or as_test_half(path.name) is None)
        if header is not None:
            found.sources.append(Source(path, header, from_glob=from_glob))
        elif alone or is_oof(path.name) or path.suffix.lower() == ".npz":
            found.sources.append(
                Source(path, None, _partner(path, listing(path.parent)), from_glob)
            )
        else:
            others.append(path)
    left = [path for path in others if path not in {source.test for source in found.sources}]
    if halves := [path.name for path in left if as_test_half(path.name) is not None]:
        found.notices.append(
            f"Skipping {some(halves)}: no out-of-fold file goes with such a test half."
        )
    if rest := [path.name for path in left if as_test_half(path.name) is None]:
        found.notices.append(
            f"Skipping {some(rest)}: not named as predictions, like oof_x and test_x."
        )
    if not found.sources and not found.errors:
        found.notices.append(f"There are no prediction files in {given}.")
    return found


def _expand(path: Path) -> dict[Path, bool]:
    if path.is_file():
        return {path: False}
    if path.is_dir():
        return dict.fromkeys(_listing(path), True)
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        raise KstackError(f"There is no file or folder {path} (working folder: {Path.cwd()}).")
    return {file: True for match in matches for file in _expand(match) if _ENDING.search(file.name)}


def _listing(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if not file.name.startswith("."))
    return [file for file in files if _ENDING.search(file.name) and file.is_file()]


def _partner(path: Path, beside: Sequence[Path]) -> Path | None:
    # Beside a train.csv, test.csv holds the competition's features.
    features = ["test"] if any(words(file.name) == ["train"] for file in beside) else None
    ranked = [
        (rank, file.suffix != path.suffix, file)
        for file in beside
        if (rank := as_test_half(file.name)) is not None
        and model_name(file.name) == model_name(path.name)
        and words(file.name) != features
        and file != path
    ]
    return min(ranked)[-1] if ranked else None


def inspect_files(paths: Sequence[Path]) -> tuple[pd.DataFrame, Found]:
    """One row for each file. Files with the same letter under ``folds`` share their folds."""
    found, rows = find_sources(paths), []
    letters: dict[Any, str] = {}
    signature = _Signatures()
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


def shared_folds(found: Found) -> Path | None:
    """The file whose folds a blend should adopt: one that covers fewest rows, on the commonest."""
    groups: dict[Any, list[Path]] = {}
    signature = _Signatures()
    for source in found.sources:
        if source.header is not None and source.header["level"] == 1:
            try:
                file = read_rows(source.path)
            except KstackError:
                continue  # The import names it, together with the other bad files.
            if file.roles:
                covered = np.count_nonzero(np.max(file.roles, axis=0) == VALIDATION) / len(file.ids)
                groups.setdefault((covered, signature(file)), []).append(source.path)
    return groups[min(groups, key=lambda key: (key[0], -len(groups[key])))][0] if groups else None


class _Signatures:
    """Gives the same value for files that split the same ids in the same way, in any order."""

    _ids: Any = None

    def __call__(self, file: FileRows) -> tuple[bytes, frozenset[Any]]:
        # One author's files share their order, and comparing is far cheaper than sorting.
        if self._ids is None or not self._ids.equals(file.ids):
            self._ids, self._order = file.ids, pc.sort_indices(file.ids).to_numpy()
            self._digest = sha256(as_lines(file.ids.take(self._order))).digest()
        splits = PackedFolds.of([own[self._order] for own in file.roles]).splits
        return self._digest, frozenset(splits)


def _letter(number: int) -> str:
    return chr(ord("A") + number % 26) + str(number // 26 or "")
