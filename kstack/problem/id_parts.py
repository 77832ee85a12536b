"""What an id says beyond naming its row: a date, or parts like the store in ``S12_2024-01-05``."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kstack.problem.column_types import ColumnTypes, Dates, Numbers
from kstack.problem.ids import as_text

_SEPARATORS = "_|/:- ."
_MOST_PARTS = 7


@dataclass(frozen=True, eq=False)
class IdParts:
    """How to make columns from ids. A member sees them only if its ``features`` name them."""

    names: Sequence[Hashable]
    #: None where the whole id is a date.
    separator: str | None
    types: ColumnTypes

    @classmethod
    def find(
        cls,
        ids: pd.Index,
        test_ids: pd.Index | None,
        options: ColumnTypes,
        taken: Collection[Hashable],
    ) -> "IdParts | None":
        """The parts that all ids have, if any. They are not given names that are ``taken``."""
        if ids.name is None or ids.name in options.keep_raw or ids.dtype.kind in "iu":
            return None
        train = _some(ids)
        test = train[:0] if test_ids is None else _some(test_ids)
        whole = cls([ids.name], None, options)._with_types(train, test)
        if isinstance(whole.types.columns.get(ids.name), Dates):
            return whole
        both = train.append(test)
        for separator in _SEPARATORS:
            counts = both.str.count(f"[{separator}]")
            if counts.min() == counts.max() and 0 < counts.max() < _MOST_PARTS:
                names = [f"{ids.name}_{k}" for k in range(counts.max() + 1)]
                while not set(names).isdisjoint(taken):
                    names = [f"{name}_" for name in names]
                return cls(names, separator, options)._with_types(train, test)
        return None

    def table(self, ids: pd.Index) -> pd.DataFrame:
        """A column for each part."""
        return self.types.convert(self._split(ids), "The id column")

    def _split(self, ids: pd.Index) -> pd.DataFrame:
        texts = as_text(ids)
        if self.separator is None:
            return pd.DataFrame({self.names[0]: texts.to_numpy(object)})
        # Padded, so that an id with too few parts has empty ones.
        padded = pa.array(texts + self.separator * len(self.names), pa.string())
        parts = pc.split_pattern(padded, self.separator, max_splits=len(self.names))
        return pd.DataFrame(
            {name: pc.list_element(parts, k).to_pandas() for k, name in enumerate(self.names)}
        )

    def _with_types(self, ids: pd.Index, test_ids: pd.Index) -> "IdParts":
        train, test = self._split(ids), self._split(test_ids)
        found = self.types.inferred(train, dict(test.items())).columns
        columns: dict[Hashable, Dates | Numbers] = {}
        for name in self.names:
            if isinstance(dates := found.get(name), Dates):
                columns[name] = dates
            elif all(
                part[name].astype(str).str.fullmatch(r"\d{1,15}").all() for part in (train, test)
            ):
                columns[name] = Numbers()
        return replace(self, types=replace(self.types, columns=columns))


def _some(ids: pd.Index) -> pd.Index:
    return as_text(ids[:: 1 + len(ids) // 2000])
