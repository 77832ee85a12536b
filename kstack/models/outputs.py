"""From what an estimator returns to predictions with a column for each of the target's classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kstack.messages import KstackError, some
from kstack.models.anatomy import role_of
from kstack.problem.target import Target
from kstack.problem.types import Array, Kind, Rows

METHODS = ("predict_proba", "decision_function", "predict")


@dataclass(frozen=True)
class Lesson:
    """How an estimator is shown the target, and so how its answers are read."""

    target: Target
    #: The estimator's method that predicts.
    method: str
    #: Whether it learns classes rather than values.
    classifies: bool

    @classmethod
    def of(cls, estimator: Any, target: Target) -> "Lesson":
        role = role_of(estimator)
        classifies = role == "classifier" or (role != "regressor" and target.task != "regression")
        # A wrapper may not know which of its class's methods it has until it is fitted.
        owners, names = (estimator, type(estimator)), METHODS[0 if classifies else 2 :]
        methods = [name for owner in owners for name in names if hasattr(owner, name)]
        if not methods:
            raise KstackError(
                f"{type(estimator).__name__} cannot predict. End the member with an estimator "
                f"that has one of {some(METHODS)}."
            )
        return cls(target, methods[0], classifies)

    def expected_kind(self) -> Kind:
        """The kind of its predictions, unless its answers show otherwise."""
        if self.target.task == "regression":
            return "value"
        if self.method == "decision_function" or not self.classifies:
            return "margin"
        return "probability" if self.method == "predict_proba" else "label"

    def constant(self, y: float) -> tuple[Array, Kind, float]:
        """A row of predictions, their kind and their threshold, where the target is all ``y``."""
        kind = self.expected_kind()
        if self.target.task == "regression" or not self.classifies:
            return np.array([y], np.float64), kind, 0.5
        row = np.eye(len(self.target.labels))[[int(y)]]
        row = 2 * row - 1 if kind == "margin" else row
        row = row[:, 1] if self.target.task == "binary" else row
        return row, kind, 0.0 if kind == "margin" else 0.5

    def read(self, answer: Any, taught: Array, codes: Rows) -> tuple[Array, Kind, float]:
        """Predictions, their kind and their threshold.

        ``taught`` is the estimator's classes in its own order, and ``codes`` their positions
        among the target's classes.
        """
        raw = np.asarray(answer)
        raw = raw[:, 0] if raw.ndim == 2 and raw.shape[1] == 1 else raw
        if not self.classifies:
            if raw.ndim != 1:
                raise KstackError(f"It predicts shape {raw.shape}, not one number for each row.")
            return _floats(raw), "value" if self.target.task == "regression" else "margin", 0.5
        binary = self.target.task == "binary"
        if self.method == "predict" and binary and raw.dtype.kind == "f":
            # An untagged object that answers in floats: a score on the scale of the labels.
            middle = float(np.mean(taught)) if taught.dtype.kind in "iu" else 0.5
            descending = codes[taught.argmax()] < codes[taught.argmin()]
            return 2 * middle - _floats(raw) if descending else _floats(raw), "margin", middle
        table, kind = self._by_class(raw, taught, codes)
        if self.target.task == "regression":
            chosen = np.eye(table.shape[1])[table.argmax(axis=1)] if kind == "margin" else table
            return chosen @ self.target.values, "value", 0.5
        return table[:, 1] if binary else table, kind, 0.0 if kind == "margin" else 0.5

    def _by_class(self, raw: Array, taught: Array, codes: Rows) -> tuple[Array, Kind]:
        kind: Kind
        if self.method == "predict":
            positions = pd.Index(taught).get_indexer(pd.Index(raw))
            if (positions < 0).any():
                raise KstackError(
                    f"It predicts {some(raw[positions < 0], 3)}, which are not among the labels."
                )
            raw, kind = np.eye(len(taught))[positions], "label"
        else:
            raw = _floats(raw)
            # With a custom objective, a booster's predict_proba returns raw scores.
            bounded = self.method == "predict_proba" and ((raw > -1e-6) & (raw < 1 + 1e-6)).all()
            kind = "probability" if bounded else "margin"
            if raw.ndim == 1 and len(taught) > 1:
                raw = np.column_stack([1 - raw if bounded else -raw, raw])
        raw = raw.reshape(len(raw), -1)
        if raw.shape[1] != len(taught):
            raise KstackError(
                f"Its {self.method} gives {raw.shape[1]} columns for {len(taught)} classes. "
                "It must give one for each class."
            )
        # A class that the fold lacks has no probability, and a margin below all the others.
        table = np.zeros((len(raw), len(self.target.labels)), raw.dtype)
        if kind == "margin":
            table += raw.min(axis=1, keepdims=True) - 1
        table[:, codes] = raw
        return table, kind


def _floats(raw: Array) -> Array:
    values = raw if raw.dtype == np.float32 else raw.astype(np.float64)
    if not np.isfinite(values).all():
        raise KstackError(
            f"{np.mean(~np.isfinite(values)):.0%} of its predictions are NaN or infinite. "
            "Check its features and parameters."
        )
    return values
