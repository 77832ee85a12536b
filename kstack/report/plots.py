"""`stack.plot`: each method chooses its members, and `kstack.report.drawing` draws them."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from kstack._typing import Array
from kstack.engine.predict import predict_rows
from kstack.engine.results import Results
from kstack.exceptions import KstackError
from kstack.report.drawing import (
    Canvas,
    draw_confusion,
    draw_correlations,
    draw_regions,
    draw_residuals,
    draw_roc,
    draw_scores,
    draw_weights,
)
from kstack.report.tables import best_first, correlations
from kstack.scoring.predictions import Predictions

#: How many members are drawn by default: as many as can be told apart.
_MAX_CURVES, _MAX_SUBPLOTS = 8, 6


class Plots:
    """Pictures of a stack's out-of-fold rows.

    Each method returns matplotlib axes. Save a picture with ``.figure.savefig(path)``.

    Notes
    -----
    The methods share these parameters.

    model : str, optional
        A member's name. By default, that of ``stack.final``.
    models : list of str, optional
        The names of several members.
    target : str, optional
        The name of one of several targets.
    ax : matplotlib Axes, optional
        Where to draw. By default, on a new pyplot figure.
    """

    def __init__(self, get_results: Callable[[], Results]) -> None:
        self._get_results = get_results

    @property
    def _results(self) -> Results:
        """The stack's results as they are now, since the user may keep this object."""
        return self._get_results()

    def scores(self, models: Collection[str] | None = None, *, ax: Canvas = None) -> Axes:
        """The score of each of ``models``, by default all, with its spread over the folds."""
        return draw_scores(self._members(models), self._results.levels.numbers, ax)

    def correlations(self, level: int | None = None, *, ax: Canvas = None) -> Axes:
        """How alike the errors of each pair of members are, on one level or on all."""
        return draw_correlations(correlations(self._results, level), ax)

    def weights(self, model: str | None = None, *, ax: Canvas = None) -> Axes:
        """A combiner's weights. By default, those of the best combiner whose weights differ."""
        if model is not None:
            return draw_weights(self._results.member(model), ax)
        combiners = [member for member in best_first(self._members()) if member.weights is not None]
        if not combiners:
            raise KstackError("No member has weights. Add a level with BestWeights() or Linear().")
        unequal = (member for member in combiners if np.ptp(np.asarray(member.weights)) != 0)
        return draw_weights(next(unequal, combiners[0]), ax)

    def roc(
        self,
        models: Collection[str] | None = None,
        *,
        target: Hashable | None = None,
        label: Hashable | None = None,
        ax: Canvas = None,
    ) -> Axes:
        """ROC curves on the rows that all of ``models`` cover.

        By default they are ``stack.final``, in black, and the seven best others, from level 1
        up. A curve is the mean over the classes or targets, unless ``label`` or ``target``
        picks one.
        """
        if models is not None:
            members = self._members(models)
            # The members asked for may be up to date while the top level is not.
            ready = all(name in self._results.predictions for name in self._results)
            return draw_roc(members, self._results.final if ready else None, target, label, ax)
        members = self._best(self._members(), _MAX_CURVES)
        return draw_roc(members, self._results.final, target, label, ax)

    def confusion_matrix(
        self,
        model: str | None = None,
        *,
        target: Hashable | None = None,
        normalize: Literal["true", "pred", "all"] | None = None,
        ax: Canvas = None,
    ) -> Axes:
        """True against predicted classes. ``normalize`` is as in scikit-learn."""
        return draw_confusion(self._results.member(model), target, normalize, ax)

    def residuals(
        self, model: str | None = None, *, target: Hashable | None = None, ax: Canvas = None
    ) -> Axes:
        """A regression's errors against its predictions; under ``rmsle``, on the log1p scale."""
        return draw_residuals(self._results.member(model), target, ax)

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
        self._results.dataset.require_features()
        members = self._members(models)
        if models is None:
            drawable = [
                member
                for member in members
                if member.name in self._results.models and member.names_classes
            ]
            members = self._best(drawable or members, _MAX_SUBPLOTS)
        names, results = [member.name for member in members], self._results
        return draw_regions(members, features, target, lambda X: predict_rows(results, names, X))

    def _members(self, names: Collection[str] | None = None) -> list[Predictions]:
        if names is None:
            names = self._results.levels.numbers
        elif not len(names):
            raise KstackError("models= names no member. Leave it out, or name at least one.")
        elif isinstance(names, str):
            names = [names]
        return list(self._results.select(list(names)).values())

    def _best(self, members: Sequence[Predictions], most: int) -> list[Predictions]:
        """The best members from level 1 up, and last the final one."""
        levels, final = self._results.levels.numbers, self._results.final
        last = [final] if final in members else []
        others = sorted(best_first(members), key=lambda member: levels[member.name])
        return [member for member in others if member is not final][: most - len(last)] + last
