"""`Model`: an estimator or a function, with the options that say how the stack fits it."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from kstack._typing import Batch, Encoding, Kind, Table
from kstack.data.dataset import Dataset
from kstack.data.target import Target, make_partial_target
from kstack.exceptions import KstackError
from kstack.members import introspection
from kstack.members.base import Inputs, LevelData, Member
from kstack.members.boosters.fitting import PreparedBooster
from kstack.members.estimator import (
    EstimatorSpec,
    PreparedEstimator,
    ResponseMethod,
    is_per_row,
    without_step_prefixes,
)
from kstack.members.extra_rows import read_extra_rows
from kstack.members.function import ALL_EPOCHS, PreparedFunction
from kstack.members.introspection import (
    booster_for,
    clone,
    is_function,
    is_pipeline,
    is_ranker,
    iter_estimators,
    last_step,
    package_of,
    takes_raw_table,
)
from kstack.members.offsets import check_offset, offset_for
from kstack.members.preprocessing import refuse_collections
from kstack.members.pseudo_labels import (
    PseudoRows,
    pseudo_rows,
    takes_soft_labels,
    teacher_predictions,
)
from kstack.members.row_filter import RowFilter, TrainOn
from kstack.messages import some, suggest
from kstack.scoring.kinds import KINDS

#: Fit parameters that are refused: eval sets, offsets that predictions would lack, and queries.
_EVAL_SETS = ("eval_set", "eval_X", "X_val", "early_stopping_rounds")
_OFFSETS = ("init_score", "base_margin", "baseline")
_QUERIES = ("group", "qid", "group_id")
#: The least pseudo-label for a student that takes no negative target.
_TINY = 1e-6


@dataclass(frozen=True, eq=False)
class Model(Member):
    """An estimator or a function, with options. A bare one in a level means ``Model(it)``.

    Parameters
    ----------
    estimator : estimator or function
        An object with ``fit`` and one of ``predict_proba``, ``decision_function`` and ``predict``,
        which is copied for each fit. Or a function of a `Fold` that returns a predictor, or that
        yields one after each epoch. A predictor is a fitted estimator, or a function of ``X`` or of
        ``X, meta``.
    features : list, optional
        The columns that it sees: names, or positions in a matrix. Above level 1, a member's
        name stands for all of that member's columns.
    data : (X, X_test), optional
        Its own tables, in place of the stack's. Rows join by id where the tables have the id
        column, and otherwise by position.
    extra_rows : (X, y) or (X, y, weight), optional
        Rows that join each training part, by default with weight 1, and are never scored. A fold
        leaves out those that repeat its validation rows, or that belong to their groups.
    seeds : int, default=1
        How many seeds to average, counting up from the estimator's own or else the stack's.
    early_stopping : int, optional
        Patience in rounds, for a generator, or for XGBoost, LightGBM or CatBoost, bare or at the
        end of a pipeline. By default it is the booster's own ``early_stopping_rounds``, if it has
        one. A generator without it runs to its end, and its best epoch is still picked.
    refit : bool or float, optional
        Whether test rows are predicted by a fit on all rows, instead of by the mean of the fold
        models. By default, only when the splits run forward in time. A number such as 1.25 also
        multiplies that fit's rounds.
    log_target : bool, optional
        Whether it learns ``log1p`` of the target. By default, only under ``rmsle``, and not if
        it is a function or a ``TransformedTargetRegressor``. The stack shows its predictions in
        the original units either way.
    fit_params : dict, optional
        Passed to ``fit``, or to a function. A value with one entry for each training row is cut to
        the fold. In a pipeline, a name without ``step__`` goes to the last step.
    kind : {"probability", "margin", "rank", "label", "value"}, optional
        What a function's predictor gives. By default probabilities for classes, and else values.
    encode : {"category", "ordinal", "onehot", "none"}, optional
        How text and categories reach it, in place of what kstack would choose.
    train_on : mask or callable, optional
        The rows that it learns from. A function gets each fit's training rows, with their ids,
        ``meta`` and target, and returns a mask. Every row is still validated and scored.
    target : column name, optional
        A ``meta`` column to learn instead of the target. Its predictions count as margins.
    offset : str, optional
        A member that its level sees. A booster starts from that member's margins, and a regressor
        or a function learns its residuals. It predicts the sum.
    pseudo_labels : str or list of str, optional
        Teachers, on its own level or below. Each fold also learns the test rows, labelled by the
        mean of the teachers' fits on that fold alone.
    pseudo_weight : float, default=1
        The weight of each pseudo-labelled row.
    pseudo_confidence : float, optional
        Only the test rows whose likeliest class has at least this probability are learned.
    multi_output : bool, default=False
        Whether one fit learns all the targets.
    allow_test_rows : bool, default=False
        Whether ``extra_rows`` may be the test rows, which marks the score.
    """

    estimator: BaseEstimator
    _: KW_ONLY
    features: Sequence[Hashable] | None = None
    data: tuple[Table, Table | None] | None = field(default=None, repr=False)
    extra_rows: tuple[Table, ArrayLike] | tuple[Table, ArrayLike, ArrayLike] | None = field(
        default=None, repr=False
    )
    seeds: int = 1
    early_stopping: int | None = None
    refit: bool | float | None = None
    log_target: bool | None = None
    fit_params: Mapping[str, Any] | None = None
    kind: Kind | None = None
    encode: Encoding | None = None
    train_on: TrainOn | ArrayLike | None = field(default=None, repr=False)
    target: Hashable | None = None
    offset: str | None = None
    pseudo_labels: str | Sequence[str] | None = None
    pseudo_weight: float = 1.0
    pseudo_confidence: float | None = None
    multi_output: bool = False
    allow_test_rows: bool = False

    def __post_init__(self) -> None:
        _check_estimator(self)
        _check_options(self)
        if self.features is not None:
            object.__setattr__(self, "features", _check_features(self.features))

    def prepare(self, level: LevelData) -> list[PreparedEstimator]:
        """Check the model against a level's data. `Stack` calls this."""
        dataset, folds = level.dataset, level.folds
        _check_combination(self, dataset)
        targets = _targets(self, dataset)
        spec = self._spec(dataset)
        _check_task(self, targets[0])
        _check_fit_params(self, dataset)
        data, data_test = (None, None) if self.data is None else dataset.member_tables(*self.data)
        log = _learns_log(self, dataset)
        refit = folds.forward if self.refit is None else self.refit
        row_filter = None if self.train_on is None else RowFilter.of(self.train_on, dataset)
        with_groups = spec.patience or is_function(self.estimator) or is_ranker(self._last)

        prepared = []
        for number, target in enumerate(targets):
            train = self.batch(level.train, number, data)
            test = Batch(None) if level.test is None else self.batch(level.test, number, data_test)
            _check_columns(self, train.X, level)
            _check_rows(target, row_filter, level)
            one = self._prepared_class(dataset, target)(
                spec=spec,
                X=train.X,
                X_test=test.X,
                target=target,
                weights=dataset.weights,
                log=log,
                n_seeds=self.seeds,
                refit=bool(refit) and level.predicts,
                refit_factor=float(refit or 1),
                offset=train.offset,
                offset_test=test.offset,
                row_filter=row_filter,
                is_auxiliary=self.target is not None,
                groups=dataset.groups if with_groups else None,
                forward=folds.forward,
                times=folds.times,
                stopping=level.stopping,
            )
            if self.extra_rows is not None:
                one = replace(one, extra=read_extra_rows(self, one, level, data))
            if self.pseudo_labels is not None:
                one = replace(one, pseudo=self._pseudo_rows(one, level, number, data_test))
            prepared.append(one)
        return prepared

    def batch(self, inputs: Inputs, target: int, data: Table | None = None) -> Batch:
        """The rows as the model sees them for one target. ``data`` is one of ``data=``."""
        dataset, number = inputs.dataset, self._column_of(target)
        # Under a log metric, an estimator gets the predictions below on the log1p scale too.
        wants_logs = not is_function(self.estimator) if self.log_target is None else self.log_target
        log_inputs = dataset.metric.log and wants_logs
        X = inputs.table(number, log=log_inputs, features=self.features, X=data)
        offset = None
        if self.offset is not None:
            log = _learns_log(self, dataset)
            offset = offset_for(self.offset, inputs, number, self._last, log=log)
        return Batch(X, offset, inputs.meta if is_function(self.estimator) else None)

    @property
    def teachers(self) -> Sequence[str]:
        """The names of the members whose pseudo-labels it learns."""
        names = self.pseudo_labels or ()
        return [names] if isinstance(names, str) else list(names)

    @property
    def stops_early(self) -> bool:
        return patience_of(self) is not None

    def needs_nesting(self, members: Collection[str], passthrough: bool, dataset: Dataset) -> bool:
        if self.offset is not None or self.teachers:
            return True
        # A function could learn from the meta columns, unless it only post-processes.
        uses_fold = is_function(self.estimator) and introspection.uses_first_argument(
            self.estimator
        )
        if uses_fold and dataset.meta is not None:
            return True
        if self.features is None:
            return passthrough or self.data is not None
        stacked = {*members, *(f"{one}_{column}" for one in members for column in dataset.columns)}
        return not stacked.issuperset(self.features)

    def why_cannot_predict(self) -> str | None:
        return "it has its own data=" if self.data else None

    @property
    def _last(self) -> BaseEstimator:
        return last_step(self.estimator)

    def _column_of(self, target: int) -> int | None:
        """Which target's predictions it sees. A fit that serves all targets sees all."""
        return None if self.multi_output or self.target is not None else target

    def _spec(self, dataset: Dataset) -> EstimatorSpec:
        patience = patience_of(self)
        scores_epochs = patience and is_function(self.estimator) and self.target is None
        return EstimatorSpec(
            clone(self.estimator),
            dict(self.fit_params or {}),
            patience,
            encode=self.encode,
            train_on=self.train_on if callable(self.train_on) else None,
            kind=self.kind,
            metric=dataset.metric if scores_epochs else None,
        )

    def _prepared_class(self, dataset: Dataset, target: Target) -> Callable[..., PreparedEstimator]:
        if is_function(self.estimator):
            learns_all = target.y.ndim == 2
            return partial(
                PreparedFunction,
                meta=dataset.meta,
                predictor_meta=dataset.predictor_meta,
                meta_test=dataset.meta_test,
                metric_data=dataset.metric_data,
                target_names=dataset.columns if learns_all else [target.name],
                target_weights=dataset.target_weights if learns_all else None,
            )
        if booster := booster_for(self._last):
            return partial(PreparedBooster, booster=booster)
        return PreparedEstimator

    def _pseudo_rows(
        self, prepared: PreparedEstimator, level: LevelData, target: int, data: Table | None
    ) -> PseudoRows:
        if level.pseudo is None:
            raise KstackError("pseudo_labels= labels the test rows. Give the stack a test table.")
        number = self._column_of(target)
        predicted = teacher_predictions(level, self.teachers, number, log=prepared.log)
        if introspection.needs_positive_target(self._last):
            predicted = np.maximum(predicted, _TINY)
        return pseudo_rows(
            self.batch(level.pseudo, target, data),
            predicted,
            prepared.target,
            classifies=prepared.response.classifies,
            soft=takes_soft_labels(self.estimator, prepared.X, self.fit_params or {}),
            weight=self.pseudo_weight,
            confidence=self.pseudo_confidence,
        )


