"""Metrics. `find_metric` turns a name, a scikit-learn scorer or a `Metric` into a `Scoring`."""

import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal, SupportsIndex

import numpy as np

from kstack._compat import is_regression_metric, scorer_parts, scorer_sign
from kstack._typing import Array, Need, Table, TaskType
from kstack.data.target import ORDER_TASKS, ORDINAL_TASKS, RANKING_TASKS, Target
from kstack.exceptions import KstackError
from kstack.messages import some, suggest
from kstack.scoring import formulas

_CLASSES: tuple[TaskType, ...] = ("binary", "multiclass")
_VALUES: tuple[TaskType, ...] = ("regression", "binary")
#: The tasks that a `Metric` can score, by what it needs.
_TASKS: dict[str, tuple[TaskType, ...]] = {
    "probability": _CLASSES,
    "label": (*_CLASSES, "regression"),
    "value": _VALUES,
    "order": ORDER_TASKS,
}
DEFAULT_METRIC: dict[TaskType, str] = {
    "binary": "auc",
    "multiclass": "logloss",
    "regression": "rmse",
}
#: The metrics that take a parameter.
_EXAMPLES = ("map@3", "ndcg@10", "ndcg_exp@10", "pinball@0.9", "c_index@event")
#: scikit-learn's names for the same numbers.
_SYNONYMS = {"roc_auc": "auc", "f1_macro": "macro_f1", "matthews_corrcoef": "mcc"}


@dataclass(frozen=True)
class Metric:
    """A metric of your own.

    Parameters
    ----------
    func : callable
        ``func(y_true, y_pred)`` returns a number. ``y_true`` holds your own labels or values.
        In a stack with sample weights it also gets ``sample_weight=``. If it has a parameter
        called ``meta``, that is a frame with the stack's ``meta`` columns for the same rows.
    greater_is_better : bool
        Whether a higher score is a better one.
    needs : {"probability", "label", "value", "order"}
        What ``y_pred`` holds, and so what a submission holds. "order" is any score that ranks the
        rows of a binary or a numeric target. Probabilities are those of the
        positive class for a binary target, and otherwise a column per class in sorted order.
        If ``func`` takes the other class for positive, as scikit-learn's do with the one that
        sorts last, it gets ``y_true`` as 0 and 1, or else that class's probability.
    """

    func: Callable[..., float]
    _: KW_ONLY
    greater_is_better: bool
    needs: Literal["probability", "label", "value", "order"]

    def __post_init__(self) -> None:
        if self.needs not in _TASKS:
            raise KstackError(f"A metric cannot need {self.needs!r}. {suggest(self.needs, _TASKS)}")


