"""From the fits of a member's seeds and folds to its `Predictions`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.parallel import Parallel, delayed

from kstack.engine.fingerprint import UnreadableError, fingerprint
from kstack.engine.reads import Reads, TracedFit
from kstack.problem.folds import Folds
from kstack.problem.inputs import Inputs
from kstack.problem.job import Fit, Job
from kstack.problem.kinds import narrow
from kstack.problem.predictions import Predictions
from kstack.problem.problem import Problem, side_by_side
from kstack.problem.types import Array, Kind

#: Predictions with more numbers than this are held in float32.
_LARGE = 1_000_000


@dataclass(frozen=True)
class Models:
    """The fitted models that predict one target's new rows together."""

    models: Sequence[Callable[[Any], Array]]
    log: bool
    suit_threads: bool
    recipe: Any
    #: The user's code in the recipe, with the globals that it reads, as it was for the fits.
    code: str
    #: The files and environment variables that this code read for the fits.
    reads: Reads | None = None

    @property
    def outdated(self) -> bool:
        """Whether that code has been edited since. The models would run it as it is now."""
        return bool(self.code) and _code_of(self.recipe) != self.code

    def __call__(self, given: Any, cores: int) -> Array:
        parallel = Parallel(cores if self.suit_threads else 1, backend="threading")
        mean = _mean(parallel(delayed(model)(given) for model in self.models))
        return np.expm1(mean) if self.log else mean


@dataclass(frozen=True)
class Harvest:
    """All the fits of one job."""

    job: Job
    #: For each split, one fit for each seed.
    by_split: Sequence[Sequence[Fit]]
    refits: Sequence[Fit]

    @property
    def fold_fits(self) -> list[Fit]:
        return [fit for fits in self.by_split for fit in fits]

    @property
    def test_fits(self) -> Sequence[Fit]:
        """Those that predict the test rows."""
        return self.refits or self.fold_fits

    def arrays(self, folds: Folds) -> list[Array]:
        """The out-of-fold predictions, the test predictions, and then each split's own."""
        own = [_mean([fit.valid for fit in fits]) for fits in self.by_split]
        total = np.zeros((folds.n_rows, *own[0].shape[1:]))
        for (_, valid), values in zip(folds.splits, own, strict=True):
            total[valid] += values
        times = np.where(folds.times_validated, folds.times_validated, np.nan)
        test = _mean([fit.test for fit in self.test_fits])
        arrays = [(total.T / times).T, test, *own]
        return [np.expm1(array) for array in arrays] if self.job.log else arrays


def assemble(
    name: str, harvests: Sequence[Harvest], inputs: Inputs, *, fitted: bool, notes: Sequence[str]
) -> Predictions:
    """Average over seeds and folds, and put the targets side by side."""
    problem, folds = inputs.problem, inputs.folds
    fits = [fit for harvest in harvests for fit in (*harvest.fold_fits, *harvest.refits)]
    kind: Kind = "margin" if any(fit.kind == "margin" for fit in fits) else fits[0].kind
    oof, test, *own = (
        side_by_side(parts)
        for parts in zip(*(harvest.arrays(folds) for harvest in harvests), strict=True)
    )
    oof, test = (summing_to_one(values, kind, problem) for values in (oof, test))
    if oof.size > _LARGE:
        oof, test = narrow(oof), narrow(test)
    notes = list(notes)
    if any(fit.details.get("converged") is False for fit in fits):
        notes.append("did not converge")
    return Predictions(
        name=name,
        oof=oof,
        test=None if problem.X_test is None else test,
        kind=kind,
        problem=problem,
        folds=folds,
        source="fitted" if fitted else "cached",
        threshold=next(fit.threshold for fit in fits if fit.kind == kind),
        weights=_weights(harvests, inputs),
        seconds=sum(fit.seconds for fit in dict.fromkeys(fits)),
        notes=tuple(notes),
        caveats=tuple(dict.fromkeys(c for member in inputs.below for c in member.caveats)),
        by_split=own if folds.times_validated.max() > 1 else None,
        models=_models(harvests),
    )


def summing_to_one(values: Array, kind: Kind, problem: Problem) -> Array:
    """Boosters answer in float32, whose rows miss 1 by enough for scikit-learn to complain."""
    shares = problem.task == "multiclass" and kind == "probability"
    return values / values.sum(axis=1, keepdims=True) if shares else values


def _models(harvests: Sequence[Harvest]) -> list[Models] | None:
    if any(fit.model is None for harvest in harvests for fit in harvest.test_fits):
        return None
    return [_models_of(harvest.job, harvest.test_fits) for harvest in harvests]


def _models_of(job: Job, fits: Sequence[Fit]) -> Models:
    traced = [fit for fit in fits if isinstance(fit, TracedFit)]
    reads = {name: found for fit in traced for name, found in fit.reads.items()}
    models = [fit.model for fit in fits]
    return Models(models, job.log, job.suits_threads, job.recipe, _code_of(job.recipe), reads)


def _code_of(recipe: Any) -> str:
    try:
        return fingerprint(recipe).code
    except UnreadableError:
        return ""


def _mean(arrays: Sequence[Array]) -> Array:
    total = np.zeros(arrays[0].shape)
    for array in arrays:
        total += array
    return total / len(arrays)


def _weights(harvests: Sequence[Harvest], inputs: Inputs) -> pd.Series | None:
    fits = [fit for harvest in harvests for fit in harvest.test_fits]
    weights: list[Any] = [fit.details.get("weights") for fit in fits]
    if None in weights or {len(own) for own in weights} != {len(inputs.below)}:
        return None
    return pd.Series(
        np.mean(weights, axis=0), [member.name for member in inputs.below], name="weight"
    )
