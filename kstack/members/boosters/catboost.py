"""The adapter for CatBoost."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from types import SimpleNamespace
from typing import Any, TypeAlias

import catboost
import numpy as np
import pandas as pd
from catboost.core import is_maximizable_metric

from kstack._typing import Array, FitInfo, Subset, Table
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members.boosters import Booster, ClassCodes, Training, as_list, query_weights
from kstack.members.early_stopping import Stopper, StopperOptions
from kstack.members.preprocessing import InputTags
from kstack.messages import some

_SPECIAL_COLUMNS = ("cat_features", "text_features", "embedding_features")
_VERBOSITY = ("verbose", "silent", "verbose_eval", "logging_level")
_STOPPING = (
    "early_stopping_rounds",
    "od_wait",
    "od_type",
    "od_pval",
    "use_best_model",
    "best_model_min_trees",
)
#: Losses whose margins are not one plain value, logit or logarithm for each prediction.
_OTHER_LINKS = ("RMSEWithUncertainty", "MultiClassOneVsAll", "MultiQuantile", "LogLinQuantile")
_DEFAULT_OD_WAIT = 20
_DEFAULT_LOSSES = ("Logloss", "MultiClass", "RMSE")
#: CatBoost picks the learning rate for these losses, unless one of these parameters is set.
_AUTOMATIC_RATE_LOSSES = (None, *_DEFAULT_LOSSES)
_RATE_FIXING_PARAMS = ("eta", "l2_leaf_reg", "leaf_estimation_method", "leaf_estimation_iterations")

#: The values so far, by the name of the eval set and then of the metric.
Histories: TypeAlias = Mapping[str, Mapping[str, Sequence[float]]]


class CatBoost(Booster):
    library = "catboost"
    ranker = catboost.CatBoostRanker
    log_objectives = ("poisson", "tweedie")
    logit_objectives = ()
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
        ("objective", "loss_function"),
        ("custom_loss", "custom_metric"),
    )

    def clear(self, estimator: catboost.CatBoost, names: Collection[str]) -> None:
        # CatBoost rejects None as a value, so the estimator is built again without them.
        kept = {name: value for name, value in self.params(estimator).items() if name not in names}
        catboost.CatBoost.__init__(estimator, kept)

    def gpus(self, estimator: catboost.CatBoost) -> list[int] | None:
        params = self.params(estimator)
        if params.get("task_type") != "GPU":
            return None
        # As in "0:2-3" or [0, 1]. "-1" leaves the choice open.
        spans = re.findall(r"(?<![-\d])(\d+)(?:-(\d+))?", str(params.get("devices")))
        return [k for low, high in spans for k in range(int(low), int(high or low) + 1)]

    def patience(self, estimator: catboost.CatBoost, fit_params: Mapping[str, Any]) -> int | None:
        params = self.params(estimator)
        if params.get("eval_fraction"):
            return None  # It sets training rows aside and stops by itself.
        detects = params.get("od_type") == "Iter" or params.get("od_pval")
        if detects and self.setting(estimator, self.patience_names)[1] is None:
            return _DEFAULT_OD_WAIT
        return super().patience(estimator, fit_params)

    def stopper_options(
        self, estimator: catboost.CatBoost, fit_params: Mapping[str, Any]
    ) -> StopperOptions:
        given = {**self.params(estimator), **fit_params}
        least = inf if given.get("use_best_model") is False else given.get("best_model_min_trees")
        return {"min_rounds": least} if least and least > 1 else {}

    def why_cannot_stop(self, estimator: catboost.CatBoost) -> str | None:
        if not self.params(estimator).get("eval_fraction"):
            return None
        return "It has an eval_fraction of its own. Leave out that, or early_stopping=."

    def option_against_offset(self, estimator: catboost.CatBoost, target: Target) -> str | None:
        params, loss = self.params(estimator), str(self.value(estimator, "loss_function"))
        against = {
            "multi_output=True": target.y.ndim == 2,
            "class_names": "class_names" in params,
            "boost_from_average": params.get("boost_from_average"),
            f"the loss {loss}": loss.startswith(_OTHER_LINKS),
        }
        return next((option for option, is_set in against.items() if is_set), None)

    def takes_soft_labels(self, estimator: catboost.CatBoost, *, has_text: bool) -> bool:
        # Its target statistics count rows.
        return not (has_text or self.params(estimator).keys() & {*_SPECIAL_COLUMNS})

    def supports_two_eval_sets(self, estimator: catboost.CatBoost) -> bool:
        return self.params(estimator).get("task_type") != "GPU"

    def fix_rounds(
        self, estimator: catboost.CatBoost, rounds: int, folds: Sequence[FitInfo]
    ) -> None:
        super().fix_rounds(estimator, rounds, folds)
        # The automatic learning rate follows the round count, which has just changed.
        if folds and self.value(estimator, "eta") is None:
            estimator.set_params(learning_rate=np.mean([fold["learning_rate"] for fold in folds]))

    def info(self, estimator: catboost.CatBoost) -> FitInfo:
        return {"learning_rate": float(estimator.learning_rate_)}

    def version_names(
        self, estimator: catboost.CatBoost, fit_params: Mapping[str, Any], stops: bool
    ) -> Iterator[str]:
        given = {**self.params(estimator), **fit_params}
        if (names := list(given.get("class_names", ()))) != sorted(names):
            yield "catboost's class order"
        start = given.get("init_model")
        if isinstance(start, catboost.CatBoost) or (stops and start is not None):
            yield "warm starts"
        detector = given.get("od_type") or given.get("od_pval")
        if given.get("eval_fraction") and (detector or "use_best_model" in given):
            yield "stopping options"
        if not stops:
            return
        if (
            detector
            or (given.get("metric_period") or 1) > 1
            or self.stopper_options(estimator, fit_params)
            or self._reports_variants_of_its_metric(estimator)
        ):
            yield "stopping options"
        fixed_rate = any(self.value(estimator, name) is not None for name in _RATE_FIXING_PARAMS)
        if not fixed_rate and self.value(estimator, "loss_function") in _AUTOMATIC_RATE_LOSSES:
            yield "catboost's automatic learning rate"
        constraints = given.get("monotone_constraints")
        if isinstance(constraints, Mapping):
            monotone = any(constraints.values())
        else:
            monotone = "1" in str(constraints)
        shrinks_by_default = given.get("langevin", given.get("diffusion_temperature")) or monotone
        if given.get("posterior_sampling") or given.get("model_shrink_rate", shrinks_by_default):
            yield "catboost's model shrinkage"

    def relabel(self, estimator: catboost.CatBoost, codes: ClassCodes) -> None:
        params = self.params(estimator)
        labels = list(params.get("class_names", sorted(codes)))
        present = [label for label in codes if codes[label] is not None]
        if unlisted := [label for label in present if label not in labels]:
            raise KstackError(f"Its class_names lack the target's labels {some(unlisted)}.")
        self.clear(estimator, ("class_names", "class_weights", "classes_count"))
        if "class_names" in params:
            present.sort(key=labels.index)
            estimator.set_params(class_names=[codes[label] for label in present])
        else:
            present.sort(key=lambda label: codes[label] or 0)
        weights = params.get("class_weights")
        if weights is None:
            return
        if not isinstance(weights, Mapping):
            if len(weights) != len(labels):
                raise KstackError(f"Its class_weights must hold one for each of {some(labels)}.")
            weights = dict(zip(labels, weights, strict=True))
        elif unknown := [label for label in weights if label not in {*codes, *labels}]:
            raise KeyError(unknown[0])
        estimator.set_params(class_weights=[weights.get(label, 1.0) for label in present])

    def configure(self, estimator: catboost.CatBoost, threads: int) -> None:
        params = self.params(estimator)
        writes = params.get("allow_writing_files", "train_dir" in params)
        estimator.set_params(thread_count=threads, allow_writing_files=writes)
        verbose = params.get("verbose") or params.get("verbose_eval")
        if not verbose and params.get("silent") is not False and "logging_level" not in params:
            self.clear(estimator, _VERBOSITY)
            estimator.set_params(logging_level="Silent")

    def input_tags(
        self,
        estimator: catboost.CatBoost,
        columns: Sequence[Hashable],
        fit_params: Mapping[str, Any],
    ) -> InputTags:
        given = {**self.params(estimator), **fit_params}
        categorical, text, embeddings = (
            _listed_columns(option, given.get(option), columns) for option in _SPECIAL_COLUMNS
        )
        return InputTags(
            "string",
            allow_nan=True,
            allow_inf=True,
            categorical=categorical,
            raw_columns=[*text, *embeddings],
        )

    def fit(self, estimator: catboost.CatBoost, training: Training) -> None:
        if training.train.y.ndim == 2:
            self._set_loss_for_several_targets(estimator)
        params, stopper = self.params(estimator), training.stopper
        given = {**params, **training.fit_params}
        train, *eval_sets = _pools(training, given, threads=params["thread_count"])

        # One fold must not resume from the snapshot of another.
        dropped = [*_SPECIAL_COLUMNS, "save_snapshot"]
        if not params.get("eval_fraction"):
            dropped += _STOPPING
        if stopper:
            dropped.append("metric_period")  # Every round must be scored.
        options = {
            name: value for name, value in training.fit_params.items() if name not in dropped
        }
        if options.keys() & _VERBOSITY:
            dropped += _VERBOSITY  # CatBoost takes only one of them.
        self.clear(estimator, dropped)
        if not stopper:
            estimator.fit(train, **options)
            return

        # The automatic learning rate depends on use_best_model. Every tree is kept all the same,
        # so that any round can be asked for.
        estimator.set_params(
            use_best_model=given.get("use_best_model") is not False,
            best_model_min_trees=self.rounds(estimator),
        )
        callback = _StopperCallback(
            stopper, params.get("eval_metric") or self.value(estimator, "loss_function")
        )
        if self.supports_two_eval_sets(estimator):
            options["callbacks"] = [callback, *(options.get("callbacks") or ())]
            estimator.fit(train, eval_set=eval_sets, **options)
        else:
            # A GPU fit takes no callbacks, so it stops by itself and its losses are replayed.
            estimator.fit(
                train, eval_set=eval_sets, early_stopping_rounds=stopper.patience, **options
            )
            histories = estimator.get_evals_result()
            for index in range(max(map(len, histories["validation"].values()))):
                callback.report(histories, index)
        stopper.start = estimator.tree_count_ - stopper.rounds

    def predict(
        self, estimator: catboost.CatBoost, method: str, X: Table, rounds: int | None, threads: int
    ) -> Array:
        model = _undo_shrinkage(estimator, rounds) if rounds else estimator
        y_pred: Array = getattr(model, method)(X, ntree_end=rounds or 0, thread_count=threads)
        with_variance = self.value(estimator, "loss_function") == "RMSEWithUncertainty"
        return y_pred[:, 0] if with_variance else y_pred

    def margins(
        self,
        estimator: catboost.CatBoost,
        X: Table,
        offset: Array,
        rounds: int | None,
        threads: int,
    ) -> Array:
        model = _undo_shrinkage(estimator, rounds) if rounds else estimator
        options = {"ntree_end": rounds or 0, "thread_count": threads}
        return np.asarray(offset + catboost.CatBoost.predict(model, X, "RawFormulaVal", **options))

    def _set_loss_for_several_targets(self, estimator: catboost.CatBoost) -> None:
        if self.value(estimator, "loss_function") in (None, "RMSE", "Logloss"):
            classifies = isinstance(estimator, catboost.CatBoostClassifier)
            self.clear(estimator, self.names_for("loss_function"))
            estimator.set_params(loss_function="MultiLogloss" if classifies else "MultiRMSE")

    def _reports_variants_of_its_metric(self, estimator: catboost.CatBoost) -> bool:
        """Whether the stopping metric is also reported with other options, or without weights."""
        loss = self.value(estimator, "loss_function")
        metric = self.value(estimator, "eval_metric") or loss
        families = {_parse_metric(metric)[0]} if metric else set(_DEFAULT_LOSSES)
        others = as_list(self.value(estimator, "custom_metric"))
        if loss != metric:
            others.append(loss)
        return any(_parse_metric(other)[0] in families for other in others)


ADAPTER = CatBoost()


@dataclass
class _StopperCallback:
    """Gives the stopper each round's losses."""

    stopper: Stopper
    #: The estimator's eval_metric or loss_function, if it sets either.
    metric: object
    #: That metric's name in the histories, and the sign that makes it a loss.
    name: str = ""
    sign: int = 1

    def after_iteration(self, info: SimpleNamespace) -> bool:
        return not self.report(info.metrics, -1)

    def report(self, histories: Histories, index: int) -> bool:
        """Give the stopper the losses of one round, and return whether to stop."""
        eval_sets = [histories[name] for name in sorted(histories) if name != "learn"]
        if not self.name:
            self.name, maximised = _find_metric(self.metric, list(eval_sets[0]))
            self.sign = -1 if maximised else 1
        return self.stopper.done([self.sign * metrics[self.name][index] for metrics in eval_sets])


