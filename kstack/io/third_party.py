"""Importing predictions that kstack did not write: files, frames and arrays.

`read_frames` loads both halves and puts their rows in the stack's order. `to_members` then finds
the columns that hold predictions, and makes a member of each model.
"""

import os
import re
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from tokenize import TokenError
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from kstack._typing import Array, FilePath, Rows
from kstack.data.amounts import Amounts
from kstack.data.column_types import ColumnTypes, Numbers
from kstack.data.dataset import Dataset
from kstack.data.folds import TRAINING, VALIDATION, PackedFolds
from kstack.data.ids import holds_strings, text_of
from kstack.data.readers import (
    PARQUET,
    UNNAMED,
    UNREADABLE,
    Parsing,
    find_column,
    first_line,
    read_table,
    reading,
)
from kstack.data.tables import recode, refuse_repeated_columns
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.io.alignment import RowIds, StackRows, id_texts
from kstack.io.scales import on_stack_scale
from kstack.io.sources import PICKLES, is_oof, model_name, rank_as_test_half, words
from kstack.io.submission import ID_NAME, class_columns
from kstack.members.imported import Imported
from kstack.messages import count, notice, some, suggest

#: One half, or both: a file, a frame, an array or a list.
RawPredictions: TypeAlias = FilePath | pd.DataFrame | ArrayLike | Sequence[object]
_NOT_PREDICTIONS = re.compile(rf"{ID_NAME}|index|row|part|split_\d+|{UNNAMED}", re.I)
_ROW_NUMBER = re.compile(f"index|row|{UNNAMED}", re.I)
#: NumPy parses a file's header as a Python literal, and allocates whatever shape it states.
_BAD_NPY_HEADER = (SyntaxError, TokenError, TypeError, OverflowError, MemoryError)
_FOLD_COLUMNS = ("fold", "kfold", "folds", "fold_id", "cv_fold")
_TRUTH_WORDS = {"y", "target", "label", "true", "truth", "actual"}


@dataclass(frozen=True)
class AlignedFrame:
    """A table with one row for each of the stack's, and NaN where the file has none."""

    table: pd.DataFrame
    origin: str
    #: Whether its rows were joined by id. If not, the audit checks their order.
    by_id: bool


def read_frames(
    source: RawPredictions,
    test: RawPredictions | None,
    origin: str,
    stack_rows: StackRows,
    id: Hashable | None,
) -> tuple[AlignedFrame, AlignedFrame | None]:
    """The out-of-fold half and the test half, which may also both be in ``source``."""
    oof_table, test_table = _load(source, origin, stack_rows.train, id)
    oof = _align(oof_table, origin, stack_rows.train, id)
    if stack_rows.test is None:
        return oof, None
    origin = str(test) if isinstance(test, str | os.PathLike) else f"The test half of {origin}"
    if test_table is None:
        if test is None:
            return oof, None
        test_table, _ = _load(test, origin, stack_rows.test, id)
    return oof, _align(test_table, origin, stack_rows.test, id if id in test_table else None)


def to_members(
    oof: AlignedFrame,
    test: AlignedFrame | None,
    dataset: Dataset,
    *,
    name: str,
    column: Hashable | Sequence[Hashable] | None,
    kind: str | None,
    check: bool,
) -> list[Imported]:
    """One member, or one for each model of a wide table."""
    table, folds = oof.table, None
    fold_columns = [label for label in table if str(label).lower() in _FOLD_COLUMNS]
    if fold_columns:
        folds = _folds_from_column(table[fold_columns[0]])
    if column is None:
        table = _drop_target_copies(
            table.drop(columns=fold_columns[:1]), oof.origin, dataset, check
        )
        table = _drop_extras(table, dataset)
    else:
        labels = column if isinstance(column, list | tuple) else [column]
        table = table[[_require_column(table, label, oof.origin) for label in labels]]
    models = _split_models(table, oof.origin, dataset)
    tests: Mapping[str, Array | None] = dict.fromkeys(models)
    if test is not None:
        tests = _match_test_half(models, list(table), test, dataset)
    if unmatched := [key for key in models if key not in tests]:
        notice(f"Skipping {some(unmatched)} of {oof.origin}, which its test half does not have.")

    members = []
    for key, test_values in tests.items():
        member = on_stack_scale(
            models[key],
            test_values,
            dataset,
            name=name if len(tests) == 1 else f"{name}/{key}".removeprefix("/"),
            origin=oof.origin if len(tests) == 1 else f"{oof.origin} ({key})",
            kind=kind,
        )
        version = sha256(member.oof.tobytes()).hexdigest()[:8]
        members.append(replace(member, folds=folds, version=version))
    return members