@dataclass(frozen=True)
class Scoring:
    """A metric as the stack uses it: its formula, and what that takes and applies to."""

    name: str
    formula: formulas.Formula
    needs: Need
    #: The tasks that it scores. A target that could be several is read as the first.
    tasks: tuple[TaskType, ...]
    greater_is_better: bool = True
    #: How many classes a "top" metric looks at.
    top: int = 0
    #: Whether errors count on the log1p scale.
    log: bool = False
    #: Whether ``formula`` gets the user's labels instead of class codes.
    labelled: bool = False
    #: Whether a fitted threshold, multipliers or cut points can improve it.
    decides: bool = False
    #: The same metric on many confusion tables at once, which makes fitting a decision fast.
    of_table: formulas.TableFormula | None = None
    #: What else ``formula`` takes for each row, and after `on`, that data for the rows to score.
    reads: Literal["meta", "groups", "events"] | None = None
    data: Table | None = field(default=None, repr=False, compare=False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # By name where it has one, since the bytecode of its formula suits only one Python.
        return (find_metric, (self.name,)) if self.built_in else super().__reduce_ex__(protocol)

    def reduce_portably(self) -> object:
        """A way to pickle it without the bytecode of kstack's wrapper around a function.

        `__reduce_ex__` cannot do this, since cache keys and studies hash what that returns.
        """
        if self.built_in:
            return NotImplemented
        metric, weighted = vars(self.formula)["source"]
        return partial(find_metric, weighted=weighted), (metric,)

    def on(self, data: Table | None) -> "Scoring":
        """The metric for some rows, given what it ``reads`` of them."""
        return replace(self, data=data) if self.reads else self

    def measure(self, target: Target, y: Array, y_pred: Array, weights: Array | None) -> float:
        """Score one target. ``y_pred`` holds predictions, or class codes if labels are needed."""
        if self.needs == "label":
            y = target.codes(y)
        else:
            y_pred = self.convert(y_pred)
        # One fold may leave a score undefined. It is then NaN, which needs no warning.
        quiet = (
            np.errstate(all="ignore") if self.built_in else warnings.catch_warnings(action="ignore")
        )
        with quiet:
            if self.labelled and self.needs == "label":
                y, y_pred = target.labels[y], target.labels[y_pred]
            elif self.labelled and self.needs != "value" and target.task != "regression":
                y, y_pred = self._as_function_expects(target, y, y_pred)
            return self._call(y, y_pred, weights)

    def gain(self, target: Target, y: Array, y_pred: Array, weights: Array | None) -> float:
        """The score, signed so that greater is better. It is -inf where undefined."""
        score = self.measure(target, y, y_pred, weights)
        return -np.inf if np.isnan(score) else self.sign * score

    def convert(self, y_pred: Array) -> Array:
        """One target's predictions as the metric takes them, unless it takes labels."""
        if self.needs == "top":
            return np.argsort(-y_pred, axis=1, kind="stable")[:, : self.top]
        if self.needs != "order":
            y_pred = y_pred.astype(np.float64, copy=False)
        return np.maximum(y_pred, 0) if self.log else y_pred

    @property
    def sign(self) -> int:
        """The factor that makes a greater score a better one."""
        return 1 if self.greater_is_better else -1

    @property
    def built_in(self) -> bool:
        return self.formula.__module__ == formulas.__name__

    def _call(self, y: Array, y_pred: Array, weights: Array | None) -> float:
        if self.reads is None:
            return self.formula(y, y_pred, weights)
        assert self.data is not None
        return self.formula(y, y_pred, weights, self.data.copy())

    def _as_function_expects(
        self, target: Target, y: Array, probability: Array
    ) -> tuple[Array, Array]:
        """The truth and the probabilities for the user's function.

        Where the positive class does not sort last, a function may name it, or take the other one
        for positive as scikit-learn does. It gets the first form in which it prefers right answers.
        """
        labels = target.labels
        if target.is_sorted:
            return labels[y], probability
        if target.task == "multiclass":
            return labels[y], probability[:, target.sorted_order]
        codes = y if self.reads else np.arange(100) % 2  # Made-up rows would have no meta.
        for truth in (labels, np.arange(2)):
            if self._prefers_second(truth, codes):
                return truth[y], probability
        if self._prefers_second(labels[::-1], codes):
            return labels[y], 1 - probability
        return labels[y], probability

    def _prefers_second(self, labels: Array, codes: Array) -> bool:
        """Whether the function reads a probability as that of the second of two labels."""
        right = np.where(codes, 0.9, 0.1) + np.linspace(-0.05, 0.05, len(codes))
        with suppress(TypeError, ValueError, LookupError, ZeroDivisionError):
            good, bad = (self._call(labels[codes], p, np.ones(len(p))) for p in (right, 1 - right))
            return self.sign * good > self.sign * bad
        return False


def _label_metric(of_table: formulas.TableFormula, tasks: tuple[TaskType, ...]) -> Scoring:
    formula = formulas.on_labels(of_table)
    decides = of_table is not formulas.accuracy  # For accuracy, the likeliest class is best.
    return Scoring(of_table.__name__, formula, "label", tasks, decides=decides, of_table=of_table)


_BUILT_IN = {
    scoring.name: scoring
    for scoring in (
        Scoring("auc", formulas.auc, "order", _CLASSES),
        Scoring("gini", formulas.gini, "order", RANKING_TASKS),
        Scoring("average_precision", formulas.average_precision, "order", _CLASSES),
        Scoring("logloss", formulas.logloss, "probability", _CLASSES, greater_is_better=False),
        _label_metric(formulas.accuracy, _TASKS["label"]),
        _label_metric(formulas.balanced_accuracy, _CLASSES),
        _label_metric(formulas.f1, ("binary",)),
        _label_metric(formulas.macro_f1, _CLASSES),
        _label_metric(formulas.mcc, _CLASSES),
        _label_metric(formulas.qwk, ORDINAL_TASKS),
        Scoring("rmse", formulas.rmse, "value", _VALUES, greater_is_better=False),
        Scoring(
            "rmsle", formulas.rmsle, "value", ("regression",), greater_is_better=False, log=True
        ),
        Scoring("mae", formulas.mae, "value", _VALUES, greater_is_better=False),
        Scoring("r2", formulas.r2, "value", _VALUES),
        Scoring("mape", formulas.mape, "value", ("regression",), greater_is_better=False),
        Scoring("smape", formulas.smape, "value", ("regression",), greater_is_better=False),
        Scoring("brier", formulas.brier, "probability", _CLASSES, greater_is_better=False),
        Scoring("pearson", formulas.pearson, "order", _VALUES),
        Scoring("spearman", formulas.spearman, "order", _VALUES),
        Scoring("c_index", formulas.c_index, "order", ("regression",), reads="events"),
    )
}


def find_metric(metric: str | Metric, *, weighted: bool = False) -> Scoring:
    """The `Scoring` for what was passed as ``metric=``."""
    if isinstance(metric, Metric):
        name = getattr(metric.func, "__name__", "metric").strip("<>")
        formula = _formula(name, metric.func, weighted)
        vars(formula)["source"] = metric, weighted
        tasks = _TASKS[metric.needs]
        return Scoring(
            name,
            formula,
            metric.needs,
            tasks,
            metric.greater_is_better,
            labelled=True,
            decides=True,
            reads="meta" if _takes_meta(metric.func) else None,
        )
    if not isinstance(metric, str):
        raise KstackError(
            "metric= takes a name or a Metric. Wrap a function as "
            "Metric(func, greater_is_better=..., needs='probability', 'label', 'value' or 'order')."
        )
    if "@" in metric:
        return _with_parameter(metric)
    name = metric.lower()
    return _BUILT_IN.get(_SYNONYMS.get(name, name)) or _from_scorer(name, weighted)


def suit_metric(targets: tuple[Target, ...], metric: Scoring) -> tuple[Target, ...]:
    """Check that the metric can score the targets, and give them any classes that it needs."""
    task = targets[0].task
    not_binary = [target.name for target in targets if target.task != "binary"]
    if len(targets) > 1 and task != "regression" and not_binary:
        raise KstackError(
            "Several targets must be all binary or all numeric, but "
            f"{some(not_binary)} has more than two classes. "
            "Make a stack for each target."
        )
    if task not in metric.tasks:
        alternative = "macro_f1" if metric.name == "f1" else DEFAULT_METRIC[task]
        raise KstackError(
            f"The metric {metric.name!r} scores {' or '.join(metric.tasks)} tasks, and "
            f"{targets[0].name!r} is {task}. Choose another, such as {alternative!r}."
        )
    for target in targets:
        if metric.log and target.y.min() < 0:
            raise KstackError(
                f"{metric.name} needs a target of zero or more, and {target.name!r} goes down to "
                f"{target.y.min():g}. If it is already on a log scale, use 'rmse'."
            )
        if task == "regression" and metric.needs == "label" and (target.y % 1).any():
            raise KstackError(
                f"{metric.name} scores ordered labels, and {target.name!r} is not whole numbers. "
                "Number its levels, or choose a metric such as 'rmse'."
            )
        if metric.built_in and metric.name == "mape" and not target.y.all():
            raise KstackError(
                f"mape divides by the target, and {target.name!r} is 0 in some rows. Drop those "
                "rows, or choose 'smape' or 'mae'."
            )
        if metric.reads == "groups" and target.y.min() < 0:
            raise KstackError(
                f"{metric.name} needs relevances of zero or more, and {target.name!r} goes down to "
                f"{target.y.min():g}. Shift it, or choose a metric such as 'spearman'."
            )
    if task == "regression" and metric.needs == "label":
        return tuple(_with_classes(target) for target in targets)
    return targets


def takes_weights(func: Callable[..., object]) -> bool:
    """Whether ``func`` can be called with ``sample_weight=``."""
    return any(
        parameter.name == "sample_weight" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(func).parameters.values()
    )


def _takes_meta(func: Callable[..., object]) -> bool:
    try:
        return "meta" in inspect.signature(func).parameters
    except (TypeError, ValueError):  # A compiled function may have no signature.
        return False


def _with_parameter(given: str) -> Scoring:
    """A built-in metric with a name such as ``map@3``."""
    family, _, parameter = given.partition("@")
    family = family.lower()
    name, is_count = f"{family}@{parameter}", re.fullmatch(r"[1-9]\d*", parameter)
    if family == "map" and is_count:
        formula = formulas.mean_average_precision
        return Scoring(name, formula, "top", ("multiclass",), top=int(parameter))
    if family in ("ndcg", "ndcg_exp") and is_count:
        formula = formulas.ndcg(int(parameter), exponential=family == "ndcg_exp")
        return Scoring(name, formula, "order", ORDER_TASKS, reads="groups")
    if family == "pinball" and re.fullmatch(r"0?\.\d*[1-9]\d*", parameter):
        formula = formulas.pinball(float(parameter))
        return Scoring(name, formula, "value", ("regression",), greater_is_better=False)
    if family == "c_index" and parameter:
        return replace(_BUILT_IN["c_index"], name=name)
    raise KstackError(f"There is no metric {given!r}. Write it like one of: {some(_EXAMPLES)}.")


def _from_scorer(name: str, weighted: bool) -> Scoring:
    from sklearn.metrics import get_scorer, get_scorer_names

    if name not in get_scorer_names():
        raise KstackError(
            f"There is no metric {name!r}. {suggest(name, [*_BUILT_IN, *_EXAMPLES])} "
            "scikit-learn's scorer names work too."
        )
    scorer = get_scorer(name)
    func, options, method = scorer_parts(scorer)
    takes = inspect.signature(func).parameters

    def signed(y: Array, predicted: Array, **given: Any) -> float:
        if predicted.ndim == 2 and "labels" in takes:
            given["labels"] = list(range(predicted.shape[1]))
        return float(scorer_sign(scorer) * func(y, predicted, **options, **given))

    signed.__signature__ = inspect.signature(func)  # type: ignore[attr-defined]
    formula = _formula(name, signed, weighted)
    vars(formula)["source"] = name, weighted
    if is_regression_metric(func):
        return Scoring(name, formula, "value", ("regression",), log="_log_" in name)
    needs: dict[Any, Need] = {"predict": "label", "predict_proba": "probability"}
    return Scoring(name, formula, needs.get(method, "order"), _CLASSES)


def _formula(name: str, func: Callable[..., float], weighted: bool) -> formulas.Formula:
    # Cache keys hash what these lambdas capture, so `func` must keep its name.
    if weighted and not takes_weights(func):
        raise KstackError(
            f"The stack has sample weights, but the metric {name!r} does not take sample_weight=. "
            "Add that argument, or choose another metric."
        )
    if _takes_meta(func) and weighted:
        return lambda y, predicted, weights, meta: float(
            func(y, predicted, sample_weight=weights, meta=meta)
        )
    if _takes_meta(func):
        return lambda y, predicted, _, meta: float(func(y, predicted, meta=meta))
    if weighted:
        return lambda y, predicted, weights: float(func(y, predicted, sample_weight=weights))
    return lambda y, predicted, _: float(func(y, predicted))


def _with_classes(target: Target) -> Target:
    """A regression target whose distinct values are its ordered labels."""
    if target.classes is not None:
        return target
    return replace(target, classes=np.unique(target.y).astype(np.int64))
