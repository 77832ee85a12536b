"""Type aliases that all of kstack shares."""

import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray


class SupportsShape(Protocol):
    """A table of any library."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    @property
    def split(self) -> Callable[..., Iterable["Split"]]: ...


class Estimator(Protocol):
    """Anything with a ``fit`` method. It also needs a method that predicts."""

    @property
    def fit(self) -> Callable[..., object]: ...


Array: TypeAlias = NDArray[Any]
#: Row positions, or other integer codes with one for each row.
Rows: TypeAlias = NDArray[np.intp]
#: The training rows and the validation rows.
Split: TypeAlias = tuple[Rows, Rows]
FilePath: TypeAlias = str | os.PathLike[str]

#: A DataFrame, a 2-D array or a CSR matrix. SciPy ships no types to put in a union.
Table: TypeAlias = Any

#: An option such as ``groups=``: the name of a column, or a value for each row.
ColumnOption: TypeAlias = Hashable | ArrayLike

#: What `Stack` takes as a table: a path, a pandas, Polars or Arrow table, an array or a matrix.
TableLike: TypeAlias = FilePath | ArrayLike | SupportsShape
#: What ``cv=`` takes: a number, a splitter, splits, a fold column's name or values, or a file.
CrossValidation: TypeAlias = int | Splitter | Iterable[object] | FilePath

#: Numbers about one fit, such as its best round or a combiner's weights. It is stored as JSON.
FitInfo: TypeAlias = dict[str, Any]

TaskType: TypeAlias = Literal["binary", "multiclass", "regression"]
#: What the numbers of a prediction are.
Kind: TypeAlias = Literal["probability", "margin", "rank", "label", "value"]
#: The function that turns a model's predictions into the margins that it adds up.
Link: TypeAlias = Literal["identity", "log", "logit"]
#: How text and categories reach a member.
Encoding: TypeAlias = Literal["category", "ordinal", "onehot", "none"]
#: What a metric scores. "order" is any score that ranks rows; "top" is the K likeliest classes.
Need: TypeAlias = Literal["probability", "order", "top", "label", "value"]


class Subset(NamedTuple):
    """Some rows of a table, with their target and whatever else a fit needs for each row."""

    X: Table
    y: Array
    weights: Array | None
    #: The predictions that the fit adds to.
    offset: Array | None = None
    groups: Rows | None = None
    meta: Table | None = None


class Batch(NamedTuple):
    """Some rows to predict."""

    X: Table
    offset: Array | None = None
    meta: Table | None = None
