"""What prediction files say of themselves, with no training table at hand."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kstack.exchange.format import PredictionFile, read_file
from kstack.exchange.joining import as_lines
from kstack.exchange.sources import Found, find_sources
from kstack.messages import KstackError
from kstack.problem.folds import VALIDATION, PackedFolds
from kstack.problem.kinds import gaps_in


def inspect_files(paths: Sequence[Path]) -> tuple[pd.DataFrame, Found]:
    """One row for each file. Files with the same letter under ``folds`` share their folds."""
    found, rows = find_sources(paths), []
    letters: dict[Any, str] = {}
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
        header, estimator = file.header, file.header.get("estimator")
        folds = "unknown"
        if file.roles:
            letter = letters.setdefault(_signature(file), _letter(len(letters)))
            folds = f"{letter} ({len(file.roles) if len(file.roles) > 1 else 'holdout'})"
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
    for source in found.sources:
        if source.header is not None and source.header["level"] == 1:
            try:
                file = read_file(source.path, source.header)
            except KstackError:
                continue  # The import names it, together with the other bad files.
            if file.roles:
                covered = np.count_nonzero(np.max(file.roles, axis=0) == VALIDATION) / len(file.oof)
                groups.setdefault((covered, _signature(file)), []).append(source.path)
    return groups[min(groups, key=lambda key: (key[0], -len(groups[key])))][0] if groups else None


def _signature(file: PredictionFile) -> tuple[bytes, frozenset[Any]]:
    """The same for files that split the same ids in the same way, in any order."""
    order = pc.sort_indices(file.ids).to_numpy()
    ids = sha256(as_lines(file.ids.take(order))).digest()
    return ids, frozenset(PackedFolds.of([own[order] for own in file.roles]).splits)


def _letter(number: int) -> str:
    return chr(ord("A") + number % 26) + str(number // 26 or "")
