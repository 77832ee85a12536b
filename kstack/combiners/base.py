"""What all combiners share: their interface, and how they run in a level."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kstack.messages import KstackError, some
from kstack.problem.inputs import Inputs
from kstack.problem.job import Fit, Job
from kstack.problem.kinds import to_log
from kstack.problem.types import Array, Kind, Rows


@dataclass(frozen=True)
class Source:
    """What a combiner knows of a member that it combines, apart from the numbers."""

    name: str
    kind: Kind
    threshold: float


class Combiner(ABC):
    """A member that takes the predictions below it as a list of arrays."""

    weights_: Array

    @abstractmethod
    def fit(self, members: Sequence[Any], y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from the members' predictions for the training rows."""

    @abstractmethod
    def predict(self, members: Sequence[Any]) -> Array:
        """Combine the members' predictions."""

    @abstractmethod
    def bind(self, sources: Sequence[Source]) -> tuple[Self, Kind, float]:
        """Check the members of a level.

        Returns a copy that is set up for them, and the kind and threshold of what it predicts.
        """


@dataclass(frozen=True, eq=False, kw_only=True)
class CombinerJob(Job):
    """A combiner on one target."""

    recipe: Combiner
    oof: Sequence[Array]
    test: Sequence[Array]
    kind: Kind
    threshold: float

    def data(self) -> Sequence[Any]:
        return *self.oof, *self.test, self.kind, self.threshold

    def expected_kind(self) -> Kind:
        return self.kind

    def fit(
        self,
        train: Rows,
        valid: Rows,
        seed: int,
        repeat: int,
        threads: int,
        folds: Sequence[dict[str, Any]],
    ) -> Fit:
        y = np.log1p(self.target.y[train]) if self.log else self.target.y[train]
        weights = None if self.weights is None else self.weights[train]
        combiner = copy.deepcopy(self.recipe).fit([one[train] for one in self.oof], y, weights)
        oof = combiner.predict([one[valid] for one in self.oof])
        test = combiner.predict(self.test) if self.test else oof[:0]
        return Fit(oof, test, self.kind, self.threshold, {"weights": combiner.weights_.tolist()})


def plan_jobs(combiner: Combiner, inputs: Inputs) -> list[CombinerJob]:
    """One job for each target."""
    problem, below = inputs.problem, inputs.below
    if not below:
        raise KstackError(
            f"{type(combiner).__name__} combines the members of a lower level, and level 1 has "
            "none. Put it in a level above."
        )
    bound, kind, threshold = combiner.bind([Source(m.name, m.kind, m.threshold) for m in below])

    def arrays(part: str, target: int) -> list[Array]:
        held = [values for member in below if (values := getattr(member, part)) is not None]
        own = [problem.by_target(values)[target] for values in held]
        return [to_log(values) for values in own] if problem.metric.log else own

    return [
        CombinerJob(
            recipe=bound,
            target=target,
            weights=problem.weights,
            log=problem.metric.log,
            refit=inputs.folds.forward and problem.X_test is not None,
            oof=arrays("oof", number),
            test=arrays("test", number),
            kind=kind,
            threshold=threshold,
        )
        for number, target in enumerate(problem.targets)
    ]


def as_members(members: Sequence[Any]) -> list[Array]:
    """Check that predictions are a list of arrays of one shape."""
    if isinstance(members, np.ndarray) or hasattr(members, "columns") or not len(members):
        raise KstackError("A combiner takes a list with one array for each member.")
    arrays = [np.asarray(member) for member in members]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise KstackError(f"The members' predictions differ in shape: {some(shapes)}.")
    return arrays
