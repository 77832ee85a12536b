"""The join by id that imports and submissions share."""

import numpy as np
import pandas as pd
import pytest

from kstack.data.ids import check_ids
from kstack.io.alignment import RowIds, id_texts, join_by_id


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint16", "Int64", str])
@pytest.mark.parametrize(
    "file_ids", [["9", "7", "5", "9"], ["9", "007", "8"], ["x", "7"], ["-1", "8", "70000"]]
)
def test_a_join_finds_what_a_plain_loop_does(dtype, file_ids):
    texts = ["8", "7", "9"]
    ids = check_ids(pd.Index([8, 7, 9]).astype(dtype), "The table")
    values = np.arange(len(file_ids), dtype=float)
    last_value = dict(zip(file_ids, values, strict=True))
    for join in (
        join_by_id(pd.Index(file_ids), ids),
        RowIds(ids, "test").join(id_texts(file_ids)),
    ):
        assert join.rows.tolist() == [texts.index(id) if id in texts else -1 for id in file_ids]
        assert list(map(str, join.unknown)) == [id for id in file_ids if id not in texts]
        assert list(map(str, join.missing)) == [id for id in texts if id not in file_ids]
        assert list(map(str, join.repeated)) == [id for id in texts if file_ids.count(id) > 1]
        expected = [last_value.get(id, np.nan) for id in texts]
        np.testing.assert_array_equal(join.reorder(values), expected)
