"""Fitting a skorch network, which takes only arrays of the dtypes that torch works in."""

import numpy as np
import pandas as pd
from scipy import sparse

from kstack._typing import Array, Subset, Table
from kstack.members.estimator import EstimatorWrapper
from kstack.members.introspection import imported_classes


class SkorchWrapper(EstimatorWrapper):
    """Gives the network a float32 matrix, and all the target's classes numbered from 0."""

    def _fit_arguments(self, train: Subset) -> tuple[Table, Array]:
        X, y = _as_float32(train.X), train.y
        if not self.response.classifies:
            return X, y.reshape(len(y), -1).astype(np.float32)
        is_binary = isinstance(self.last, imported_classes(["skorch.NeuralNetBinaryClassifier"]))
        return X, y.astype(np.float32 if is_binary or y.ndim == 2 else np.int64)

    def _encode_labels(self, y: Array) -> Array:
        # The network has an output for each class, whether or not the fold has that class.
        self.classes = self.codes = np.arange(len(self.target.labels))
        return self.target.codes(y)

    def _read_classes(self) -> None:
        return

    def _transform(self, X: Table) -> Table:
        return _as_float32(super()._transform(X))


def _as_float32(X: Table) -> Table:
    """A frame or a matrix of floats in float32. Whatever else a pipeline makes stays as it is."""
    if isinstance(X, pd.DataFrame):
        return X.to_numpy(np.float32)
    is_matrix = isinstance(X, np.ndarray) or sparse.issparse(X)
    return X.astype(np.float32, copy=False) if is_matrix and X.dtype.kind == "f" else X
