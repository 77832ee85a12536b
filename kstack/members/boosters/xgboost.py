"""The adapter for XGBoost."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from xgboost import DMatrix, XGBModel, XGBRanker, XGBRFClassifier, XGBRFRegressor
from xgboost.callback import EarlyStopping, TrainingCallback

from kstack._compat import xgboost_min_delta
from kstack._typing import Array, Table
from kstack.members.boosters import (
    Booster,
    ClassCodes,
    Training,
    as_list,
    count_present,
    query_weights,
)
from kstack.members.early_stopping import Stopper, StopperOptions
from kstack.members.preprocessing import InputTags

#: XGBoost maximises the metrics whose names begin with these, except "mape".
_MAXIMISED = ("auc", "aucpr", "pre", "map", "ndcg")


class XGBoost(Booster):
    library = "xgboost"
    ranker = XGBRanker
    log_objectives = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:")
    logit_objectives = ("reg:logistic", "binary:logistic")
    seed_names = ("seed", "random_state")
    round_names = ("n_estimators",)
    patience_names = ("early_stopping_rounds",)
    warm_start_name = "xgb_model"
    column_options = ("monotone_constraints", "interaction_constraints")
    synonyms = (
        ("learning_rate", "eta"),
        ("min_split_loss", "gamma"),
        ("reg_alpha", "alpha"),
        ("reg_lambda", "lambda"),
        ("nthread", "n_jobs"),
    )

    def depends_on_threads(self, estimator: XGBModel) -> bool:
        # The default updater of the linear booster lets its threads race for the gradients.
        is_linear = estimator.booster == "gblinear"
        return is_linear and self.value(estimator, "updater") in (None, "shotgun")

    def gpus(self, estimator: XGBModel) -> list[int] | None:
        kind, _, number = str(estimator.device).partition(":")
        if kind not in ("cuda", "gpu"):
            return None
        return [int(number)] if number.isdigit() else []

    def patience(self, estimator: XGBModel, fit_params: Mapping[str, Any]) -> int | None:
        callback = _stopping_callback(estimator)
        if callback and callback.rounds > 0:
            return callback.rounds
        return super().patience(estimator, fit_params)

    def stopper_options(self, estimator: XGBModel, fit_params: Mapping[str, Any]) -> StopperOptions:
        callback = _stopping_callback(estimator)
        min_delta = xgboost_min_delta(callback) if callback else 0
        return {"min_delta": min_delta} if min_delta else {}

    def why_cannot_stop(self, estimator: XGBModel) -> str | None:
        if isinstance(estimator, XGBRFClassifier | XGBRFRegressor):
            return "A random forest is grown in a single round. Give it a fixed number of trees."
        params = self.params(estimator)
        dropping = params.get("rate_drop") or params.get("one_drop")
        if params.get("booster") in (None, "gbtree") and not dropping:
            return None
        return (
            "A dart or linear booster changes its earlier rounds as it trains. Give it a fixed "
            "number of rounds."
        )

    def version_names(
        self, estimator: XGBModel, fit_params: Mapping[str, Any], stops: bool
    ) -> Iterator[str]:
        start = fit_params.get("xgb_model")
        may_have_stopped = hasattr(start, "best_iteration") or isinstance(start, str | os.PathLike)
        if start is not None and (stops or may_have_stopped):
            yield "warm starts"
        if not stops:
            return
        callback, metrics = _stopping_callback(estimator), estimator.eval_metric
        name = _deciding_metric(
            ["", *map(_name_of, sorted(as_list(metrics), key=callable))], callback
        )
        # Version 1 had this rule for a direction that the user did not give.
        maximised = name.partition("@")[0] in _MAXIMISED or name.endswith("_score")
        given = callback is not None and callback.maximize is not None
        changed_direction = not given and maximised != _is_maximised(name, callback, metrics)
        if changed_direction or self.stopper_options(estimator, fit_params):
            yield "stopping options"

    def relabel(self, estimator: XGBModel, codes: ClassCodes) -> None:
        if str(estimator.objective).startswith("multi:"):
            estimator.set_params(num_class=count_present(codes))

    def configure(self, estimator: XGBModel, threads: int) -> None:
        self.clear(estimator, ["nthread"])
        estimator.set_params(n_jobs=threads, verbosity=estimator.verbosity or 0)

    def input_tags(
        self, estimator: XGBModel, columns: Sequence[Hashable], fit_params: Mapping[str, Any]
    ) -> InputTags:
        if estimator.booster == "gblinear":
            return InputTags("onehot", allow_nan=True, plain_names=True)
        exact = estimator.tree_method == "exact"
        return InputTags("ordinal" if exact else "category", allow_nan=True, plain_names=True)

    def fit(self, estimator: XGBModel, training: Training) -> None:
        train, eval_sets = training.train, training.eval_sets
        options: dict[str, Any] = {"sample_weight": query_weights(train), "verbose": False}
        if train.offset is not None:
            options["base_margin"] = train.offset
        if train.groups is not None:
            options["qid"] = train.groups
        options |= training.fit_params
        callbacks = [
            callback
            for callback in estimator.callbacks or ()
            if not isinstance(callback, EarlyStopping)
        ]
        if training.stopper:
            stop = _StopperCallback(
                training.stopper, _stopping_callback(estimator), estimator.eval_metric
            )
            callbacks.append(stop)
            options["eval_set"] = [(part.X, part.y) for part in eval_sets]
            options["sample_weight_eval_set"] = [query_weights(part) for part in eval_sets]
            if train.offset is not None:
                options["base_margin_eval_set"] = [part.offset for part in eval_sets]
            if train.groups is not None:
                options["eval_qid"] = [part.groups for part in eval_sets]
        estimator.set_params(
            callbacks=callbacks or None,
            early_stopping_rounds=None,
            enable_categorical=estimator.tree_method != "exact",
        )
        estimator.fit(train.X, train.y, **options)
        # Inherited from a warm start, this would leave out every new round.
        estimator.get_booster().set_attr(best_iteration=None)

    def predict(
        self, estimator: XGBModel, method: str, X: Table, rounds: int | None, threads: int
    ) -> Array:
        options = {"iteration_range": (0, rounds)} if rounds else {}
        return np.asarray(getattr(estimator, method)(X, **options))

    def margins(
        self, estimator: XGBModel, X: Table, offset: Array, rounds: int | None, threads: int
    ) -> Array:
        # The estimator's own predict drops the base margin of a dart model.
        data = DMatrix(
            X,
            base_margin=offset,
            missing=estimator.missing,
            nthread=threads,
            enable_categorical=True,
        )
        booster, rounds = estimator.get_booster(), rounds or 0
        return np.asarray(booster.predict(data, output_margin=True, iteration_range=(0, rounds)))


ADAPTER = XGBoost()


class _StopperCallback(TrainingCallback):
    """Gives the stopper each round's losses. ``callback`` and ``metrics`` are the user's."""

    def __init__(self, stopper: Stopper, callback: EarlyStopping | None, metrics: object) -> None:
        super().__init__()
        self.stopper = stopper
        self.callback = callback
        self.metrics = metrics

    def before_training(self, model: Any) -> Any:
        self.stopper.start = model.num_boosted_rounds()
        return model

    def after_iteration(
        self, model: object, epoch: int, evals_log: TrainingCallback.EvalsLog
    ) -> bool:
        if not self.stopper.rounds:
            self.name = _deciding_metric(list(next(iter(evals_log.values()))), self.callback)
            self.sign = -1 if _is_maximised(self.name, self.callback, self.metrics) else 1
        return self.stopper.done([self.sign * log[self.name][-1] for log in evals_log.values()])


def _stopping_callback(estimator: XGBModel) -> EarlyStopping | None:
    callbacks = estimator.callbacks or ()
    return next((callback for callback in callbacks if isinstance(callback, EarlyStopping)), None)


def _deciding_metric(names: Sequence[str], callback: EarlyStopping | None) -> str:
    """As in XGBoost's own early stopping, the last metric decides unless one is named."""
    return callback.metric_name if callback and callback.metric_name else names[-1]


def _is_maximised(name: str, callback: EarlyStopping | None, metrics: object) -> bool:
    if callback and callback.maximize is not None:
        return callback.maximize
    by_name = name != "mape" and name.startswith(_MAXIMISED)
    functions = {_name_of(metric): metric for metric in as_list(metrics) if callable(metric)}
    if name in functions and (by_name or name.endswith("_score")):
        # Such names mislead in both ways: roc_auc_score and brier_score, auc_metric and mape_loss.
        return not _is_loss(functions[name])
    return by_name


def _is_loss(function: Callable[..., float]) -> bool:
    """Whether a metric is lower for right predictions than for wrong ones, on made-up rows."""
    for n_classes in (2, 3):
        y = np.arange(12) % n_classes
        right = np.where(np.eye(n_classes, dtype=bool)[y], 0.9, 0.1 / (n_classes - 1))
        if n_classes == 2:
            right = right[:, 1]
        with suppress(Exception), np.errstate(all="ignore"):  # It may take only the other shape.
            labels = y.astype(np.float32)
            return bool(function(labels, right) < function(labels, np.roll(right, 1, axis=0)))
    return False


def _name_of(metric: object) -> str:
    return str(getattr(metric, "__name__", metric))
