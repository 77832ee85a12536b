"""What all combiners share: they work alone on a list of arrays, and as a member of a level."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from kstack._typing import Array, Kind, Rows
from kstack.data.target import Target, make_target
from kstack.data.validation import check_weights
from kstack.exceptions import KstackError
from kstack.messages import count, some
from kstack.scoring.kinds import to_log
from kstack.scoring.metrics import Scoring

#: A block of about this many numbers stays in the processor's cache while it is worked on.
_BLOCK = 500_000


@dataclass(frozen=True)
class MemberArrays:
    """One array for each member, all of one shape, and the rows of them to use."""

    arrays: Sequence[Array]
    rows: Rows | None = None
    #: Whether to read them on the log1p scale.
    log: bool = False

    @classmethod
    def of(cls, members: Sequence[Any]) -> "MemberArrays":
        """Check what the user passed to a combiner."""
        if (
            isinstance(members, np.ndarray | Mapping)
            or hasattr(members, "columns")
            or not len(members)
        ):
            raise KstackError(
                "A combiner takes a list with one array for each member. For a matrix with a "
                "column for each member, pass list(matrix.T)."
            )
        if names := [list(m.columns) for m in members if hasattr(m, "columns") and m.shape[1] > 1]:
            members = [
                m[names[0]] if set(getattr(m, "columns", ())) == set(names[0]) else m
                for m in members
            ]
        arrays = [np.asarray(member) for member in members]
        arrays = [array[:, 0] if array.shape[1:] == (1,) else array for array in arrays]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise KstackError(f"The members' predictions differ in shape: {some(shapes)}.")
        gaps = [k for k, a in enumerate(arrays) if a.dtype.kind == "f" and not np.isfinite(a).all()]
        if gaps:
            raise KstackError(f"Members {some(gaps)} hold NaN or infinity. Leave those rows out.")
        return cls(arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one member."""
        first = self.arrays[0]
        return (len(first if self.rows is None else self.rows), *first.shape[1:])

    @property
    def dtype(self) -> Any:
        """The type for a working copy: float32 where its size matters more than its last digits."""
        return np.float32 if len(self) * np.prod(self.shape) > 2_000_000 else np.float64

    def member(self, number: int, part: slice = slice(None)) -> Array:
        """One member's predictions."""
        array = self.arrays[number]
        values = array[part] if self.rows is None else array.take(self.rows[part], axis=0)
        return to_log(values) if self.log else values

    def only(self, rows: Rows) -> "MemberArrays":
        """Some of the rows."""
        return MemberArrays(self.arrays, rows if self.rows is None else self.rows[rows], self.log)

    def blocks(
        self, dtype: Any = np.float64, less: Array | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Each run of rows, with a members-by-rows array of it that is the caller's to change.

        ``less`` is subtracted from each member before it is rounded to ``dtype``.
        """
        n_rows, *columns = self.shape
        step = max(2048, _BLOCK // (len(self) * int(np.prod(columns))))
        for start in range(0, n_rows, step):
            part = slice(start, min(start + step, n_rows))
            block = np.empty((len(self), part.stop - start, *columns), dtype)
            for number in range(len(self)):
                if less is None:
                    block[number] = self.member(number, part)
                else:
                    np.subtract(
                        self.member(number, part), less[part], block[number], casting="same_kind"
                    )
            yield part, block

    def weighted_sum(self, weights: Array) -> Array:
        total = np.zeros(self.shape)
        for number in np.flatnonzero(weights):
            total += weights[number] * self.member(int(number))
        return total


def covariance(blocks: Iterator[tuple[slice, Array]], weights: Array | None) -> tuple[Array, Array]:
    """The weighted mean of each row of some blocks, and the sums of products about the means."""
    sums: Any = 0.0
    products: Any = 0.0
    total, origin = 0.0, np.empty(0)
    for part, block in blocks:
        flat = block.reshape(len(block), -1)
        # Members often correlate above 0.99, so products about zero would lose their differences.
        origin = origin if part.start else flat.mean(axis=1)
        flat -= origin[:, None]
        own = (
            np.ones(flat.shape[1])
            if weights is None
            else np.repeat(weights[part], block[0, 0].size)
        )
        total, sums = total + own.sum(), sums + flat @ own
        if weights is not None:
            flat *= np.sqrt(own)
        products = products + flat @ flat.T
    return np.asarray(origin + sums / total), np.asarray(products - np.outer(sums, sums) / total)


Weights = Sequence[float] | Mapping[str, float] | None


@dataclass(frozen=True)
class CombinerContext:
    """What a combiner knows apart from the numbers."""

    #: Its ``y`` is empty: a fit is given its own rows.
    target: Target
    kinds: Sequence[Kind]
    thresholds: Sequence[float]
    #: Whether members are combined on the log1p scale.
    log: bool = False


class Combiner(ABC):
    """A member that takes the predictions below it as a list of arrays."""

    weights_: Array
    setting: CombinerContext

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        given = {name: getattr(self, name) for name in defaults}
        shown = [f"{k}={v!r}" for k, v in given.items() if repr(v) != repr(defaults[k].default)]
        return f"{type(self).__name__}({', '.join(shown)})"

    def fit(self, members: Sequence[Any], y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one array of predictions for each member.

        For classes, an array holds the positive class's probability, or a column for each class
        in sorted order. Values outside 0 to 1 are taken for margins.
        """
        panel = MemberArrays.of(members)
        for name, values in (("y", y), ("sample_weight", sample_weight)):
            if values is not None and np.shape(values) != panel.shape[:1]:
                raise KstackError(
                    f"{name} has shape {np.shape(values)}, and the members have "
                    f"{count(panel.shape[0], 'row')}."
                )
        target = self.read_target(panel, y)
        regression = target.task == "regression"
        kinds: list[Kind] = [
            "value"
            if regression
            else "probability"
            if 0 <= one.min() <= one.max() <= 1
            else "margin"
            for one in panel.arrays
        ]
        thresholds = [0.0 if kind == "margin" else 0.5 for kind in kinds]
        setting = CombinerContext(replace(target, y=target.y[:0]), kinds, thresholds)
        self.prepare(setting, [f"member {k}" for k in range(len(panel))], None)
        weights = None if sample_weight is None else check_weights(pd.Series(sample_weight))
        self.fit_panel(panel, target.y, weights)
        self.columns_ = panel.shape[1:]
        return self

    def predict(self, members: Sequence[Any]) -> Array:
        """Combine one array of predictions for each member."""
        panel = MemberArrays.of(members)
        if not hasattr(self, "weights_"):
            raise KstackError(f"Call fit before predict on this {type(self).__name__}.")
        if (len(panel), panel.shape[1:]) != (len(self.weights_), self.columns_):
            raise KstackError(
                f"It was fitted on {len(self.weights_)} members with rows of shape "
                f"{self.columns_}, not on {len(panel)} with rows of shape {panel.shape[1:]}."
            )
        return self.predict_panel(panel)

    def read_target(self, panel: MemberArrays, y: Any, metric: Scoring | None = None) -> Target:
        """The target when used alone. Without a metric, the members' shape says what it is."""
        if y is None:
            raise KstackError(f"{type(self).__name__} learns from the target, so fit needs y.")
        categorical = isinstance(getattr(y, "dtype", None), pd.CategoricalDtype)
        column = pd.Series(y if categorical else np.asarray(y), name="y")
        if len(panel.shape) == 2:
            task = "multiclass" if column.nunique() > 2 else None
            target = make_target(column, task, metric.tasks if metric and task else ("binary",))
        elif metric is not None:
            target = make_target(column, None, metric.tasks)
        else:
            binary = column[:100].nunique() <= 2 and column.nunique() == 2
            target = make_target(column, None, ("binary",) if binary else ("regression",))
        expected = (len(target.labels),) if target.task == "multiclass" else ()
        if panel.shape[1:] != expected:
            need = f"{expected[0]} columns" if expected else "one number a row (the positive class)"
            raise KstackError(f"Each member has shape {panel.shape}, and y calls for {need}.")
        return target

    def bound(self, setting: CombinerContext, names: Sequence[str], metric: Scoring) -> Self:
        """An unfitted copy that is set up for a level."""
        made = copy.copy(self)
        for name in [name for name in vars(made) if name.endswith("_")]:
            delattr(made, name)
        made.prepare(setting, names, metric)
        return made

    def prepare(
        self, setting: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        """Take the setting and the stack's metric, and refuse members that cannot be combined."""
        self.setting = setting

    def fit_panel(self, panel: MemberArrays, y: Array, weights: Array | None) -> None:
        log = self.setting.log
        self.learn(replace(panel, log=log), np.log1p(y) if log else y, weights)

    def predict_panel(self, panel: MemberArrays) -> Array:
        combined = self.combine(replace(panel, log=self.setting.log))
        return np.expm1(combined) if self.setting.log else combined

    def numerics(self) -> list[str]:
        """The entries of `numerics.VERSIONS` that its fits depend on."""
        return ["combiners"]

    def output(self) -> tuple[Kind, float]:
        """The kind and threshold of what it predicts."""
        return "value" if self.setting.target.task == "regression" else "probability", 0.5

    @abstractmethod
    def learn(self, panel: MemberArrays, y: Array, weights: Array | None) -> None:
        """Set ``weights_``, and whatever else `combine` needs."""

    @abstractmethod
    def combine(self, panel: MemberArrays) -> Array:
        """The combined predictions."""


def shares_of(weights: Any, names: Sequence[str]) -> Array:
    """Weights that the user gave, in the order of ``names`` and summing to one."""
    if hasattr(weights, "keys"):
        if set(weights.keys()) != set(names):
            raise KstackError(
                f"Its weights are for {some(list(weights.keys()), 20)}, and the level sees "
                f"{some(names, 20)}. Give each of those a weight."
            )
        weights = [weights[name] for name in names]
    values = np.ones(len(names)) if weights is None else np.asarray(weights, float)
    if values.shape != (len(names),):
        raise KstackError(
            f"There are {count(values.size, 'weight')} for {count(len(names), 'member')}. "
            "Give one for each."
        )
    if not np.isfinite(values).all() or values.sum() <= 0:
        raise KstackError(f"Weights must be finite with a positive sum, not {some(values)}.")
    return np.asarray(values / values.sum())
