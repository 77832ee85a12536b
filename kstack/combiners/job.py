"""A combiner as a member of a level."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kstack.combiners.base import Combiner, Setting
from kstack.combiners.panel import Panel
from kstack.messages import KstackError
from kstack.problem.inputs import Inputs
from kstack.problem.job import Fit, Job
from kstack.problem.kinds import to_log
from kstack.problem.types import Array, Kind, Rows


@dataclass(frozen=True, eq=False, kw_only=True)
class CombinerJob(Job):
    """A combiner on one target."""

    recipe: Combiner
    oof: Sequence[Array]
    test: Sequence[Array]

    travels = False

    def data(self) -> Sequence[Any]:
        return *self.oof, *self.test

    def kinds(self, train: Rows, valid: Rows) -> Iterable[str]:
        return self.recipe.numerics()

    def expected_kind(self) -> Kind:
        return self.recipe.output()[0]

    def could_give(self, fit: Fit, n_valid: int) -> bool:
        weighs_each = len(fit.details.get("weights", ())) == len(self.oof)
        return weighs_each and super().could_give(fit, n_valid)

    def cost(self, n_rows: int) -> float:
        return 2e-3 + 4e-8 * n_rows * len(self.oof) * float(self.oof[0][0].size ** 1.5)

    def fit(
        self,
        train: Rows,
        valid: Rows,
        seed: int,
        repeat: int,
        threads: int,
        folds: Sequence[dict[str, Any]],
    ) -> Fit:
        combiner = copy.copy(self.recipe)
        weights = None if self.weights is None else self.weights[train]
        combiner.fit_panel(Panel(self.oof, train), self.target.y[train], weights)
        model = _Fitted(combiner, self.log)
        oof = model(self.oof, valid)
        details = {"weights": combiner.weights_.tolist()}
        test = model(self.test) if self.test else oof[:0]
        return Fit(oof, test, *combiner.output(), details, model=model)


@dataclass(frozen=True)
class _Fitted:
    combiner: Combiner
    log: bool

    def __call__(self, members: Sequence[Array], rows: Rows | None = None) -> Array:
        combined = self.combiner.predict_panel(Panel(members, rows))
        return to_log(combined) if self.log else combined


def plan_jobs(combiner: Combiner, inputs: Inputs) -> list[CombinerJob]:
    """One job for each target."""
    problem, below = inputs.problem, inputs.below
    if not below:
        raise KstackError(
            f"{type(combiner).__name__} combines the members of a lower level, and level 1 has "
            "none. Put it in a level above."
        )
    names, kinds = [member.name for member in below], [member.kind for member in below]
    jobs = []
    for number, target in enumerate(problem.targets):
        bare = replace(target, name="", y=target.y[:0])
        setting = Setting(bare, kinds, [member.threshold for member in below], problem.metric.log)
        jobs.append(
            CombinerJob(
                recipe=combiner.bound(setting, names, problem.metric),
                target=target,
                weights=problem.weights,
                log=problem.metric.log,
                refit=inputs.folds.forward and inputs.predicts,
                n_test=problem.n_test,
                oof=inputs.arrays("oof", number),
                test=inputs.arrays("test", number),
            )
        )
    return jobs
