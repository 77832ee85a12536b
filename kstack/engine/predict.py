"""Predicting new rows with the models that a run has kept."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from kstack._typing import Array
from kstack.data.dataset import Dataset
from kstack.engine.levels import AnyMember, Levels, interface_of
from kstack.engine.reads import ReadChecker, describe
from kstack.engine.results import Results
from kstack.engine.tracing import Trace
from kstack.exceptions import KstackError
from kstack.members.base import Inputs
from kstack.members.imported import Imported
from kstack.messages import notice, some
from kstack.scoring.predictions import Predictions, normalize_rows

#: Threads would take longer to start than this many rows take to predict.
_FEW_ROWS = 10_000


def predict_rows(
    results: Results, names: Collection[str], X: object, cores: int = 1
) -> dict[str, Predictions]:
    """The members in ``names``, with their predictions for the rows ``X`` as ``.test``."""
    needed = require_models(results, names)
    predicted = _predict(
        results, needed, results.dataset.with_test(X, "The table to predict"), cores
    )
    return {name: predicted[name] for name in names}


def fill_test_predictions(results: Results, names: Collection[str], cores: int) -> None:
    """Predict the test rows for those of ``names`` that lack them, as after ``load(test=...)``."""
    if results.dataset.X_test is None:
        return
    lacking = [name for name in names if results[name].test is None]
    needed = {name for name in _with_inputs(results, lacking) if results[name].test is None}
    if needed:
        _check_models(results, needed)
        results.predictions.update(_predict(results, needed, results.dataset, cores))


def require_models(results: Results, names: Collection[str]) -> set[str]:
    """The members that new rows pass through to reach ``names``, once it is clear that they can."""
    needed = _with_inputs(results, names)
    _check_models(results, needed)
    return needed


def warn_if_unable(levels: Levels) -> None:
    """Name the members that will not be able to predict new rows."""
    if unable := _unable(levels.members):
        notice(
            f"{some(unable, 10)} cannot predict new rows. The stack still can, if the level above "
            "gives them no weight."
        )


def refuse_edited_code(results: Results, names: Collection[str]) -> None:
    """Refuse models whose code, or a global that it reads, has changed since they were fitted."""
    if not results.dataset.has_features:
        return  # A loaded stack has its own copy of the code, which nothing can edit.
    if edited := [name for name in names if results.models[name][0].is_outdated]:
        raise KstackError(
            f"The code of {some(edited)}, or a global that it reads, has changed since the fit. "
            "Put it back, or call run(keep_models=True)."
        )


def _unable(members: Mapping[str, AnyMember]) -> list[str]:
    """Each of some members that cannot predict new rows, with the reason."""
    unable = []
    for name, member in members.items():
        if isinstance(member, Imported):
            unable.append(f"{name!r} (imported)")
        elif reason := interface_of(member).why_cannot_predict():
            unable.append(f"{name!r} ({reason})")
    return unable


def _with_inputs(results: Results, names: Collection[str]) -> set[str]:
    """Some members, and all those below that have any weight in them."""
    levels, needed = results.levels, set(names)
    for number, level in reversed(list(levels)):
        for name in needed & level.to_fit.keys():
            weights = results[name].weights
            needed |= {
                one for one in levels.seen_by(number) if weights is None or weights[one] != 0
            }
    return needed


def _check_models(results: Results, needed: Collection[str]) -> None:
    members = {name: member for name, member in results.levels.members.items() if name in needed}
    if unable := _unable(members):
        raise KstackError(
            f"{some(unable, 10)} cannot predict new rows. Remove them, or leave them out of the "
            "level above with inputs=, and call run(keep_models=True)."
        )
    if not_kept := [name for name in members if name not in results.models]:
        raise KstackError(
            f"The fitted models of {some(not_kept)} were not kept. Call run(keep_models=True)."
        )
    refuse_edited_code(results, members)


def _predict(
    results: Results, needed: Collection[str], dataset: Dataset, cores: int
) -> dict[str, Predictions]:
    """The ``needed`` members' predictions for a dataset's test rows, level by level."""
    levels, predicted = results.levels, dict[str, Predictions]()
    cores = cores if dataset.n_test > _FEW_ROWS else 1

    def test_predictions(name: str) -> Array:
        member = predicted.get(name, results[name])
        if member.dataset is dataset and member.test is not None:
            return member.test
        return np.zeros((dataset.n_test, *member.oof.shape[1:]))  # It has no weight.

    for number, level in levels:
        members = {name: member for name, member in level.to_fit.items() if name in needed}
        if not members:
            continue
        below = {name: test_predictions(name) for name in levels.seen_by(number)}
        inputs = Inputs(
            dataset=dataset,
            is_test=True,
            below={name: results[name] for name in below},
            predictions=below,
            passthrough=level.passthrough,
            all_targets=level.all_targets,
        )
        for name, member in members.items():
            with _checking_reads(results, name):
                by_target = [
                    ensemble.predict(interface_of(member).batch(inputs, target), cores)
                    for target, ensemble in enumerate(results.models[name])
                ]
            test = normalize_rows(dataset.from_targets(by_target), results[name].kind, dataset)
            predicted[name] = results[name].with_test(test, dataset)
    return predicted


@contextmanager
def _checking_reads(results: Results, name: str) -> Iterator[None]:
    """Refuse predictions that read a file or a variable which has changed since the fit.

    One that only the fit read may change freely.
    """
    of_fits = {read: found for one in results.models[name] for read, found in one.reads.items()}
    if not of_fits:
        yield
        return
    with Trace() as trace:
        yield
    read_again = {read: found for read, found in of_fits.items() if read in trace.reads}
    if changed := ReadChecker().first_change(read_again):
        text = f"{name!r} reads {describe(changed)}, which has changed since the fit."
        if results.dataset.has_features:
            raise KstackError(f"{text} Put it back, or call run(keep_models=True).")
        notice(text)  # A loaded stack cannot be fitted again, and may be on another machine.
