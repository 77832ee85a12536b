"""Names for the types that every layer passes around."""

import os
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = NDArray[np.intp]
Split: TypeAlias = tuple[Rows, Rows]
FilePath: TypeAlias = str | os.PathLike[str]

#: A DataFrame, a 2-D array or a CSR matrix. SciPy ships no types to put in a union.
Table: TypeAlias = Any

#: Numbers about one fit, such as its best round or a combiner's weights. It is stored as JSON.
FitInfo: TypeAlias = dict[str, Any]

TaskType: TypeAlias = Literal["binary", "multiclass", "regression"]
Kind: TypeAlias = Literal["probability", "margin", "rank", "label", "value"]
Need: TypeAlias = Literal["probability", "order", "top", "label", "value"]


class Subset(NamedTuple):
    """Some rows of a table, with their target and their weights."""

    X: Table
    y: Array
    weights: Array | None