def _pools(training: Training, options: Mapping[str, Any], threads: int) -> list[catboost.Pool]:
    """The training rows and then each eval set."""
    special = {name: options.get(name) for name in _SPECIAL_COLUMNS}
    if isinstance(X := training.train.X, pd.DataFrame):
        special["cat_features"] = [name for name in X.columns if X[name].dtype == "category"]
    parts = [training.train, *training.eval_sets]
    labels = np.sort(getattr(options.get("init_model"), "classes_", ()))
    if len(labels) and len(labels) == len(np.unique(training.train.y)):
        # CatBoost carries on only from a model with the same labels.
        parts = [part._replace(y=labels[part.y]) for part in parts]
    return [
        catboost.Pool(part.X, part.y, thread_count=threads, **_row_options(part), **special)
        for part in parts
    ]


def _row_options(part: Subset) -> dict[str, Any]:
    """What a pool takes for each row, beside its features and its label."""
    if part.groups is None:
        return {"weight": part.weights, "baseline": part.offset}
    weights = query_weights(part)
    if weights is not None:
        weights = weights[np.unique(part.groups, return_inverse=True)[1]]
    return {"group_id": part.groups, "group_weight": weights, "baseline": part.offset}


def _listed_columns(
    option: str, given: Iterable[str | int] | None, columns: Sequence[Hashable]
) -> list[Hashable]:
    """The columns that an option lists, by name or by position."""
    listed = [] if given is None else list(given)
    known = {*columns, *range(len(columns))}
    if unknown := [column for column in listed if column not in known]:
        raise KstackError(f"{option} lists {some(unknown)}, which is not among its features.")
    return [column if isinstance(column, str) else columns[column] for column in listed]