def patience_of(model: Model) -> int | None:
    """The patience in rounds, if the member is stopped early."""
    last = last_step(model.estimator)
    if is_function(last):
        if introspection.is_generator(last):
            return model.early_stopping or ALL_EPOCHS
        # A lambda may return a generator.
        if model.early_stopping and introspection.function_name(last) != "lambda":
            raise KstackError(
                "early_stopping= needs a function that yields a predictor after each epoch, and "
                "this one returns. Yield, or stop it yourself on fold.split()."
            )
        return model.early_stopping
    booster = booster_for(last)
    if booster is None:
        if model.early_stopping:
            raise KstackError(
                "early_stopping= is for generators, and for XGBoost, LightGBM and CatBoost, bare "
                f"or as a pipeline's last step, and this is {type(last).__name__}. Use its own "
                "options instead."
            )
        return None
    fit_params = without_step_prefixes(model.fit_params)
    patience = model.early_stopping or booster.patience(last, fit_params)
    if patience and (reason := booster.why_cannot_stop(last)):
        raise KstackError(f"It cannot be stopped early. {reason}")
    return patience


# What it learns.


def _targets(model: Model, dataset: Dataset) -> Sequence[Target]:
    """What each of the model's fits on a fold learns."""
    if model.target is not None:
        return [_auxiliary_target(model, dataset)]
    if not model.multi_output or len(dataset.targets) == 1:
        return dataset.targets
    y = np.column_stack([target.y for target in dataset.targets])
    classes = np.arange(2) if dataset.task == "binary" else None
    known = dataset.has_labels(np.arange(dataset.n_rows))
    has_any, has_all = np.asarray(known.any(axis=1)), np.asarray(known.all(axis=1))
    if has_all.all():
        return [Target("all targets", dataset.task, y, classes)]
    if is_function(model.estimator):
        return [Target("all targets", dataset.task, np.where(known, y, np.nan), classes, has_any)]
    if model.train_on is None and (has_any != has_all).any():
        raise KstackError(
            "Under multi_output=True an estimator learns only rows that have every label, and some "
            "lack one. Leave the option out, write a function, which gets NaN for them, or say "
            "that you mean it with train_on= a mask of those rows."
        )
    return [Target("all targets", dataset.task, y, classes, has_all)]


