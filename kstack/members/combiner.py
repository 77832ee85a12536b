"""A combiner as a member of a level: the adapter between `Combiner` and the engine."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kstack._typing import Array, Batch, Kind, Rows
from kstack.combiners.base import Combiner, CombinerContext, MemberArrays
from kstack.combiners.weights import BestWeights
from kstack.data.dataset import join_targets
from kstack.data.folds import Folds
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members.base import FoldContext, FoldResult, Inputs, LevelData, Member, Prepared
from kstack.scoring.kinds import to_log
from kstack.scoring.predictions import Predictions, common_rows, normalize_rows


@dataclass(frozen=True)
class CombinerMember(Member):
    """Gives a combiner the predictions of the level below."""

    combiner: Combiner

    def prepare(self, level: LevelData) -> list["PreparedCombiner"]:
        dataset = level.dataset
        if not level.below:
            raise KstackError(
                f"{type(self.combiner).__name__} combines the members of a lower level, and level "
                "1 has none. Put it in a level above."
            )
        names = [member.name for member in level.below]
        prepared = []
        for number, target in enumerate(dataset.targets):
            context = CombinerContext(
                target=replace(target.without_rows(), name=""),
                kinds=[member.kind for member in level.below],
                thresholds=[member.threshold for member in level.below],
                log=dataset.metric.log,
            )
            spec = self.combiner.for_level(context, names, dataset.metric)
            metric = spec.metric_to_fit()
            metric_data = None if metric is None else dataset.data_for(metric)
            prepared.append(
                PreparedCombiner(
                    spec=spec,
                    X=MemberArrays(level.train.arrays(number), metric_data=metric_data),
                    X_test=None if level.test is None else MemberArrays(level.test.arrays(number)),
                    target=target,
                    weights=dataset.weights,
                    log=dataset.metric.log and spec.output()[0] == "value",
                    refit=level.folds.forward and level.predicts,
                    has_own_classes=not _has_classes_of(target, dataset.targets[0]),
                )
            )
        return prepared

    def batch(self, inputs: Inputs, target: int) -> Batch:
        return Batch(MemberArrays(inputs.arrays(target)))


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedCombiner(Prepared):
    """A combiner on one target."""

    spec: Combiner
    X: MemberArrays
    X_test: MemberArrays | None = None
    #: Whether its target's classes differ from the first target's.
    has_own_classes: bool = False

    worth_a_process = False

    def fit(self, fold: FoldContext) -> FoldResult:
        combiner, train = copy.copy(self.spec), self.training_data(fold.train)
        combiner.fit_arrays(train.X, train.y, train.weights)
        model = FittedCombiner(combiner, self.log)
        valid = model(Batch(self.take(fold.valid)))
        test = valid[:0] if self.X_test is None else model(Batch(self.X_test))
        kind, threshold = combiner.output()
        info = {"weights": combiner.weights_.tolist()}
        return FoldResult(valid, test, kind, threshold, info, model=model)

    def expected_kind(self) -> Kind:
        return self.spec.output()[0]

    def take(self, rows: Rows) -> MemberArrays:
        return self.X.take(rows)

    def key_data(self) -> Sequence[object]:
        tests = () if self.X_test is None else self.X_test.arrays
        metric_data = () if self.X.metric_data is None else [self.X.metric_data]
        return [*self.X.arrays, *tests, *metric_data]

    def version_names(self, train: Rows, valid: Rows) -> Iterable[str]:
        yield from self.spec.version_names()
        if self.has_own_classes and isinstance(self.spec, BestWeights):
            metric = self.spec.scoring_
            if metric.labelled or (metric.needs == "label" and self.target.task == "regression"):
                yield "weights for a target's own classes"

    def is_valid_result(self, result: FoldResult, n_valid: int) -> bool:
        has_all_weights = len(result.info.get("weights", ())) == len(self.X)
        return has_all_weights and super().is_valid_result(result, n_valid)

    def cost(self, n_rows: int) -> float:
        return 2e-3 + 4e-8 * n_rows * len(self.X) * float(self.target.n_outputs**1.5)


@dataclass(frozen=True)
class FittedCombiner:
    """One fold's fitted combiner. With ``log`` it predicts on the log1p scale, as all fits do."""

    combiner: Combiner
    log: bool

    def __call__(self, batch: Batch) -> Array:
        combined = self.combiner.predict_arrays(batch.X)
        return to_log(combined) if self.log else combined


def blend(members: Sequence[Predictions], combiner: Combiner) -> Predictions:
    """A blend of the rows that all members cover, fitted on those same rows.

    That suits only a combiner with a few weights, which can hardly overfit those rows.
    """
    dataset, rows = members[0].dataset, np.flatnonzero(common_rows(members))
    folds = Folds(((rows, rows),), dataset.n_rows)
    # Numbered, since the trials of one member share its name.
    below = [replace(member, name=str(k), test=None) for k, member in enumerate(members)]
    level = LevelData(dataset, folds, below)
    results = [
        prepared.fit(FoldContext(train=rows, valid=rows, index=0))
        for prepared in CombinerMember(combiner).prepare(level)
    ]
    oof = join_targets([folds.out_of_fold([result.valid]) for result in results])
    if dataset.metric.log:
        oof = np.expm1(oof)
    kind = results[0].kind
    weights = np.mean([result.info["weights"] for result in results], axis=0)
    return Predictions(
        name="blend",
        oof=normalize_rows(oof, kind, dataset),
        test=None,
        kind=kind,
        dataset=dataset,
        folds=folds,
        source="fitted",
        weights=pd.Series(weights, [member.name for member in members]),
    )


def _has_classes_of(target: Target, other: Target) -> bool:
    if target.classes is None or other.classes is None:
        return target.classes is other.classes
    return list(target.classes) == list(other.classes)