def _find_metric(metric: object, reported: Sequence[str]) -> tuple[str, bool]:
    """A metric's name as CatBoost reports it, and whether it is maximised."""
    if hasattr(metric, "is_max_optimal"):
        return type(metric).__name__, metric.is_max_optimal()
    wanted, options = _parse_metric(metric)
    families = (wanted,) if metric else _DEFAULT_LOSSES
    by_family = ([name for name in reported if _parse_metric(name)[0] == one] for one in families)
    # A ranking loss such as YetiRank has no value, and CatBoost reports a metric in its place.
    candidates = next(filter(None, by_family), reported[:1])
    # CatBoost respells the options, and may report one metric under several settings of them.
    name = min(candidates, key=lambda name: len(_parse_metric(name)[1] ^ options))
    # CatBoost's own test fails on the multiclass kinds of AUC.
    return name, name.startswith("AUC") or is_maximizable_metric(name)


def _parse_metric(metric: object) -> tuple[str, set[tuple[str, object]]]:
    """The name and the options in a text like ``Quantile:alpha=0.9``."""
    name, _, rest = str(metric).partition(":")
    options: set[tuple[str, object]] = set()
    for option, value in re.findall(r"(\w+)=([^;]*)", rest.lower()):
        with suppress(ValueError):
            value = float(value)
        options.add((option, value))
    return name, options


def _undo_shrinkage(estimator: catboost.CatBoost, rounds: int) -> catboost.CatBoost:
    """The model, or a copy, whose first ``rounds`` trees are as they were after that round.

    With a ``model_shrink_rate``, each round scales down the bias and all the trees before it.
    Monotone constraints, ``langevin`` and ``posterior_sampling`` set such a rate by default.
    """
    used = estimator.get_all_params()
    rate, later = used.get("model_shrink_rate"), np.arange(rounds, estimator.tree_count_)
    if not rate:
        return estimator
    if used["model_shrink_mode"] == "Constant":
        shrinkage = (1 - rate * used["learning_rate"]) ** len(later)
    else:
        shrinkage = float(np.prod(1 - rate / later))
    scale, bias = estimator.get_scale_and_bias()
    rescaled = estimator.copy()
    rescaled.set_scale_and_bias(scale / shrinkage, (np.atleast_1d(bias) / shrinkage).tolist())
    return rescaled