def _auxiliary_target(model: Model, dataset: Dataset) -> Target:
    column = dataset.meta_column(model.target, "target=").set_axis(dataset.ids)
    declared = introspection.estimator_type(last_step(model.estimator))
    if declared == "classifier":
        target = make_partial_target(column, None, ("binary", "multiclass"))
    elif declared == "regressor" or is_ranker(last_step(model.estimator)):
        target = make_partial_target(column, "regression", None)
    else:
        target = make_partial_target(column, None, None)
    if target.task == "multiclass" and (
        dataset.task != "multiclass" or target.n_outputs != dataset.n_outputs
    ):
        raise KstackError(
            f"target={model.target!r} has {target.n_outputs} classes, and a member gives one "
            "number for each row, or one for each of the stack's classes. Use a regressor, or make "
            "a column of 0 and 1 for each class, and a member for each of those."
        )
    return target


def _learns_log(model: Model, dataset: Dataset) -> bool:
    if model.log_target is not None:
        return model.log_target
    transforms = introspection.transforms_target(model.estimator)
    last = last_step(model.estimator)
    has_own_scale = is_function(last) or is_ranker(last) or model.target is not None
    return dataset.metric.log and not transforms and not has_own_scale


# The checks that need no data.


def _check_estimator(model: Model) -> None:
    estimator = model.estimator
    if isinstance(estimator, type):
        name = estimator.__name__
        raise KstackError(f"{name} is a class. Pass an instance: {name}().")
    if is_function(estimator):
        try:
            inspect.signature(estimator, follow_wrapped=False).bind(None, **model.fit_params or {})
        except (TypeError, ValueError) as error:
            raise KstackError(
                f"A member's function takes one Fold, and {introspection.function_name(estimator)} "
                f"cannot be called so ({error}). Set its other arguments with functools.partial."
            ) from error
    elif not hasattr(estimator, "fit"):
        raise KstackError(
            f"A member needs fit and predict methods, and {type(estimator).__name__} "
            "has no fit. Pass an estimator, a function of a Fold, a Model or a combiner."
        )
    for part in iter_estimators(estimator):
        if (package_of(part), type(part).__name__) == ("catboost", "CatBoost"):
            raise KstackError(
                "catboost.CatBoost(params) is neither a classifier nor a regressor. Use "
                "CatBoostClassifier(**params) or CatBoostRegressor(**params)."
            )


