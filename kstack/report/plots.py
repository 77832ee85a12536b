"""`stack.plot`: each picture picks its members and hands over to the module that draws it."""

from collections.abc import Collection, Hashable, Sequence
from typing import Literal, Protocol

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from kstack.engine.apply import apply
from kstack.engine.run import Plan
from kstack.messages import KstackError
from kstack.problem.predictions import Predictions
from kstack.problem.types import Array
from kstack.report.canvas import Place
from kstack.report.choosing import best_first
from kstack.report.comparisons import draw_correlations, draw_scores, draw_weights
from kstack.report.mistakes import draw_confusion, draw_residuals
from kstack.report.regions import draw_regions
from kstack.report.roc import draw_roc

#: How many members are drawn unasked: as many as can be told apart.
_MOST_CURVES, _MOST_PANELS = 8, 6


class Source(Protocol):
    """What pictures need of a stack."""

    _plan: Plan
    _results: dict[str, Predictions]

    @property
    def final(self) -> Predictions: ...
    def correlations(self, level: int | None = None) -> pd.DataFrame: ...
    def _all(self, names: Collection[str]) -> dict[str, Predictions]: ...


class Plots:
    """Pictures of a stack's out-of-fold rows.

    Each draws on ``ax``, or on a new pyplot figure, and returns the matplotlib axes. Save one
    with ``.figure.savefig(path)``. ``model`` is a member's name, by default that of
    ``stack.final``, and ``target`` the name of one of several targets.
    """

    def __init__(self, stack: Source) -> None:
        self._stack = stack

    def scores(self, models: Collection[str] | None = None, *, ax: Place = None) -> Axes:
        """The score of each of ``models``, by default all, with its spread over the folds."""
        return draw_scores(self._members(models), self._stack._plan.layout.numbers, ax)

    def correlations(self, level: int | None = None, *, ax: Place = None) -> Axes:
        """How alike the errors of each pair of members are, on one level or on all."""
        return draw_correlations(self._stack.correlations(level), ax)

    def weights(self, model: str | None = None, *, ax: Place = None) -> Axes:
        """A combiner's weights. By default the best one's, and a plain mean's only if alone."""
        if model is not None:
            return draw_weights(self._member(model), ax)
        weighted = [(m, m.weights) for m in best_first(self._members()) if m.weights is not None]
        if not weighted:
            raise KstackError("No member has weights. Add a level with BestWeights() or Linear().")
        return draw_weights(min(weighted, key=lambda pair: np.ptp(pair[1].to_numpy()) == 0)[0], ax)

    def roc(
        self,
        models: Collection[str] | None = None,
        *,
        target: Hashable | None = None,
        label: Hashable | None = None,
        ax: Place = None,
    ) -> Axes:
        """ROC curves on the rows that all of ``models`` cover.

        By default they are ``stack.final``, in black, and the seven best others, from level 1
        up. A curve is the mean over the classes or targets, unless ``label`` or ``target``
        picks one.
        """
        if models is not None:
            members = self._members(models)
            # The members asked for may be up to date while the top level is not.
            ready = self._stack._plan.layout.numbers.keys() <= self._stack._results.keys()
            return draw_roc(members, self._stack.final if ready else None, target, label, ax)
        members = self._leading(self._members(), _MOST_CURVES)
        return draw_roc(members, self._stack.final, target, label, ax)

    def confusion_matrix(
        self,
        model: str | None = None,
        *,
        target: Hashable | None = None,
        normalize: Literal["true", "pred", "all"] | None = None,
        ax: Place = None,
    ) -> Axes:
        """True against predicted classes. ``normalize`` is as in scikit-learn."""
        return draw_confusion(self._member(model), target, normalize, ax)

    def residuals(
        self, model: str | None = None, *, target: Hashable | None = None, ax: Place = None
    ) -> Axes:
        """A regression's errors against its predictions; under ``rmsle``, on the log1p scale."""
        return draw_residuals(self._member(model), target, ax)

    def decision_regions(
        self,
        models: Collection[str] | None = None,
        *,
        features: Sequence[Hashable] | None = None,
        target: Hashable | None = None,
    ) -> Array:
        """The class that each of ``models`` gives to each point of a plane, as an array of axes.

        It needs ``run(keep_models=True)``. By default the members are the five best from level 1
        up, and ``stack.final``. In a stack with more than two features, ``features=(a, b)`` names
        the plane, and the others are held at their median or commonest value.
        """
        self._stack._plan.problem.require_features()
        members = self._members(models)
        if models is None:
            able = [m for m in members if m.models is not None and m.names_classes]
            members = self._leading(able or members, _MOST_PANELS)
        names, plan, results = [m.name for m in members], self._stack._plan, self._stack._results
        return draw_regions(members, features, target, lambda X: apply(plan, results, names, X))

    def _member(self, name: str | None) -> Predictions:
        return self._stack.final if name is None else self._stack._all([name])[name]

    def _members(self, names: Collection[str] | None = None) -> list[Predictions]:
        if names is None:
            names = self._stack._plan.layout.numbers
        elif not len(names):
            raise KstackError("models= names no member. Leave it out, or name at least one.")
        return list(self._stack._all([names] if isinstance(names, str) else list(names)).values())

    def _leading(self, members: Sequence[Predictions], most: int) -> list[Predictions]:
        """The best members from level 1 up, and last the final one."""
        levels, final = self._stack._plan.layout.numbers, self._stack.final
        last = [final] if final in members else []
        others = sorted(best_first(members), key=lambda member: levels[member.name])
        return [member for member in others if member is not final][: most - len(last)] + last
