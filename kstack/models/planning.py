"""From a `Model` to its jobs, with every check that needs no fit."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor

from kstack.messages import KstackError, count, some
from kstack.models.anatomy import fresh, last_step, parts
from kstack.models.boosters import booster_for
from kstack.models.extra_rows import (
    Ties,
    find_contemporaries,
    find_copies,
    find_group_members,
    usable_with,
)
from kstack.models.fitting import EstimatorJob, Recipe, by_own_names, is_per_row
from kstack.models.learner import takes_raw_table
from kstack.models.model import Model
from kstack.models.outputs import Lesson
from kstack.models.prepare import refuse_collections
from kstack.problem.columns import column_for, column_named, names_in, without
from kstack.problem.inputs import Inputs
from kstack.problem.metrics import takes_weights
from kstack.problem.problem import Problem
from kstack.problem.tables import align, as_table, parsing_like, select
from kstack.problem.types import Array, Table

_OWN_VALIDATION = ("eval_set", "eval_X", "X_val", "early_stopping_rounds")
_OFFSETS = ("init_score", "base_margin", "baseline")


def plan_jobs(model: Model, inputs: Inputs) -> list[EstimatorJob]:
    """One job for each target."""
    problem = inputs.problem
    recipe = Recipe(fresh(model.estimator), dict(model.fit_params or {}), patience_of(model))
    _check_task(recipe.estimator, problem)
    _check_fit_params(model, problem)
    own = None if model.data is None else problem.own_tables(*model.data)
    log = _learns_log(model, problem)
    refit = inputs.folds.forward if model.refit is None else model.refit

    jobs = []
    for number, target in enumerate(problem.targets):
        X, X_test = tables_for(model, inputs, number, own)
        if own is None:
            inputs.refuse_unusable(model.features)
        if X.shape[1] == 0:
            raise KstackError("It has no features: the table holds only the target and the id.")
        _check_columns(model, X)
        extra, ties = _extra_rows(model, inputs, X, own, number, log)
        # Ties are part of the cache key, so they are left out where they change no fit.
        if not recipe.patience and all(
            usable_with(train, [tie], len(tie[1])).all()
            for tie in ties
            for train, _ in inputs.folds.splits
        ):
            ties = ()
        jobs.append(
            EstimatorJob(
                recipe=recipe,
                target=target,
                weights=problem.weights,
                log=log,
                n_seeds=model.seeds,
                refit=refit and inputs.predicts,
                n_test=problem.n_test,
                X=X,
                X_test=X_test,
                extra=extra,
                extra_ties=ties,
                groups=problem.groups if recipe.patience else None,
                forward=inputs.folds.forward,
                times=inputs.folds.times,
            )
        )
    return jobs


def tables_for(
    model: Model, inputs: Inputs, target: int, own: tuple[Table, Table | None] | None = None
) -> tuple[Table, Table | None]:
    """The training and test tables that a member sees for one target."""
    log = inputs.problem.metric.log and model.log_target is not False
    if own is None and inputs.problem.uses_id_parts(model.features):
        own = inputs.problem.with_id_parts
    X, X_test = inputs.tables(target, log=log, features=own)
    if model.features is None:
        return X, X_test
    names = inputs.expand(model.features, target)
    return inputs.select(X, names), None if X_test is None else inputs.select(X_test, names)


def patience_of(model: Model) -> int | None:
    """The patience in rounds, if the member is stopped early."""
    last = last_step(model.estimator)
    booster = booster_for(last)
    patience = model.early_stopping or (
        booster.patience(last, by_own_names(model.fit_params)) if booster else None
    )
    if patience and booster is None:
        raise KstackError(
            "early_stopping= is for XGBoost, LightGBM and CatBoost, bare or as a pipeline's last "
            f"step, and this is {type(last).__name__}. Use its own options instead."
        )
    if patience and booster and (reason := booster.why_cannot_stop(last)):
        raise KstackError(f"It cannot be stopped early. {reason}")
    return patience


def _check_columns(model: Model, X: Table) -> None:
    if takes_raw_table(model.estimator) or not isinstance(X, pd.DataFrame):
        return
    booster, fit_params = booster_for(model.estimator), by_own_names(model.fit_params)
    diet = booster.diet(model.estimator, list(X.columns), fit_params) if booster else None
    refuse_collections(X, diet.untouched if diet else ())


def _check_task(estimator: Any, problem: Problem) -> None:
    last, target = last_step(estimator), problem.targets[0]
    classifies = Lesson.of(last, target).classifies
    if classifies and target.classes is None:
        raise KstackError(
            f"{type(last).__name__} is a classifier, and {target.name!r} is read as regression. "
            "Use a regressor, or give the stack task='multiclass' or a classification metric."
        )
    if not classifies and target.task == "multiclass":
        raise KstackError(
            f"{type(last).__name__} is a regressor, and {target.name!r} is read as "
            f"{len(target.labels)} classes. Use a classifier, or give the stack task='regression'."
        )


def _check_fit_params(model: Model, problem: Problem) -> None:
    given = by_own_names(model.fit_params)
    last = last_step(model.estimator)
    if own := [name for name in _OWN_VALIDATION if name in given]:
        raise KstackError(
            f"fit_params has {some(own)}. Stopping on rows that are also scored flatters the "
            "score, so kstack picks them itself: use Model(..., early_stopping=100)."
        )
    if offsets := [name for name in _OFFSETS if name in given]:
        raise KstackError(
            f"fit_params has {some(offsets)}, which would be missing from its predictions. Give it "
            "that as a feature, or fit it in your own loop and use add_predictions()."
        )
    # A wrapper hands its weights on by a name that a pipeline inside it does not take.
    weighable = takes_weights(last.fit) and not takes_raw_table(last)
    if problem.weights is not None and "sample_weight" not in given and not weighable:
        raise KstackError(
            f"The stack has sample weights, and {type(last).__name__}.fit does not take them. To "
            "fit it unweighted, use Model(..., fit_params={'sample_weight': None})."
        )
    per_row = [
        name
        for name, value in (model.fit_params or {}).items()
        if is_per_row(value, problem.n_rows)
    ]
    if model.extra_rows is not None and set(per_row) - {"sample_weight"}:
        raise KstackError(f"fit_params has {some(per_row)} for each row, but not for extra_rows.")


def _learns_log(model: Model, problem: Problem) -> bool:
    if model.log_target is None:
        transforms = any(isinstance(p, TransformedTargetRegressor) for p in parts(model.estimator))
        return problem.metric.log and not transforms
    if model.log_target and (
        problem.task != "regression" or min(target.y.min() for target in problem.targets) <= -1
    ):
        raise KstackError("log_target=True needs a regression target that stays above -1.")
    return model.log_target


def _extra_rows(
    model: Model,
    inputs: Inputs,
    like: Table,
    own: tuple[Table, Table | None] | None,
    number: int,
    log: bool,
) -> tuple[tuple[Table, Array] | None, Sequence[Ties]]:
    """The extra rows as the member sees them, and their ties to the training rows."""
    if model.extra_rows is None:
        return None, ()
    if inputs.below:
        raise KstackError("extra_rows= is for level 1: the level below has not predicted them.")
    problem, (source, y) = inputs.problem, model.extra_rows
    target, where = problem.targets[number], "extra_rows"
    whole = inputs.tables(number, features=own)[0]
    # A member's own tables need not have the stack's types under the same names.
    types = problem.types if own is None else replace(problem.types, columns={})
    table = as_table(source, where, parsing_like(whole, types, names_in(problem.ids.name)))
    X = unselected = without(table, problem.reserved, problem.X)
    if problem.id_parts and own is None and problem.uses_id_parts(model.features):
        ids = pd.Index(column_for(table, problem.ids.name, "id", where))
        X = pd.concat([X, problem.id_parts.table(ids)], axis=1)
    if model.features is not None and not isinstance(X, pd.DataFrame):
        X = select(X, model.features)
    if isinstance(y, pd.DataFrame) and (y := column_named(y, target.name)) is None:
        raise KstackError(f"The y of extra_rows lacks the column {target.name!r}.")
    y = np.asarray(y)[:, number] if np.shape(y)[1:] == (len(problem.targets),) else y
    if np.shape(y) != (X.shape[0],):
        raise KstackError(
            f"extra_rows has {count(X.shape[0], 'row')} and a y of shape {np.shape(y)}."
        )
    y = target.encode(pd.Series(np.asarray(y)), "The y of extra_rows")
    if log and y.min() <= -1:
        raise KstackError("The y of extra_rows goes below -1, so it has no logarithm.")
    X = align(X, like, types, where)
    ties = find_copies(whole, unselected, like, X, types)
    groups, names = problem.groups, problem.group_names
    if groups is not None and names is not None:
        column = _extra_column(table, names.name, problem)
        if column is not None:
            ties += find_group_members(groups, names, column)
    if problem.time is not None and inputs.folds.forward:
        column = _extra_column(table, problem.time.name, problem)
        if column is not None:
            like = problem.time.to_frame()
            times = align(column.to_frame(problem.time.name), like, problem.types, where)
            ties += find_contemporaries(problem.time, times.iloc[:, 0])
    return (X, y), ties


def _extra_column(table: Table, name: Hashable, problem: Problem) -> pd.Series | None:
    """A column of the extra rows, or a part of their ids."""
    if name is None:
        return None
    if problem.id_parts and name in problem.id_parts.names:
        ids = column_named(table, problem.ids.name)
        return None if ids is None else problem.id_parts.table(pd.Index(ids))[name]
    return column_named(table, name)