# Loading a table, and putting its rows in the stack's order.


def _load(
    source: RawPredictions, origin: str, row_ids: RowIds, id: Hashable | None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """A table, and its test half if the source holds both."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if set(PICKLES).intersection(suffix.lower() for suffix in path.suffixes[-2:]):
            raise _pickle_error(origin)
        if path.suffix.lower() in (".npy", ".npz"):
            return _load_numpy(path, origin)
        source = _load_table(path, row_ids, id)
    table = _as_frame(source, origin)
    mixed = [name for name, column in table.items() if pd.api.types.infer_dtype(column) == "mixed"]
    for name in mixed:
        # Parquet can hold a list in a cell, which pandas can neither compare nor count.
        table[name] = table[name].map(str, na_action="ignore")
    part = table.get("part")
    if part is not None and set(part) <= {"oof", "test"}:
        test = table[part == "test"]
        return table[part == "oof"], test if len(test) else None
    return table, None


def _load_numpy(path: Path, origin: str) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"oof": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (*UNREADABLE, *_BAD_NPY_HEADER) as error:
        if "pickle" in str(error):
            raise _pickle_error(origin) from error
        raise KstackError(f"Cannot read {origin} ({error}). Ask for it again.") from error
    oof = [name for name in arrays if is_oof(name) or len(arrays) == 1]
    test = [name for name in arrays if name not in oof and rank_as_test_half(name) is not None]
    if len(oof) != 1 or len(test) > 1:
        raise KstackError(f"{origin} holds {some(arrays)}. It must have one 'oof' and one 'test'.")
    return _as_frame(arrays[oof[0]], origin), _as_frame(arrays[test[0]], origin) if test else None


def _load_table(path: Path, row_ids: RowIds, id: Hashable | None) -> pd.DataFrame:
    if path.suffix.lower() in PARQUET:
        return read_table(path, keep_index=True)
    first = first_line(path)
    if len(first) == 1 and re.fullmatch(r"(\S+e[-+]\d\d ?){2,}", first[0]):
        with reading(path):
            return pd.read_csv(path, sep=" ", header=None)  # As numpy.savetxt writes it.
    numbers = pd.to_numeric(pd.Series(first), errors="coerce")
    names = [name for name in (id, row_ids.ids.name) if name is not None]

    def read(header: bool) -> pd.DataFrame:
        table = read_table(
            path, Parsing(verbatim=names, labels=first), header=header, keep_index=True
        )
        named = any(find_column(table.columns, name) is not None for name in names)
        if named or row_ids.ids.dtype.kind in "iu":
            return table
        # The ids are text and may be in any column, where 007 has just become 7.
        whole = [
            name
            for name, column in table.select_dtypes("number").items()
            if (column % 1 == 0).all()
        ]
        if not whole:
            return table
        return read_table(
            path, Parsing(verbatim=whole, labels=first), header=header, keep_index=True
        )

    # A header may hold whole numbers: pandas' 0, 1, 2, or classes. The first line is data if it
    # holds any other number, or if the table is one row short without it.
    if not (numbers % 1 > 0).any():
        table = read(header=True)
        one_short = len(table) == len(row_ids.ids) - 1 and numbers[1:].notna().all()
        if not (one_short and _is_data(first[0], numbers[0], row_ids)):
            return table
    return read(header=False)


def _is_data(cell: str, number: float, row_ids: RowIds) -> bool:
    """Whether a file's first cell is a number or an id, and so not a column's name."""
    return not np.isnan(number) or bool(row_ids.join(id_texts([cell])).rows[0] >= 0)


def _as_frame(source: object, origin: str) -> pd.DataFrame:
    if isinstance(source, pd.Series | pd.DataFrame):
        table = pd.DataFrame(source)
        refuse_repeated_columns(table, origin)
        # An index that says nothing but the order is dropped. Any other may hold the ids.
        plain = table.index.name is None and table.index.equals(pd.RangeIndex(len(table)))
        return table.reset_index(drop=plain or (table.index.name or "index") in table)
    if isinstance(source, Mapping):
        raise KstackError(f"{origin} is a dict. Pass a DataFrame with a column for each model.")
    values = np.asarray(source)
    if values.ndim not in (1, 2):
        raise KstackError(
            f"{origin} has shape {values.shape}. Predictions have one row for each row of the "
            "table: average over seeds or folds first."
        )
    return pd.DataFrame(values.astype(np.float32) if values.dtype == np.float16 else values)


def _pickle_error(origin: str) -> KstackError:
    return KstackError(
        f"{origin} is a pickle, which can run code, so kstack does not open it. Ask for .npy or "
        "CSV files; or, if you trust it, load it yourself and pass the arrays: "
        "add_predictions(oof, test=test, name=...)."
    )


def _align(table: pd.DataFrame, origin: str, row_ids: RowIds, id: Hashable | None) -> AlignedFrame:
    """Put a table's rows in the stack's order, and drop its ids and its saved index."""
    column = _find_id_column(table, origin, row_ids, id)
    if column is None:
        if len(table) != len(row_ids.ids):
            raise KstackError(
                f"{origin} has {count(len(table), 'row')} and no ids that the stack knows, and "
                f"there are {count(len(row_ids.ids), f'{row_ids.part} row')}. Without ids, it "
                "needs one row for each, in order."
            )
        rows: Rows = np.arange(len(table))
    else:
        if table[column].hasnans:
            raise KstackError(f"{origin} has rows without an id in {column!r}.")
        ids = id_texts(table[column])
        if (row_ids.join(ids).rows < 0).all():
            # Ids that shared an array with the predictions were saved as floats.
            ids = pc.replace_substring_regex(ids, r"^(\d{1,15})\.0$", r"\1")
        join = row_ids.checked_join(ids, origin)
        if len(unknown := join.unknown):
            notice(f"Ignoring {count(len(unknown), 'row')} of {origin} that the stack lacks.")
        rows = join.rows
    kept = [name for name in table if name != column and not _NOT_PREDICTIONS.fullmatch(str(name))]
    table = _with_numbers(table.loc[rows >= 0, kept], origin)
    aligned = table.set_axis(rows[rows >= 0]).reindex(range(len(row_ids.ids)))
    # A saved index of 0, 1, 2 may equal the ids by chance.
    by_id = column is not None and not _ROW_NUMBER.fullmatch(str(column))
    return AlignedFrame(aligned, origin, by_id)


def _with_numbers(table: pd.DataFrame, origin: str) -> pd.DataFrame:
    """Parse columns of numbers as text, such as 0,25. Others are left for `_refuse_stray_text`."""
    texts = [name for name, column in table.items() if holds_strings(column)]
    numeric = [name for name in texts if Amounts(table[name].dropna()).has_digits.all()]
    types = ColumnTypes().inferred(table[numeric], {})
    found = {name: kind for name, kind in types.columns.items() if isinstance(kind, Numbers)}
    return replace(types, columns=found).convert(table, origin)


def _find_id_column(
    table: pd.DataFrame, origin: str, row_ids: RowIds, id: Hashable | None
) -> Hashable | None:
    """The column to join on: ``id``, one named like the stack's ids, or one that holds them."""
    if id is not None:
        return _require_column(table, id, origin)
    if row_ids.ids.name is None:
        _refuse_shuffled_ids(table, origin)
        return None
    if (found := find_column(table.columns, row_ids.ids.name)) is not None:
        return found
    return _find_ids_by_value(table, origin, row_ids) if table.shape[1] > 1 else None


def _refuse_shuffled_ids(table: pd.DataFrame, origin: str) -> None:
    """Raise if a table that will be matched by position has integer ids out of order."""
    for name, column in table.items():
        if not _NOT_PREDICTIONS.fullmatch(str(name)) or _ROW_NUMBER.fullmatch(str(name)):
            continue
        if column.is_unique and column.dtype.kind in "iu" and not column.is_monotonic_increasing:
            raise KstackError(
                f"{origin} has its {name!r} out of order, and the stack has no ids to join "
                "them with. Give the stack id=."
            )


def _find_ids_by_value(table: pd.DataFrame, origin: str, row_ids: RowIds) -> Hashable | None:
    # A saved index comes last, and counts only where it names each row once.
    saved = [name for name in table if _ROW_NUMBER.fullmatch(str(name))]
    candidates = [*table.columns.drop(saved), *(name for name in saved if table[name].is_unique)]
    for name in candidates:
        column = table[name]
        is_whole = column.dtype.kind != "f" or (column % 1 == 0).all()
        if not is_whole or column.hasnans or column.nunique() <= len(column) / 2:
            continue
        rows = row_ids.join(id_texts(column)).rows
        known = np.mean(rows >= 0)
        # Row numbers from 0 are nearly all among ids from 1, and would shift every row.
        counts_rows = (
            column.dtype.kind in "iuf" and column.min() == 0 and column.max() == len(column) - 1
        )
        may_be_index = counts_rows and column.is_monotonic_increasing
        if known == 1 and may_be_index and not np.array_equal(rows, column):
            raise KstackError(
                f"The column {name!r} of {origin} may be ids or a saved row number, which here "
                f"give different orders. Pass id={name!r}, or save it without that column."
            )
        if known == 1 or (known > 0.5 and not counts_rows and name not in saved):
            return name
    return None


def _require_column(table: pd.DataFrame, name: Hashable, origin: str) -> Hashable:
    if (found := find_column(table.columns, name)) is None:
        raise KstackError(f"{origin} has no column {name!r}. {suggest(name, table.columns)}")
    return found


# Finding the columns that hold predictions.


def _folds_from_column(column: pd.Series) -> PackedFolds | None:
    codes, names = pd.factorize(column.mask(column.isin([-1])))
    if not 1 < len(names) <= 100:
        return None
    return PackedFolds.of([np.where(codes == k, VALIDATION, TRAINING) for k in range(len(names))])


def _drop_target_copies(
    table: pd.DataFrame, origin: str, dataset: Dataset, check: bool
) -> pd.DataFrame:
    """Drop copies of the target. A column named like it is the truth only if it equals it."""
    copies = []
    # Columns that are named like the target but differ from it, and in how many rows.
    suspects: list[tuple[Hashable, int]] = []
    for name, column in table.items():
        known = column.notna().to_numpy()
        for target in dataset.targets:
            if not known.any() or (values := _as_target(column, target)) is None:
                continue
            agreement = max(
                np.mean(np.abs(values - y)[known] <= 1e-3 * y.std())
                for y in _target_encodings(target)
            )
            named = (
                str(name).casefold() == target.name.casefold() or set(words(name)) <= _TRUTH_WORDS
            )
            if agreement == 1:
                copies.append(name)
            elif named and (
                target.task != "regression" or np.isin(values[known], target.y).mean() > 0.9
            ):
                suspects.append((name, round((1 - agreement) * known.sum())))
    table = table.drop(columns=copies)
    if copies and table.shape[1] == 0:
        raise KstackError(f"{origin} holds the target itself, and no predictions of it.")
    if suspects and table.shape[1] > len(suspects):
        if check:
            name, n_rows = suspects[0]
            raise KstackError(
                f"The column {name!r} of {origin} differs from the target in "
                f"{n_rows:,} rows. Its rows are misaligned, or it was made with other "
                "labels. If that column is a prediction, pick the one to import with column=."
            )
        return table.drop(columns=[name for name, _ in suspects])
    return table


def _drop_extras(table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Drop what is often saved beside predictions: folds, features and hard labels."""
    features = dataset.X.columns if isinstance(dataset.X, pd.DataFrame) else ()
    target, needed = dataset.targets[0], dataset.n_outputs
    named = [name for name in table if isinstance(name, str)]
    extras = [name for name in named if name.lower() in _FOLD_COLUMNS or name in features]
    if table.shape[1] - len(extras) >= needed:
        table = table.drop(columns=extras)
    if dataset.task == "regression" or table.shape[1] <= needed:
        return table
    labels = [name for name, column in table.items() if _as_target(column, target) is not None]
    return table.drop(columns=labels) if table.shape[1] - len(labels) >= needed else table


def _split_models(table: pd.DataFrame, origin: str, dataset: Dataset) -> dict[str, Array]:
    """Each model's predictions, by its name within the table."""
    target, outputs = dataset.targets[0], dataset.columns
    numeric = {
        name: values
        for name, column in table.items()
        if (values := _as_numbers(column)) is not None
    }
    if target.on_positions and not numeric and len(dataset.targets) == 1:
        positions = {str(name): _as_target(column, target) for name, column in table.items()}
        numeric = {name: values for name, values in positions.items() if values is not None}
    if labels := _predicted_labels(table, numeric.keys(), dataset):
        return labels
    _refuse_stray_text(table.drop(columns=list(numeric)), origin)

    names = list(numeric)
    if dataset.task == "binary" and not outputs and len(names) == 2:
        total = numeric[names[0]] + numeric[names[1]]
        if np.nanmax(np.abs(total - 1), initial=0) < 1e-3:
            names = _in_class_order(names, target)[1:]
    has_ordered_labels = dataset.task == "regression" and target.classes is not None
    if has_ordered_labels and len(names) == len(target.labels):
        probabilities = np.column_stack([numeric[name] for name in _in_class_order(names, target)])
        if np.nanmax(np.abs(probabilities.sum(axis=1) - 1), initial=0) < 1e-3:
            return {"": probabilities @ target.values}
    if dataset.task == "multiclass" and len(names) == len(outputs):
        return {"": np.column_stack([numeric[name] for name in _in_class_order(names, target)])}
    groups = _column_groups(names, outputs) if outputs else {str(name): [name] for name in names}
    if not groups:
        need = f"a column for each of {some(outputs)}" if outputs else "a column of numbers"
        raise KstackError(
            f"{origin} has the columns {some(list(table.columns), 10) or 'of ids only'}, and "
            f"predictions need {need}. Name them with column=."
        )
    return {
        key: np.column_stack([numeric[name] for name in group]) if outputs else numeric[group[0]]
        for key, group in groups.items()
    }


def _predicted_labels(
    table: pd.DataFrame, numeric: Set[Hashable], dataset: Dataset
) -> dict[str, Array]:
    """A column of class labels, one-hot, if no other column holds numbers. Else nothing."""
    if dataset.task == "regression" or len(dataset.targets) > 1:
        return {}
    target = dataset.targets[0]
    for name, column in table.items():
        if numeric <= {name} and (codes := _as_target(column, target)) is not None:
            one_hot = (codes[:, None] == np.arange(len(target.labels))).astype(float)
            one_hot[np.isnan(codes)] = np.nan
            return {str(name): one_hot if dataset.columns else one_hot[:, 1]}
    return {}


def _refuse_stray_text(texts: pd.DataFrame, origin: str) -> None:
    """Raise if a column of text is nearly all numbers, and so was meant as a prediction."""
    for name, column in texts.items():
        stray = column[pd.to_numeric(column, errors="coerce").isna()].dropna()
        if len(stray) < column.count() / 10:
            raise KstackError(
                f"The column {name!r} of {origin} holds numbers, but also text "
                f"({some(stray.unique(), 3)}). Fix those cells, or pick others with column=."
            )


def _in_class_order(names: Sequence[Hashable], target: Target) -> list[Hashable]:
    """The column of each class. Unless they are named, they are in scikit-learn's sorted order."""
    by_name = class_columns(names, list(target.labels))
    return by_name or [names[position] for position in np.argsort(target.sorted_order)]


def _column_groups(names: Sequence[Hashable], wanted: Sequence[str]) -> dict[str, list[Hashable]]:
    """Sets of one column for each class or target: by name where possible, else by position."""
    if len(names) == len(wanted):
        return {"": class_columns(names, wanted) or list(names)}
    texts = {str(name): name for name in names}
    prefixes = [text.removesuffix(wanted[0]) for text in texts if text.endswith(wanted[0])]
    return {
        prefix.strip("_ ") or "prediction": [texts[prefix + label] for label in wanted]
        for prefix in prefixes
        if all(prefix + label in texts for label in wanted)
    }


def _match_test_half(
    models: dict[str, Array], columns: list[Hashable], test: AlignedFrame, dataset: Dataset
) -> dict[str, Array]:
    """The test predictions for each of ``models`` that has any."""
    table = test.table.dropna(axis=1, how="all")
    table = table[columns] if set(columns) <= set(table) else _drop_extras(table, dataset)
    answer = find_column(table.columns, dataset.targets[0].name)
    if len(models) == 1 and answer is not None and not dataset.columns:
        table = table[[answer]]  # It was written as a submission.
    tests = _split_models(table, test.origin, dataset)
    if len(models) == len(tests) == 1:
        return dict(zip(models, tests.values(), strict=True))
    # "oof_lgbm" goes with "test_lgbm", where that leaves no doubt.
    oof_names, test_names = list(map(model_name, models)), list(map(model_name, tests))
    by_name = {
        name: values
        for name, values in zip(test_names, tests.values(), strict=True)
        if test_names.count(name) == oof_names.count(name) == 1
    }
    found = {key: tests.get(key, by_name.get(model_name(key))) for key in models}
    matched = {key: values for key, values in found.items() if values is not None}
    # If columns are marked as out-of-fold, they are the predictions, so one of them must match.
    if not matched or (any(map(is_oof, models)) and not any(map(is_oof, matched))):
        raise KstackError(
            f"{test.origin} has the columns {some(tests)}, and its out-of-fold half "
            f"{some(models)}. Name them alike, or pick one with column=."
        )
    return matched


def _as_target(column: pd.Series, target: Target) -> Array | None:
    """A column in the form of `Target.y`, with NaN where missing, if it could be the target."""
    if target.task == "regression" and not target.on_positions:
        return _as_numbers(column)
    if any(part.nunique() > len(target.labels) for part in (column.iloc[:1000], column)):
        return None
    codes = recode(column, pd.Index([text_of(label) for label in target.labels]))
    if (codes[column.notna()] >= 0).all():
        return np.where(codes < 0, np.nan, codes)
    numbers = _as_numbers(column)  # The labels may have been numbered from 0.
    if numbers is not None and column.dropna().isin(range(len(target.labels))).all():
        return numbers
    return None


def _as_numbers(column: pd.Series) -> Array | None:
    """A column as floats, if it holds nothing but numbers and missing values."""
    if column.dtype == np.float32:
        return column.to_numpy()
    numbers = pd.to_numeric(column, errors="coerce")
    return numbers.to_numpy(float, na_value=np.nan) if numbers.count() == column.count() else None


def _target_encodings(target: Target) -> list[Array]:
    """The target as people save it beside their predictions."""
    y = target.y
    if target.classes is not None and not target.is_sorted:
        # Whoever numbers the labels may do so in sorted order.
        return [y, np.argsort(target.sorted_order)[target.codes(y)]]
    if target.task != "regression" or y.min() < 0:
        return [y]
    return [y, np.log1p(y), np.log(y)] if y.min() > 0 else [y, np.log1p(y)]
