"""Importing predictions that kstack did not write: files, frames and arrays."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kstack._typing import Array, Rows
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
from kstack.data.tables import recode
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.io.alignment import Join, Joins, id_texts
from kstack.io.scales import read_scale
from kstack.io.sources import PICKLES, as_test_half, is_oof, model_name, words
from kstack.io.submission import ID_NAME, class_columns
from kstack.members.imported import Imported
from kstack.messages import count, notice, some, suggest
from kstack.scoring.kinds import downcast

_NOT_PREDICTIONS = re.compile(rf"{ID_NAME}|index|row|part|split_\d+|{UNNAMED}", re.I)
_ROW_NUMBER = re.compile(f"index|row|{UNNAMED}", re.I)
#: NumPy parses a file's header as a Python literal, and allocates whatever shape it states.
_BAD_NPY_HEADER = (SyntaxError, TokenError, TypeError, OverflowError, MemoryError)


@dataclass(frozen=True)
class Sheet:
    """A table with one row for each of the stack's, and gaps where the file has none."""

    table: pd.DataFrame
    origin: str
    #: Whether ids vouch for its row order. If not, only the target can.
    joined: bool


def read_sheets(
    source: Any, test: Any, origin: str, joins: Joins, id: Hashable | None
) -> tuple[Sheet, Sheet | None]:
    """The out-of-fold half and the test half, which may also both be in ``source``."""
    oof, inside = _load(source, origin, joins.train, id)
    sheet = _line_up(oof, origin, joins.train, id)
    if joins.test is None or (test is None and inside is None):
        return sheet, None
    origin = str(test) if isinstance(test, str | os.PathLike) else f"The test half of {origin}"
    table = inside if inside is not None else _load(test, origin, joins.test, id)[0]
    return sheet, _line_up(table, origin, joins.test, id if id in table else None)


