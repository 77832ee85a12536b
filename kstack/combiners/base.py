"""The combiner interface, and the list of predictions that every combiner works on.

Used alone, a combiner is a scikit-learn estimator with `Combiner.fit` and `Combiner.predict`.
In a stack, `Combiner.for_level` sets up a copy, and each fold calls `Combiner.fit_arrays` and
`Combiner.predict_arrays`. Both ways end in a subclass's `Combiner.learn` and `Combiner.combine`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from kstack._typing import Array, Kind, Rows, Table
from kstack.data.target import Target, make_target
from kstack.data.validation import check_weights
from kstack.exceptions import KstackError
from kstack.messages import count, some
from kstack.scoring.kinds import to_log
from kstack.scoring.metrics import Scoring

#: A block of about this many numbers stays in the processor's cache while it is worked on.
_BLOCK_SIZE = 500_000
#: Above this many numbers, the size of a working copy matters more than its last digits.
_MAX_FLOAT64_SIZE = 2_000_000

#: Some consecutive rows, and an array of members (or features) by those rows.
Block: TypeAlias = tuple[slice, Array]


class CombinerNotFittedError(KstackError, NotFittedError):  # type: ignore[misc]
    """Raised by ``predict`` before ``fit``. Either library's exception catches it."""


@dataclass(frozen=True)
class MemberArrays:
    """One array for each member, all of one shape, and the rows of them to use."""

    arrays: Sequence[Array]
    rows: Rows | None = None
    #: The members to read on the log1p scale.
    log: Collection[int] = ()
    #: What the metric reads of each row, such as its query.
    metric_data: Table | None = None

    @classmethod
    def of(cls, members: Sequence[ArrayLike]) -> "MemberArrays":
        """Check what the user passed to a combiner."""
        is_table = isinstance(members, np.ndarray | Mapping) or hasattr(members, "columns")
        if is_table or not len(members):
            raise KstackError(
                "A combiner takes a list with one array for each member. For a matrix with a "
                "column for each member, pass list(matrix.T)."
            )
        arrays = _aligned_arrays(members)
        arrays = [array[:, 0] if array.shape[1:] == (1,) else array for array in arrays]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise KstackError(f"The members' predictions differ in shape: {some(shapes)}.")
        not_finite = [
            number
            for number, array in enumerate(arrays)
            if array.dtype.kind == "f" and not np.isfinite(array).all()
        ]
        if not_finite:
            raise KstackError(
                f"Members {some(not_finite)} hold NaN or infinity. Leave those rows out."
            )
        return cls(arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one member."""
        first = self.arrays[0]
        return (len(first if self.rows is None else self.rows), *first.shape[1:])

    @property
    def dtype(self) -> type[np.floating]:
        """The type for a working copy: float32 if it is large."""
        return np.float32 if len(self) * np.prod(self.shape) > _MAX_FLOAT64_SIZE else np.float64

    @property
    def names(self) -> list[str]:
        """What messages call the members outside a stack, where they have no names."""
        return [f"member {number}" for number in range(len(self))]

    def member(self, number: int, part: slice = slice(None)) -> Array:
        """One member's predictions."""
        array = self.arrays[number]
        values = array[part] if self.rows is None else array.take(self.rows[part], axis=0)
        return to_log(values) if number in self.log else values

    def take(self, rows: Rows) -> "MemberArrays":
        """Some of the rows, without copying them."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def blocks(
        self, dtype: type[np.floating] = np.float64, minus: Array | None = None
    ) -> Iterator[Block]:
        """The rows in blocks. Each block is a new array, which the caller may change.

        ``minus`` is subtracted from each member before it is rounded to ``dtype``.
        """
        n_rows, *columns = self.shape
        step = max(2048, _BLOCK_SIZE // (len(self) * int(np.prod(columns))))
        for start in range(0, n_rows, step):
            part = slice(start, min(start + step, n_rows))
            block: Array = np.empty((len(self), part.stop - start, *columns), dtype)
            for number in range(len(self)):
                values = self.member(number, part)
                if minus is None:
                    block[number] = values
                else:
                    np.subtract(values, minus[part], out=block[number], casting="same_kind")
            yield part, block

    def weighted_sum(self, weights: Array) -> Array:
        """The sum of the members times their weights. Those of weight zero are not read."""
        total = np.zeros(self.shape)
        for number in np.flatnonzero(weights):
            total += weights[number] * self.member(int(number))
        return total


@dataclass(frozen=True)
class CombinerContext:
    """What a combiner knows about the target and the members, apart from their values."""

    #: Its ``y`` is empty, since each fit is given the target of its training rows.
    target: Target
    kinds: Sequence[Kind]
    thresholds: Sequence[float]
    #: Whether members are combined on the log1p scale.
    log: bool = False


class Combiner(BaseEstimator, ABC):  # type: ignore[misc]
    """An estimator whose input is a list with one array of predictions for each member."""

    weights_: Array
    context_: CombinerContext

    def fit(
        self,
        members: Sequence[ArrayLike],
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn how to combine the members.

        Parameters
        ----------
        members : list of array-like
            One array of predictions for each member. For classes, it holds the positive class's
            probability, or a column for each class in sorted order. Values outside 0 to 1 are
            taken for margins.
        y : array-like of shape (n_rows,), optional
            The target. `Average` can do without it.
        sample_weight : array-like of shape (n_rows,), optional

        Returns
        -------
        self
        """
        self._reset()
        arrays = MemberArrays.of(members)
        for name, values in (("y", y), ("sample_weight", sample_weight)):
            if values is not None and np.shape(values) != arrays.shape[:1]:
                raise KstackError(
                    f"{name} has shape {np.shape(values)}, and the members have "
                    f"{count(arrays.shape[0], 'row')}."
                )
        target = self._read_target(arrays, y)
        kinds = [_infer_kind(array, target) for array in arrays.arrays]
        thresholds = [0.0 if kind == "margin" else 0.5 for kind in kinds]
        context = CombinerContext(replace(target, y=target.y[:0]), kinds, thresholds)
        self._prepare(context, arrays.names, None)
        if isinstance(sample_weight, pd.Series):
            sample_weight = check_weights(sample_weight)
        elif sample_weight is not None:
            sample_weight = check_weights(pd.Series(np.asarray(sample_weight)))
        self.fit_arrays(arrays, target.y, sample_weight)
        self.row_shape_ = arrays.shape[1:]
        return self

    def predict(self, members: Sequence[ArrayLike]) -> Array:
        """Combine the members' predictions.

        Parameters
        ----------
        members : list of array-like
            One array for each member, in the same order and form as for `fit`.

        Returns
        -------
        ndarray
            Of the same shape as one member.
        """
        arrays = MemberArrays.of(members)
        if not (self.__sklearn_is_fitted__() and hasattr(self, "context_")):
            raise CombinerNotFittedError(f"Call fit before predict on this {type(self).__name__}.")
        if (len(arrays), arrays.shape[1:]) != (len(self.weights_), self.row_shape_):
            raise KstackError(
                f"It was fitted on {len(self.weights_)} members with rows of shape "
                f"{self.row_shape_}, not on {len(arrays)} with rows of shape {arrays.shape[1:]}."
            )
        return self.predict_arrays(arrays)

    def __sklearn_is_fitted__(self) -> bool:
        # It is set last, so a fit that failed halfway does not count.
        return hasattr(self, "row_shape_")

    # What a stack calls.

    def for_level(self, context: CombinerContext, names: Sequence[str], metric: Scoring) -> Self:
        """An unfitted copy that is set up for a level. Its attributes make up the cache key."""
        combiner = copy.copy(self)
        combiner._reset()
        combiner._prepare(context, names, metric)
        return combiner

    def fit_arrays(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> None:
        """Fit on input that has been checked, with classes as codes."""
        self.learn(self._scaled(members), np.log1p(y) if self.context_.log else y, sample_weight)

    def predict_arrays(self, members: MemberArrays) -> Array:
        """Predict from input that has been checked."""
        combined = self.combine(self._scaled(members))
        return np.expm1(combined) if self.context_.log else combined

    def version_names(self) -> list[str]:
        """The entries of `kstack.members.base.VERSIONS` that its fits depend on."""
        return ["combiners"]

    def metric_to_fit(self) -> Scoring | None:
        """The metric that `learn` calls, if it calls one."""
        return None

    def output(self) -> tuple[Kind, float]:
        """The kind and threshold of what it predicts."""
        kind: Kind = "value" if self.context_.target.task == "regression" else "probability"
        return kind, 0.5

    # What a subclass provides.

    @abstractmethod
    def learn(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> None:
        """Set ``weights_``, and whatever else `combine` needs."""

    @abstractmethod
    def combine(self, members: MemberArrays) -> Array:
        """The combined predictions."""

    def _check_params(self) -> None:
        """Refuse bad parameters: in the constructor, and again at fit, after any `set_params`."""

    def _prepare(
        self, context: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        """Take the context, and refuse members that cannot be combined.

        ``metric`` is the stack's, or None outside a stack.
        """
        self.context_ = context

    def _read_target(
        self, members: MemberArrays, y: ArrayLike | None, metric: Scoring | None = None
    ) -> Target:
        """The target outside a stack. Without a metric, the members' shape tells the task."""
        if y is None:
            raise KstackError(f"{type(self).__name__} learns from the target, so fit needs y.")
        if isinstance(y, pd.Series | pd.Index | pd.Categorical) and y.dtype == "category":
            column = pd.Series(y, name="y")
        else:
            column = pd.Series(np.asarray(y), name="y")
        if len(members.shape) == 2:
            task = "multiclass" if column.nunique() > 2 else None
            target = make_target(column, task, metric.tasks if metric and task else ("binary",))
        elif metric is not None:
            target = make_target(column, None, metric.tasks)
        else:
            # The first rows settle it for most regression targets.
            binary = column[:100].nunique() <= 2 and column.nunique() == 2
            target = make_target(column, None, ("binary",) if binary else ("regression",))
        expected = (target.n_outputs,) if target.task == "multiclass" else ()
        if members.shape[1:] != expected:
            need = f"{expected[0]} columns" if expected else "one number a row (the positive class)"
            raise KstackError(f"Each member has shape {members.shape}, and y calls for {need}.")
        return target

    def _scaled(self, members: MemberArrays) -> MemberArrays:
        """The members, with any values to be read on the scale where they are combined."""
        if not self.context_.log:
            return members
        kinds = self.context_.kinds
        return replace(members, log={k for k, kind in enumerate(kinds) if kind == "value"})

    def _reset(self) -> None:
        """Get ready for a new fit: check the parameters, and drop the fitted attributes."""
        self._check_params()
        for name in list(vars(self)):
            if name.endswith("_"):
                delattr(self, name)


def covariance(blocks: Iterable[Block], sample_weight: Array | None) -> tuple[Array, Array]:
    """Each member's weighted mean, and the sums of products about those means."""
    sums: Array = np.zeros(())
    products: Array = np.zeros(())
    total_weight, origin = 0.0, np.empty(0)
    for part, block in blocks:
        flat = block.reshape(len(block), -1)
        # Members often correlate above 0.99, so products about zero would lose their differences.
        if part.start == 0:
            origin = flat.mean(axis=1)
        flat -= origin[:, None]
        if sample_weight is None:
            cell_weights = np.ones(flat.shape[1])
        else:
            cell_weights = np.repeat(sample_weight[part], block[0, 0].size)
        total_weight += cell_weights.sum()
        sums = sums + flat @ cell_weights
        if sample_weight is not None:
            flat *= np.sqrt(cell_weights)
        products = products + flat @ flat.T
    return origin + sums / total_weight, products - np.outer(sums, sums) / total_weight


def covariance_with_target(
    members: MemberArrays, y: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    """`covariance` of 1-D members and the target, which comes last."""
    blocks = ((part, np.vstack([block, y[part]])) for part, block in members.blocks())
    return covariance(blocks, sample_weight)


def _aligned_arrays(members: Sequence[ArrayLike]) -> list[Array]:
    """The members as arrays. Frames with the same column names get the first one's order."""
    arrays = []
    order: list[object] = []
    for member in members:
        array, columns = np.asarray(member), list(getattr(member, "columns", ()))
        if len(columns) > 1 and not order:
            order = columns
        elif columns != order and set(columns) == set(order):
            array = array[:, [columns.index(name) for name in order]]
        arrays.append(array)
    return arrays


def _infer_kind(predictions: Array, target: Target) -> Kind:
    if target.task == "regression":
        return "value"
    return "probability" if 0 <= predictions.min() <= predictions.max() <= 1 else "margin"