def _check_options(model: Model) -> None:
    for option in ("log_target", "multi_output", "allow_test_rows"):
        if (value := getattr(model, option)) not in (None, True, False):
            raise KstackError(f"{option}={value!r} must be True, False or None.")
    if model.refit is not None and not (model.refit == 0 or _is_positive(model.refit)):
        raise KstackError(
            f"refit={model.refit!r} must be True, False, None, or a multiplier such as 1.25."
        )
    if not _is_count(model.seeds):
        raise KstackError(f"seeds={model.seeds!r} must be how many seeds to average, such as 3.")
    if model.early_stopping is not None and not _is_count(model.early_stopping):
        raise KstackError(
            f"early_stopping={model.early_stopping!r} must be a patience in rounds, such as 100."
        )
    if model.data is not None and not _has_length(model.data, 2):
        raise KstackError("data= takes a pair: (X, X_test).")
    if model.extra_rows is not None and not _has_length(model.extra_rows, 2, 3):
        raise KstackError("extra_rows= takes a pair, (X, y), or (X, y, weight).")
    for option, choices in (("kind", get_args(Kind)), ("encode", get_args(Encoding))):
        if (value := getattr(model, option)) not in (None, *choices):
            raise KstackError(f"There is no {option}={value!r}. {suggest(value, choices)}")
    if model.kind is not None and not is_function(model.estimator):
        raise KstackError("kind= is for a function. An estimator's methods say what it predicts.")
    if not isinstance(model.offset, str | None):
        raise KstackError("offset= takes the name of a member on a lower level.")
    if not isinstance(model.target, str | int | None):
        raise KstackError("target= takes the name of one of the stack's meta columns.")
    _check_pseudo_options(model)