def _load(
    source: Any, origin: str, join: Join, id: Hashable | None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if set(PICKLES).intersection(suffix.lower() for suffix in path.suffixes[-2:]):
            raise _pickle(origin)
        if path.suffix.lower() in (".npy", ".npz"):
            return _load_numpy(path, origin)
        source = _load_table(path, join, id)
    table = _as_frame(source, origin)
    for name in [name for name, one in table.items() if pd.api.types.infer_dtype(one) == "mixed"]:
        # Parquet can hold a list in a cell, which pandas can neither compare nor count.
        table[name] = table[name].map(str, na_action="ignore")
    part = table.get("part")
    if part is not None and set(part) <= {"oof", "test"}:
        return table[part == "oof"], table[part == "test"] if (part == "test").any() else None
    return table, None


def _pickle(origin: str) -> KstackError:
    return KstackError(
        f"{origin} is a pickle, which can run code, so kstack does not open it. Ask for .npy or "
        "CSV files; or, if you trust it, load it yourself and pass the arrays: "
        "add_predictions(oof, test=test, name=...)."
    )


def _load_numpy(path: Path, origin: str) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"oof": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (*UNREADABLE, *_BAD_NPY_HEADER) as error:
        if "pickle" in str(error):
            raise _pickle(origin) from error
        raise KstackError(f"Cannot read {origin} ({error}). Ask for it again.") from error
    oof = [name for name in arrays if is_oof(name) or len(arrays) == 1]
    test = [name for name in arrays if name not in oof and as_test_half(name) is not None]
    if len(oof) != 1 or len(test) > 1:
        raise KstackError(f"{origin} holds {some(arrays)}. It must have one 'oof' and one 'test'.")
    return _as_frame(arrays[oof[0]], origin), _as_frame(arrays[test[0]], origin) if test else None


def _load_table(path: Path, join: Join, id: Hashable | None) -> pd.DataFrame:
    if path.suffix.lower() in PARQUET:
        return read_table(path, keep_index=True)
    first = first_line(path)
    if len(first) == 1 and re.fullmatch(r"(\S+e[-+]\d\d ?){2,}", first[0]):
        with reading(path):
            return pd.read_csv(path, sep=" ", header=None)  # As numpy.savetxt writes it.
    # pandas names an array's columns 0, 1, 2, and class columns may be numbers too. Any other
    # number on the first line is a prediction, and so is a row that the count needs.
    numbers = pd.to_numeric(pd.Series(first), errors="coerce")
    names = [name for name in (id, join.ids.name) if name is not None]

    def read(header: bool) -> pd.DataFrame:
        options = {"header": header, "keep_index": True}
        table = read_table(path, Parsing(verbatim=names, labels=first), **options)
        named = any(find_column(table.columns, name) is not None for name in names)
        if named or join.ids.dtype.kind in "iu":
            return table
        # The ids are text and may be in any column, where 007 has just become 7.
        whole = [
            name for name, one in table.select_dtypes("number").items() if (one % 1 == 0).all()
        ]
        return (
            read_table(path, Parsing(verbatim=whole, labels=first), **options) if whole else table
        )

    if not (numbers % 1 > 0).any():
        table = read(header=True)
        one_short = len(table) == len(join.ids) - 1 and numbers[1:].notna().all()
        if not (one_short and _is_data(first[0], numbers[0], join)):
            return table
    return read(header=False)


def _is_data(cell: str, number: float, join: Join) -> bool:
    return not np.isnan(number) or join.find(id_texts([cell]))[0] >= 0


def _as_frame(source: Any, origin: str) -> pd.DataFrame:
    if isinstance(source, pd.Series | pd.DataFrame):
        table = pd.DataFrame(source)
        if not table.columns.is_unique:
            repeated = table.columns[table.columns.duplicated()].unique()
            raise KstackError(f"{origin} has several columns called {some(repeated)}. Rename them.")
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


def _line_up(table: pd.DataFrame, origin: str, join: Join, id: Hashable | None) -> Sheet:
    column = _id_column(table, origin, join, id)
    if column is None:
        if len(table) != len(join.ids):
            raise KstackError(
                f"{origin} has {count(len(table), 'row')} and no ids that the stack knows, and "
                f"there are {count(len(join.ids), f'{join.what} row')}. Without ids, it needs "
                "one row for each, in order."
            )
        rows: Rows = np.arange(len(table))
    else:
        if table[column].hasnans:
            raise KstackError(f"{origin} has rows without an id in {column!r}.")
        ids = id_texts(table[column])
        if (join.find(ids) < 0).all():
            # Ids that shared an array with the predictions were saved as floats.
            ids = pc.replace_substring_regex(ids, r"^(\d{1,15})\.0$", r"\1")
        rows = join.rows(ids, origin)
        if (rows < 0).any():
            notice(f"Ignoring {count((rows < 0).sum(), 'row')} of {origin} that the stack lacks.")
    kept = [name for name in table if name != column and not _NOT_PREDICTIONS.fullmatch(str(name))]
    placed = (
        _with_numbers(table.loc[rows >= 0, kept], origin)
        .set_axis(rows[rows >= 0])
        .reindex(range(len(join.ids)))
    )
    # A saved index of 0, 1, 2 may equal the ids by chance.
    return Sheet(placed, origin, column is not None and not _ROW_NUMBER.fullmatch(str(column)))


def _with_numbers(table: pd.DataFrame, origin: str) -> pd.DataFrame:
    """The table with numbers for text such as 0,25. A prediction's stray text is an error later."""
    texts = [name for name, column in table.items() if holds_strings(column)]
    numeric = [name for name in texts if Amounts(table[name].dropna()).has_digits.all()]
    types = ColumnTypes().inferred(table[numeric], {})
    found = {name: own for name, own in types.columns.items() if isinstance(own, Numbers)}
    return replace(types, columns=found).convert(table, origin)


def _id_column(table: pd.DataFrame, origin: str, join: Join, id: Hashable | None) -> Any:
    if id is not None:
        if (found := find_column(table.columns, id)) is None:
            raise KstackError(f"{origin} has no column {id!r}. {suggest(id, table.columns)}")
        return found
    if join.ids.name is None:
        for name, column in table.items():
            is_id = _NOT_PREDICTIONS.fullmatch(str(name)) and not _ROW_NUMBER.fullmatch(str(name))
            if (
                is_id
                and column.is_unique
                and column.dtype.kind in "iu"
                and not column.is_monotonic_increasing
            ):
                raise KstackError(
                    f"{origin} has its {name!r} out of order, and the stack has no ids to join "
                    "them with. Give the stack id=."
                )
        return None
    if (found := find_column(table.columns, join.ids.name)) is not None:
        return found
    # A saved index comes last, and counts only where it names each row once.
    saved = [name for name in table if _ROW_NUMBER.fullmatch(str(name))]
    candidates = [*table.columns.drop(saved), *(name for name in saved if table[name].is_unique)]
    for name in candidates if table.shape[1] > 1 else ():
        column = table[name]
        whole = column.dtype.kind != "f" or (column % 1 == 0).all()
        if whole and not column.hasnans and column.nunique() > len(column) / 2:
            known = np.mean(join.find(id_texts(column)) >= 0)
            # Row numbers from 0 are nearly all among ids from 1, and would shift every row.
            numbering = column.dtype.kind in "iuf" and (column.min(), column.max()) == (
                0,
                len(column) - 1,
            )
            if (
                known == 1
                and numbering
                and column.is_monotonic_increasing
                and not np.array_equal(join.find(id_texts(column)), column)
            ):
                raise KstackError(
                    f"The column {name!r} of {origin} may be ids or a saved row number, which here "
                    f"give different orders. Pass id={name!r}, or save it without that column."
                )
            if known == 1 or (known > 0.5 and not numbering and name not in saved):
                return name
    return None


FOLD_COLUMNS = ("fold", "kfold", "folds", "fold_id", "cv_fold")
_TRUTH_WORDS = {"y", "target", "label", "true", "truth", "actual"}


def as_target(column: pd.Series, target: Target) -> Array | None:
    """A column in the form of `Target.y`, with NaN for its gaps, if it could be the target."""
    if target.task == "regression" and not target.on_positions:
        return as_numbers(column)
    if any(part.nunique() > len(target.labels) for part in (column.iloc[:1000], column)):
        return None
    codes = recode(column, pd.Index([text_of(label) for label in target.labels]))
    if (codes[column.notna()] >= 0).all():
        return np.where(codes < 0, np.nan, codes)
    numbers = as_numbers(column)  # The labels may have been numbered from 0.
    return (
        numbers
        if numbers is not None and column.dropna().isin(range(len(target.labels))).all()
        else None
    )


def as_numbers(column: pd.Series) -> Array | None:
    """A column as floats, if it holds nothing but numbers and gaps."""
    if column.dtype == np.float32:
        return column.to_numpy()
    numbers = pd.to_numeric(column, errors="coerce")
    return numbers.to_numpy(float, na_value=np.nan) if numbers.count() == column.count() else None


def _forms_of(target: Target) -> list[Array]:
    """The target as people save it beside their predictions."""
    y = target.y
    if target.classes is not None and not target.is_sorted:
        # Whoever numbers the labels may do so in sorted order.
        return [y, np.argsort(target.sorted_order)[target.codes(y)]]
    if target.task != "regression" or y.min() < 0:
        return [y]
    return [y, np.log1p(y), *([np.log(y)] if y.min() > 0 else [])]


def without_extras(table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Drop what often rides along with predictions: folds, features and hard labels."""
    features = dataset.X.columns if isinstance(dataset.X, pd.DataFrame) else ()
    target, needed = dataset.targets[0], max(1, len(dataset.columns))
    named = [name for name in table if isinstance(name, str)]
    extras: list[Any] = [n for n in named if n.lower() in FOLD_COLUMNS or n in features]
    if table.shape[1] - len(extras) >= needed:
        table = table.drop(columns=extras)
    if dataset.task == "regression" or table.shape[1] <= needed:
        return table
    labels = [name for name, column in table.items() if as_target(column, target) is not None]
    return table.drop(columns=labels) if table.shape[1] - len(labels) >= needed else table


def without_truth(table: pd.DataFrame, origin: str, dataset: Dataset, check: bool) -> pd.DataFrame:
    """Drop copies of the target. A column named like it is the truth only if it equals it."""
    truths, suspects = [], []
    for name, column in table.items():
        known = column.notna().to_numpy()
        for target in dataset.targets:
            if not known.any() or (values := as_target(column, target)) is None:
                continue
            agreement = max(
                np.mean(np.abs(values - y)[known] <= 1e-3 * y.std()) for y in _forms_of(target)
            )
            named = (
                str(name).casefold() == target.name.casefold() or set(words(name)) <= _TRUTH_WORDS
            )
            if agreement == 1:
                truths.append(name)
            elif named and (
                target.task != "regression" or np.isin(values[known], target.y).mean() > 0.9
            ):
                suspects.append((name, round((1 - agreement) * known.sum())))
    table = table.drop(columns=truths)
    if truths and table.shape[1] == 0:
        raise KstackError(f"{origin} holds the target itself, and no predictions of it.")
    if suspects and table.shape[1] > len(suspects):
        if check:
            raise KstackError(
                f"The column {suspects[0][0]!r} of {origin} differs from the target in "
                f"{suspects[0][1]:,} rows. Its rows are misaligned, or it was made with other "
                "labels. If that column is a prediction, pick the one to import with column=."
            )
        return table.drop(columns=[name for name, _ in suspects])
    return table


def read_foreign(
    oof: Sheet,
    test: Sheet | None,
    dataset: Dataset,
    name: str,
    column: Any,
    kind: str | None,
    check: bool,
) -> list[Imported]:
    """One member, or one for each model of a wide table."""
    table = oof.table
    fold_column = next((c for c in table if str(c).lower() in FOLD_COLUMNS), None)
    folds = None if fold_column is None else _folds(table[fold_column])
    if column is None:
        table = without_extras(
            without_truth(
                table.drop(columns=[] if fold_column is None else fold_column),
                oof.origin,
                dataset,
                check,
            ),
            dataset,
        )
    else:
        names = column if isinstance(column, list | tuple) else [column]
        table = table[[_named(table, one, oof.origin) for one in names]]
    models = _models(table, oof.origin, dataset)
    halves = (
        dict.fromkeys(models) if test is None else _test_halves(models, list(table), test, dataset)
    )
    if unmatched := [key for key in models if key not in halves]:
        notice(f"Skipping {some(unmatched)} of {oof.origin}, which its test half does not have.")

    members = []
    for key, test_values in halves.items():
        origin = oof.origin if len(halves) == 1 else f"{oof.origin} ({key})"
        own, own_test, found, threshold, notes = read_scale(
            models[key], test_values, origin, dataset, kind
        )
        members.append(
            Imported(
                name=name if len(halves) == 1 else f"{name}/{key}".removeprefix("/"),
                origin=origin,
                oof=downcast(own),
                test=None if own_test is None else downcast(own_test),
                kind=found,
                threshold=threshold,
                folds=folds,
                notes=notes,
            )
        )
    return members


def _named(table: pd.DataFrame, name: Hashable, origin: str) -> Hashable:
    if (found := find_column(table.columns, name)) is None:
        raise KstackError(f"{origin} has no column {name!r}. {suggest(name, table.columns)}")
    return found


def _folds(column: pd.Series) -> PackedFolds | None:
    codes, names = pd.factorize(column.mask(column.isin([-1])))
    if not 1 < len(names) <= 100:
        return None
    return PackedFolds.of([np.where(codes == k, VALIDATION, TRAINING) for k in range(len(names))])


def _models(table: pd.DataFrame, origin: str, dataset: Dataset) -> dict[str, Array]:
    """Each model's predictions, by its name within the table."""
    target, wanted = dataset.targets[0], dataset.columns
    numeric = {
        name: values for name, one in table.items() if (values := as_numbers(one)) is not None
    }
    if target.on_positions and not numeric and len(dataset.targets) == 1:
        levels = {str(name): as_target(one, target) for name, one in table.items()}
        numeric = {name: values for name, values in levels.items() if values is not None}
    if (
        dataset.task != "regression"
        and len(dataset.targets) == 1
        and len(numeric) < max(2, len(wanted))
    ):
        # Perhaps labels, and not probabilities.
        for name, one in table.items():
            if len(numeric.keys() - {name}) == 0 and (codes := as_target(one, target)) is not None:
                picks = np.where(
                    np.isnan(codes)[:, None],
                    np.nan,
                    codes[:, None] == np.arange(len(target.labels)),
                )
                return {str(name): picks if wanted else picks[:, 1]}
    for name, one in table.drop(columns=list(numeric)).items():
        stray = one[pd.to_numeric(one, errors="coerce").isna()].dropna()
        if len(stray) < one.count() / 10:
            raise KstackError(
                f"The column {name!r} of {origin} holds numbers, but also text "
                f"({some(stray.unique(), 3)}). Mend those cells, or pick others with column=."
            )
    names = list(numeric)
    if dataset.task == "binary" and not wanted and len(names) == 2:
        total = numeric[names[0]] + numeric[names[1]]
        if np.nanmax(np.abs(total - 1), initial=0) < 1e-3:
            names = _by_class(names, target)[1:]
    if (
        dataset.task == "regression"
        and target.classes is not None
        and len(names) == len(target.labels)
    ):
        shares = np.column_stack([numeric[name] for name in _by_class(names, target)])
        if np.nanmax(np.abs(shares.sum(axis=1) - 1), initial=0) < 1e-3:
            return {"": shares @ target.values}  # Probabilities of ordered labels.
    if dataset.task == "multiclass" and len(names) == len(wanted):
        return {"": np.column_stack([numeric[name] for name in _by_class(names, target)])}
    groups = _groups(names, wanted) if wanted else {str(name): [name] for name in names}
    if not groups:
        need = f"a column for each of {some(wanted)}" if wanted else "a column of numbers"
        raise KstackError(
            f"{origin} has the columns {some(list(table.columns), 10) or 'of ids only'}, and "
            f"predictions need {need}. Name them with column=."
        )
    return {
        key: np.column_stack([numeric[name] for name in own]) if wanted else numeric[own[0]]
        for key, own in groups.items()
    }


def _by_class(names: Sequence[Any], target: Target) -> list[Any]:
    """The column of each class. Unless they are named, they are in scikit-learn's sorted order."""
    by_name = class_columns(names, list(target.labels))
    return by_name or [names[position] for position in np.argsort(target.sorted_order)]


def _groups(names: Sequence[Any], wanted: Sequence[str]) -> dict[str, list[Any]]:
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


def _test_halves(
    models: dict[str, Array], columns: list[Any], test: Sheet, dataset: Dataset
) -> dict[str, Array | None]:
    table = test.table.dropna(axis=1, how="all")
    table = table[columns] if set(columns) <= set(table) else without_extras(table, dataset)
    if (
        len(models) == 1
        and (answer := find_column(table.columns, dataset.targets[0].name)) is not None
        and not dataset.columns
    ):
        table = table[[answer]]  # It was written as a submission.
    halves = _models(table, test.origin, dataset)
    if len(models) == len(halves) == 1:
        return {next(iter(models)): next(iter(halves.values()))}
    # "oof_lgbm" goes with "test_lgbm", where that leaves no doubt.
    bare, own = ([model_name(key) for key in keys] for keys in (halves, models))
    by_name = {
        name: halves[key]
        for key, name in zip(halves, bare, strict=True)
        if bare.count(name) == own.count(name) == 1
    }
    found = {key: halves.get(key, by_name.get(model_name(key))) for key in models}
    lost = [key for key, values in found.items() if values is None]
    if len(lost) == len(found) or any(map(is_oof, lost)) > any(map(is_oof, found.keys() - lost)):
        raise KstackError(
            f"{test.origin} has the columns {some(halves)}, and its out-of-fold half "
            f"{some(models)}. Name them alike, or pick one with column=."
        )
    return {key: values for key, values in found.items() if values is not None}
