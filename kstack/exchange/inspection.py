"""What prediction files say of themselves, with no training table at hand."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kstack.exchange.format import FileRows, read_file, read_rows
from kstack.exchange.joining import as_lines
from kstack.exchange.sources import Found, find_sources
from kstack.messages import KstackError
from kstack.problem.folds import VALIDATION, PackedFolds
from kstack.problem.kinds import gaps_in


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
                "rows": f"{np.count_nonzero(~gaps_in(file.oof)):,}",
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