def _check_pseudo_options(model: Model) -> None:
    names, confidence = model.pseudo_labels, model.pseudo_confidence
    if names is None:
        if model.pseudo_weight != 1 or confidence is not None:
            raise KstackError("pseudo_weight= and pseudo_confidence= need pseudo_labels=.")
        return
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not (isinstance(names, str) or is_list) or not names:
        raise KstackError("pseudo_labels= takes the name of a member, or a list of names.")
    if not _is_positive(model.pseudo_weight):
        raise KstackError(f"pseudo_weight={model.pseudo_weight!r} must be above zero, such as 0.5.")
    if confidence is not None and not (_is_positive(confidence) and confidence <= 1):
        raise KstackError(f"pseudo_confidence={confidence!r} must be a probability, such as 0.9.")


def _check_features(given: Iterable[Hashable]) -> list[Hashable]:
    if not isinstance(given, Iterable):
        raise KstackError(
            f"features= takes a list of columns, not {type(given).__name__!r}. "
            "To pick or make columns with a function, start a pipeline with "
            "FunctionTransformer(function)."
        )
    # A copy, since a notebook goes on to edit the list that it passed.
    features: list[Hashable] = [given] if isinstance(given, str) else list(given)
    if not features or len(set(features)) < len(features):
        raise KstackError("features= must name at least one column, and each only once.")
    return features


def _has_length(value: object, *lengths: int) -> bool:
    return isinstance(value, tuple | list) and len(value) in lengths


