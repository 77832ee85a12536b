"""New rows through a stack whose models were kept."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from kstack.engine.assemble import Models, summing_to_one
from kstack.engine.layout import Layout, Member
from kstack.engine.reads import ReadChecker, describe
from kstack.engine.run import Plan
from kstack.engine.tracing import Trace
from kstack.messages import KstackError, notice, some
from kstack.models.model import Model
from kstack.models.planning import tables_for
from kstack.problem.imported import Imported
from kstack.problem.inputs import Inputs
from kstack.problem.job import Fit
from kstack.problem.predictions import Predictions
from kstack.problem.problem import Problem, side_by_side
from kstack.problem.tables import take

#: Threads would take longer to start than this many rows take to predict.
_FEW_ROWS = 10_000


def apply(
    plan: Plan, results: Mapping[str, Predictions], names: Collection[str], X: Any, cores: int = 1
) -> dict[str, Predictions]:
    """The members in ``names``, with their predictions for the rows ``X`` as ``.test``."""
    layout = plan.layout
    needed = require_models(layout, results, names)
    made = _predict(
        layout, results, needed, plan.problem.with_test(X, "The table to predict"), cores
    )
    return {name: made[name] for name in names}


def fill_tests(
    plan: Plan, results: Mapping[str, Predictions], names: Collection[str], cores: int
) -> dict[str, Predictions]:
    """Those of ``names``, and of the members that they need, that lacked test predictions."""
    if plan.problem.X_test is None:
        return {}
    lacking = [name for name in names if results[name].test is None]
    needed = {n for n in _needed(plan.layout, results, lacking) if results[n].test is None}
    _check(plan.layout, results, needed)
    return _predict(plan.layout, results, needed, plan.problem, cores) if needed else {}


def require_models(
    layout: Layout, results: Mapping[str, Predictions], names: Collection[str]
) -> set[str]:
    """The members that new rows pass through to reach ``names``, once it is clear that they can."""
    needed = set(_needed(layout, results, names))
    _check(layout, results, needed)
    return needed


def in_use(kept: Mapping[str, Fit], results: Mapping[str, Predictions]) -> dict[str, Fit]:
    """Those of the kept fits whose models belong to ``results``."""
    each = [models for member in results.values() for models in member.models or ()]
    used = {id(model) for own in each if isinstance(own, Models) for model in own.models}
    return {key: fit for key, fit in kept.items() if id(fit.model) in used}


def warn_of_limits(layout: Layout) -> None:
    """Name the members that will not be able to predict new rows."""
    members = {name: one for _, level in layout for name, one in level.members.items()}
    if unable := [f"{name!r} ({why})" for name, one in members.items() if (why := _unable(one))]:
        notice(
            f"{some(unable, 10)} cannot predict new rows. The stack still can, if the level above "
            "gives them no weight."
        )


def _unable(member: Member) -> str | None:
    if isinstance(member, Imported):
        return "imported"
    return "it has its own data=" if isinstance(member, Model) and member.data else None


def _needed(
    layout: Layout, results: Mapping[str, Predictions], names: Collection[str]
) -> Iterator[str]:
    """Some members, and all those below that have any weight in them."""
    for name in names:
        yield name
        weights, number = results[name].weights, layout.number_of(name)
        below = () if name in layout[number].imports else layout.seen_by(number)
        used = [one for one in below if weights is None or weights[one] != 0]
        yield from _needed(layout, results, used)


def _check(layout: Layout, results: Mapping[str, Predictions], needed: Collection[str]) -> None:
    members = {name: layout.member(name) for name in layout.numbers if name in needed}
    if unable := [f"{name!r} ({why})" for name, one in members.items() if (why := _unable(one))]:
        raise KstackError(
            f"{some(unable, 10)} cannot predict new rows. Remove them, or leave them out of the "
            "level above with inputs=, and call run(keep_models=True)."
        )
    if unkept := [name for name in members if results[name].models is None]:
        raise KstackError(
            f"The fitted models of {some(unkept)} were not kept. Call run(keep_models=True)."
        )
    refuse_edited({name: results[name] for name in members})


def refuse_edited(results: Mapping[str, Predictions]) -> None:
    """Refuse models whose code, or a global that it reads, has changed since they were fitted."""
    # A loaded stack has its own copy of the code, which nothing can edit.
    each = {
        n: own.models[0] for n, own in results.items() if own.models and own.problem.has_features
    }
    if edited := [name for name, own in each.items() if isinstance(own, Models) and own.outdated]:
        raise KstackError(
            f"The code of {some(edited)}, or a global that it reads, has changed since the fit. "
            "Put it back, or call run(keep_models=True)."
        )


@contextmanager
def _same_reads(member: Predictions) -> Iterator[None]:
    """Refuse predictions that read a file or a variable which has changed since the fit.

    One that only the fit read may change freely.
    """
    each = [models for models in member.models or () if isinstance(models, Models)]
    fitted = {name: found for models in each for name, found in (models.reads or {}).items()}
    if not fitted:
        yield
        return
    with Trace() as trace:
        yield
    again = {name: found for name, found in fitted.items() if name in trace.reads}
    if changed := ReadChecker().first_change(again):
        problem = f"{member.name!r} reads {describe(changed)}, which has changed since the fit."
        if member.problem.has_features:
            raise KstackError(f"{problem} Put it back, or call run(keep_models=True).")
        notice(problem)  # A loaded stack cannot be fitted again, and may be on another machine.


def _predict(
    layout: Layout,
    results: Mapping[str, Predictions],
    needed: Collection[str],
    problem: Problem,
    cores: int,
) -> dict[str, Predictions]:
    # With no training rows, building a level's tables costs only what the new rows do.
    bare = replace(problem, X=take(problem.X, np.arange(0)))
    made: dict[str, Predictions] = {}

    def seen(name: str) -> Predictions:
        own = made.get(name, results[name])
        test = own.test
        if name not in made and (test is None or own.problem is not problem):
            test = np.zeros((problem.n_test, *own.oof.shape[1:]))  # It has no weight.
        return replace(own, oof=own.oof[:0], test=test)

    for number, level in layout:
        if not (names := [name for name in level.members if name in needed]):
            continue
        below = [seen(name) for name in layout.seen_by(number)]
        inputs = Inputs(bare, results[names[0]].folds, below, level.passthrough)
        for name in names:
            own, member = results[name], level.members[name]
            with _same_reads(own):
                by_target = [
                    models(
                        tables_for(member, inputs, target)[1]
                        if isinstance(member, Model)
                        else inputs.arrays("test", target),
                        cores if problem.n_test > _FEW_ROWS else 1,
                    )
                    for target, models in enumerate(own.models or ())
                ]
            test = side_by_side(by_target)
            made[name] = own.with_test(summing_to_one(test, own.kind, problem), problem)
    return made
