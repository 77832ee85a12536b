"""CatBoost."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from catboost import Pool
from catboost.core import is_maximizable_metric

from kstack.messages import KstackError, some
from kstack.models.boosters.base import Booster, Training
from kstack.models.prepare import Diet
from kstack.models.stopping import Stopper

_SPECIAL_COLUMNS = ("cat_features", "text_features", "embedding_features")
_METRIC = ("eval_metric", "objective", "loss_function")
_VERBOSITY = ("verbose", "silent", "verbose_eval", "logging_level")


@dataclass
class _Stop:
    stopper: Stopper
    #: The estimator's eval_metric or loss_function, if it sets either.
    metric: Any

    def after_iteration(self, info: Any) -> bool:
        return not self.take(info.metrics, -1)

    def take(self, histories: Mapping[str, Mapping[str, Sequence[float]]], index: int) -> bool:
        """Give the stopper one round's losses."""
        watched = [histories[rows] for rows in sorted(histories) if rows != "learn"]
        own = hasattr(self.metric, "is_max_optimal")
        chosen = type(self.metric).__name__ if own else str(self.metric).partition(":")[0]
        name = next(
            name
            for wanted in (chosen, "Logloss", "MultiClass", "RMSE")
            for name in watched[0]
            if name.partition(":")[0] == wanted
        )
        maximised = self.metric.is_max_optimal() if own else is_maximizable_metric(name)
        return self.stopper.done([(-1 if maximised else 1) * one[name][index] for one in watched])


def _named(option: str, given: Any, columns: Sequence[Hashable]) -> list[Hashable]:
    """The columns that an option lists, by name or by position."""
    listed = [] if given is None else list(given)
    known = {*columns, *range(len(columns))}
    if unknown := [one for one in listed if one not in known]:
        raise KstackError(f"{option} lists {some(unknown)}, which is not among its features.")
    return [one if isinstance(one, str) else columns[one] for one in listed]


class CatBoost(Booster):
    library = "catboost"
    seed_names = ("random_state", "random_seed")
    round_names = ("n_estimators", "num_boost_round", "num_trees", "iterations")
    patience_names = ("early_stopping_rounds", "od_wait")
    default_rounds = 1000
    synonyms = (
        ("eta", "learning_rate"),
        ("max_depth", "depth"),
        ("reg_lambda", "l2_leaf_reg"),
        ("colsample_bylevel", "rsm"),
        ("max_bin", "border_count"),
        ("min_child_samples", "min_data_in_leaf"),
        ("num_leaves", "max_leaves"),
    )

    def clear(self, estimator: Any, names: Collection[str]) -> None:
        # set_params cannot unset: CatBoost rejects None as a value.
        kept = {name: value for name, value in self.params(estimator).items() if name not in names}
        estimator._init_params = kept

    def device(self, estimator: Any) -> str:
        params = self.params(estimator)
        return f"{params.get('task_type')}:{params.get('devices')}"

    def pin(self, estimator: Any, folds: Sequence[Mapping[str, Any]]) -> None:
        super().pin(estimator, folds)
        # The automatic learning rate follows the round count, which has just changed.
        if self.setting(estimator, self.names_for("eta"))[1] is None:
            estimator.set_params(learning_rate=np.mean([fold["learning_rate"] for fold in folds]))

    def details(self, estimator: Any) -> dict[str, Any]:
        return {"learning_rate": float(estimator.learning_rate_)}

    def relabel(self, estimator: Any, codes: Mapping[Any, int | None]) -> None:
        params = self.params(estimator)
        weights = params.get("class_weights")
        self.clear(estimator, ("class_names", "class_weights", "classes_count"))
        if weights is not None:
            if not isinstance(weights, Mapping):
                weights = dict(zip(params.get("class_names", codes), weights, strict=True))
            coded = {codes[label]: weight for label, weight in weights.items()}
            present = [code for code in codes.values() if code is not None]
            estimator.set_params(class_weights=[coded.get(code, 1.0) for code in present])

    def can_watch_two(self, estimator: Any) -> bool:
        return self.params(estimator).get("task_type") != "GPU"

    def configure(self, estimator: Any, threads: int) -> None:
        params = self.params(estimator)
        writes = params.get("allow_writing_files", "train_dir" in params)
        estimator.set_params(thread_count=threads, allow_writing_files=writes)
        if not params.get("verbose") and "logging_level" not in params:
            self.clear(estimator, _VERBOSITY)
            estimator.set_params(logging_level="Silent")

    def diet(
        self, estimator: Any, columns: Sequence[Hashable], fit_params: Mapping[str, Any]
    ) -> Diet:
        given = {**self.params(estimator), **fit_params}
        categorical, text, embeddings = (
            _named(option, given.get(option), columns) for option in _SPECIAL_COLUMNS
        )
        untouched = [*text, *embeddings]
        return Diet("string", True, infinities=True, categorical=categorical, untouched=untouched)

    def fit(self, estimator: Any, training: Training) -> None:
        params, options = self.params(estimator), dict(training.fit_params)
        special = {name: options.pop(name, params.get(name)) for name in _SPECIAL_COLUMNS}
        self.clear(estimator, (*_SPECIAL_COLUMNS, "use_best_model", "od_type", "od_pval"))
        if isinstance(X := training.train.X, pd.DataFrame):
            special["cat_features"] = [name for name in X.columns if X[name].dtype == "category"]
        threads = params["thread_count"]
        train, *watched = (
            Pool(part.X, part.y, weight=part.weights, thread_count=threads, **special)
            for part in (training.train, *training.watched)
        )
        if not training.stopper:
            estimator.fit(train, **options)
            return

        # Every round must be scored, and every tree kept so that any round can be asked for.
        self.clear(estimator, ("metric_period",))
        options |= {"eval_set": watched, "use_best_model": False}
        stop = _Stop(training.stopper, self.setting(estimator, _METRIC)[1])
        if self.can_watch_two(estimator):
            estimator.fit(train, **options | {"callbacks": [*options.get("callbacks", ()), stop]})
        else:
            estimator.fit(train, early_stopping_rounds=training.stopper.patience, **options)
            histories = estimator.get_evals_result()
            for index in range(estimator.tree_count_):
                stop.take(histories, index)

    def at_round(self, rounds: int | None, threads: int) -> dict[str, Any]:
        return {"ntree_end": rounds or 0, "thread_count": threads}


ADAPTER = CatBoost()