def _is_positive(value: object) -> bool:
    return isinstance(value, Real | np.bool_) and 0 < float(value) < np.inf


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


# The checks against a level's data.


def _check_combination(model: Model, dataset: Dataset) -> None:
    """Refuse options that make no sense together."""
    last, several = last_step(model.estimator), model.multi_output and len(dataset.targets) > 1
    if model.teachers and (model.target is not None or is_ranker(last)):
        raise KstackError(
            "pseudo_labels= gives labels of the stack's target, with no query, so it suits neither "
            "target= nor a ranker. Leave one of them out."
        )
    if model.pseudo_confidence is not None and dataset.task == "regression":
        raise KstackError("pseudo_confidence= is for classes. For values, use pseudo_weight=.")
    if model.target is not None and model.multi_output:
        raise KstackError(
            "target= is one column, and multi_output=True all the targets. Choose one."
        )
    if model.target is not None and model.offset is not None and dataset.n_outputs > 1:
        raise KstackError("target= is one column, and offset= has several here. Leave one out.")
    if several and (is_ranker(last) or not introspection.supports_several_targets(last)):
        raise KstackError(
            f"{type(last).__name__} learns one target at a time. Leave out multi_output=True."
        )
    if model.refit and model.refit != 1 and not (booster_for(last) or model.stops_early):
        raise KstackError(
            f"refit={model.refit!r} multiplies the rounds of a booster or a generator, and this "
            "is neither. Use refit=True."
        )
    if is_ranker(last) and dataset.groups is None:
        raise KstackError(
            "A ranker needs each row's query. Name that column in the stack's groups=."
        )
    if model.encode == "category" and introspection.is_skorch(last) and last is model.estimator:
        raise KstackError("A skorch network takes only numbers. Use encode='ordinal' or 'onehot'.")


def _check_task(model: Model, target: Target) -> None:
    last = last_step(model.estimator)
    if model.log_target and (
        target.task != "regression" or is_ranker(last) or np.nanmin(target.y) <= -1
    ):
        raise KstackError("log_target=True needs a regression target that stays above -1.")
    if is_function(last):
        _check_function_task(model, target)
        return
    classifies, name = ResponseMethod.of(last, target).classifies, type(last).__name__
    if classifies and target.classes is None:
        raise KstackError(
            f"{name} is a classifier, and {target.name!r} is read as regression. "
            "Use a regressor, or give the stack task='multiclass' or a classification metric."
        )
    if is_ranker(last) and target.task == "multiclass":
        raise KstackError(
            f"{name} is a ranker, and {target.name!r} is read as {len(target.labels)} classes. "
            "Give the stack a metric such as 'ndcg@10'."
        )
    if not classifies and target.task == "multiclass":
        raise KstackError(
            f"{name} is a regressor, and {target.name!r} is read as "
            f"{len(target.labels)} classes. Use a classifier, or give the stack task='regression'."
        )
    if model.offset is not None:
        check_offset(last, target, without_step_prefixes(model.fit_params))


def _check_function_task(model: Model, target: Target) -> None:
    regression, kinds = target.task == "regression", KINDS[target.task]
    if model.kind not in (None, *kinds):
        raise KstackError(
            f"kind={model.kind!r} does not suit a {target.task} target. {suggest(None, kinds)}"
        )
    if model.offset is not None and (not regression or model.kind == "rank"):
        raise KstackError(
            "A function with offset= learns the residuals of values. For classes, leave it out: "
            f"the predictions of {model.offset!r} are among the columns of fold.X."
        )


def _check_rows(target: Target, row_filter: RowFilter | None, level: LevelData) -> None:
    """Refuse a split that leaves nothing to learn."""
    mask = None if row_filter is None else row_filter.mask
    if mask is None and target.labelled is None:
        return
    for number, (train, _) in enumerate(level.folds.splits):
        rows = target.labelled_rows(train)
        if not len(rows) or (mask is not None and not mask[rows].any()):
            kept = " that train_on= keeps" if len(rows) else ""
            raise KstackError(
                f"Fold {number} has no training row with a label of {target.name!r}{kept}. "
                "Use other folds, or more rows."
            )


