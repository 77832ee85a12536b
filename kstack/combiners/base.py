"""What all combiners share: they work alone on a list of arrays, and as a member of a level."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from kstack.combiners.panel import Panel
from kstack.messages import KstackError, count, some
from kstack.problem.intake import check_weights
from kstack.problem.metrics import Scoring
from kstack.problem.target import Target, make_target
from kstack.problem.types import Array, Kind

Weights = Sequence[float] | Mapping[str, float] | None


@dataclass(frozen=True)
class Setting:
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
    setting: Setting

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
        panel = Panel.of(members)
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
        setting = Setting(replace(target, y=target.y[:0]), kinds, thresholds)
        self.prepare(setting, [f"member {k}" for k in range(len(panel))], None)
        weights = None if sample_weight is None else check_weights(pd.Series(sample_weight))
        self.fit_panel(panel, target.y, weights)
        self.columns_ = panel.shape[1:]
        return self

    def predict(self, members: Sequence[Any]) -> Array:
        """Combine one array of predictions for each member."""
        panel = Panel.of(members)
        if not hasattr(self, "weights_"):
            raise KstackError(f"Call fit before predict on this {type(self).__name__}.")
        if (len(panel), panel.shape[1:]) != (len(self.weights_), self.columns_):
            raise KstackError(
                f"It was fitted on {len(self.weights_)} members with rows of shape "
                f"{self.columns_}, not on {len(panel)} with rows of shape {panel.shape[1:]}."
            )
        return self.predict_panel(panel)

    def read_target(self, panel: Panel, y: Any, metric: Scoring | None = None) -> Target:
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

    def bound(self, setting: Setting, names: Sequence[str], metric: Scoring) -> Self:
        """An unfitted copy that is set up for a level."""
        made = copy.copy(self)
        for name in [name for name in vars(made) if name.endswith("_")]:
            delattr(made, name)
        made.prepare(setting, names, metric)
        return made

    def prepare(self, setting: Setting, names: Sequence[str], metric: Scoring | None) -> None:
        """Take the setting and the stack's metric, and refuse members that cannot be combined."""
        self.setting = setting

    def fit_panel(self, panel: Panel, y: Array, weights: Array | None) -> None:
        log = self.setting.log
        self.learn(replace(panel, log=log), np.log1p(y) if log else y, weights)

    def predict_panel(self, panel: Panel) -> Array:
        combined = self.combine(replace(panel, log=self.setting.log))
        return np.expm1(combined) if self.setting.log else combined

    def numerics(self) -> list[str]:
        """The entries of `numerics.VERSIONS` that its fits depend on."""
        return ["combiners"]

    def output(self) -> tuple[Kind, float]:
        """The kind and threshold of what it predicts."""
        return "value" if self.setting.target.task == "regression" else "probability", 0.5

    @abstractmethod
    def learn(self, panel: Panel, y: Array, weights: Array | None) -> None:
        """Set ``weights_``, and whatever else `combine` needs."""

    @abstractmethod
    def combine(self, panel: Panel) -> Array:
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