def _sets_last_steps_weights(model: Model) -> bool:
    """Whether ``fit_params`` has weights for the estimator that predicts, and not another step."""
    prefix, estimator = "", model.estimator
    while is_pipeline(estimator):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    names = [name for name in model.fit_params or {} if name.endswith("sample_weight")]
    return any(name == "sample_weight" or name.startswith(prefix) for name in names)


def _check_fit_params(model: Model, dataset: Dataset) -> None:
    given = without_step_prefixes(model.fit_params)
    last = last_step(model.estimator)
    per_row = [
        name
        for name, value in (model.fit_params or {}).items()
        if is_per_row(value, dataset.n_rows) and name != "sample_weight"
    ]
    if per_row and (model.extra_rows is not None or model.teachers):
        added = "extra_rows" if model.extra_rows is not None else "pseudo-labelled rows"
        raise KstackError(f"fit_params has {some(per_row)} for each row, but not for {added}.")
    if is_function(last):
        return
    if eval_sets := [name for name in _EVAL_SETS if name in given]:
        raise KstackError(
            f"fit_params has {some(eval_sets)}. Stopping on rows that are also scored flatters the "
            "score, so kstack picks them itself: use Model(..., early_stopping=100)."
        )
    if offsets := [name for name in _OFFSETS if name in given]:
        raise KstackError(
            f"fit_params has {some(offsets)}, which would be missing from its predictions. Make it "
            "a member of a lower level, and name that in Model(..., offset=)."
        )
    if is_ranker(last) and (queries := [name for name in _QUERIES if name in given]):
        raise KstackError(f"fit_params has {some(queries)}. A ranker gets the stack's groups=.")
    adds_weights = model.pseudo_weight != 1 or len(model.extra_rows or ()) == 3
    if adds_weights and any(name.endswith("__sample_weight") for name in model.fit_params or {}):
        raise KstackError(
            "fit_params sets a step's sample_weight, which would replace the weight of its extra "
            "or pseudo-labelled rows. Leave one of them out."
        )
    if (dataset.weights is None and not adds_weights) or introspection.accepts_weights(last):
        return
    if dataset.weights is not None and not _sets_last_steps_weights(model):
        raise KstackError(
            f"The stack has sample weights, and {type(last).__name__}.fit does not take them. To "
            "fit it unweighted, use Model(..., fit_params={'sample_weight': None})."
        )
    if adds_weights:
        raise KstackError(
            f"{type(last).__name__}.fit takes no sample weights, so leave out the weight of its "
            "extra or pseudo-labelled rows."
        )


def _check_columns(model: Model, X: Table, level: LevelData) -> None:
    if X.shape[1] == 0:
        raise KstackError("It has no features: the table holds only the target and the id.")
    sees_stacks_features = model.data is None and (level.passthrough or not level.below)
    for name, reason in level.dataset.shift.unusable.items():
        if sees_stacks_features and (model.features is None or name in model.features):
            raise KstackError(
                f"Column {name!r} {reason}, so the score would not hold for the test rows. "
                "Put the column right, drop it from both tables, or leave it out with "
                "Model(..., features=[...])."
            )
    as_it_is = takes_raw_table(model.estimator) or is_function(model.estimator)
    if as_it_is or model.encode == "none" or not isinstance(X, pd.DataFrame):
        return
    raw_columns: Collection[Hashable] = ()
    if booster := booster_for(model.estimator):
        fit_params = without_step_prefixes(model.fit_params)
        raw_columns = booster.input_tags(model.estimator, list(X.columns), fit_params).raw_columns
    refuse_collections(X, raw_columns)
