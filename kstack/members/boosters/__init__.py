"""The interface of the adapters for XGBoost, LightGBM and CatBoost.

Each adapter is in a module of its library's name, which is imported only when a member needs it.
`fitting` holds what is the same for all three.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator

from kstack._typing import Array, FitInfo, Link, Subset, Table
from kstack.data.target import Target
from kstack.members.early_stopping import Stopper, StopperOptions
from kstack.members.preprocessing import InputTags

#: The number that a booster gets for each of the target's labels, or None if the fold lacks it.
ClassCodes: TypeAlias = Mapping[Any, int | None]


@dataclass(frozen=True)
class Training:
    """One call of a booster's ``fit``, on prepared tables and with classes numbered from 0.

    Only a ranker's rows have ``groups``, and are then sorted by them.
    """

    train: Subset
    fit_params: dict[str, Any]
    eval_sets: Sequence[Subset] = ()
    stopper: Stopper | None = None


class Booster(ABC):
    """An adapter, which holds all that is particular to one library.

    Each tuple of names lists synonyms, of which the library obeys the first that is set.
    """

    library: ClassVar[str]
    ranker: ClassVar[type]
    seed_names: ClassVar[tuple[str, ...]]
    round_names: ClassVar[tuple[str, ...]]
    patience_names: ClassVar[tuple[str, ...]]
    #: The fit parameter that takes a fitted model to carry on from.
    warm_start_name: ClassVar[str] = "init_model"
    #: Parameters and fit parameters that may name columns.
    column_options: ClassVar[tuple[str, ...]] = ()
    default_rounds: ClassVar[int] = 100
    #: The synonyms of other parameters.
    synonyms: ClassVar[tuple[tuple[str, ...], ...]] = ()
    #: The beginnings of the objectives whose margins are logarithms, and logits.
    log_objectives: ClassVar[tuple[str, ...]]
    logit_objectives: ClassVar[tuple[str, ...]]
    #: What must also be set for ``subsample`` to have any effect.
    subsample_params: ClassVar[Mapping[str, object]] = {}

    def names_for(self, name: str) -> tuple[str, ...]:
        """A parameter's synonyms, itself among them."""
        known = (self.seed_names, self.round_names, *self.synonyms)
        return next((names for names in known if name in names), (name,))

    def params(self, estimator: BaseEstimator) -> dict[str, Any]:
        """The estimator's parameters."""
        return dict(estimator.get_params())

    def setting(self, estimator: BaseEstimator, names: Sequence[str]) -> tuple[str, Any]:
        """Which synonym the estimator sets, and to what; the last one and None if it sets none."""
        params = self.params(estimator)
        given = ((name, params[name]) for name in names if params.get(name) is not None)
        return next(given, (names[-1], None))

    def value(self, estimator: BaseEstimator, name: str) -> Any:
        """A parameter's value under any of its names, or None if it is unset."""
        return self.setting(estimator, self.names_for(name))[1]

    def clear(self, estimator: BaseEstimator, names: Collection[str]) -> None:
        """Unset parameters."""
        if given := [name for name in self.params(estimator) if name in names]:
            estimator.set_params(**dict.fromkeys(given))

    def other_seeds(self, estimator: BaseEstimator) -> dict[str, int]:
        """The seeds that are set for one purpose, such as bagging, and override the main one."""
        return {}

    def ignored_params(self, estimator: BaseEstimator) -> Collection[str]:
        """Parameters that are often tuned, and that have no effect on this estimator."""
        return ()

    def depends_on_threads(self, estimator: BaseEstimator) -> bool:
        """Whether another thread count gives another model."""
        return False

    def global_threads(self, estimator: BaseEstimator) -> int | None:
        """The thread count that the estimator sets for the whole process, if it sets one."""
        return None

    def rounds(self, estimator: BaseEstimator) -> int:
        """The most rounds that the estimator trains for."""
        return int(self.setting(estimator, self.round_names)[1] or self.default_rounds)

    def patience(self, estimator: BaseEstimator, fit_params: Mapping[str, Any]) -> int | None:
        """The patience that the user's parameters or callbacks ask for.

        `fit` takes both out, since they would stop on the rows being predicted.
        """
        patience = self.setting(estimator, self.patience_names)[1]
        return int(patience) if patience and patience > 0 else None

    def stopper_options(
        self, estimator: BaseEstimator, fit_params: Mapping[str, Any]
    ) -> StopperOptions:
        """The further arguments of `Stopper` that the user's parameters or callbacks set."""
        return {}

    def supports_two_eval_sets(self, estimator: BaseEstimator) -> bool:
        """Whether a fit can be stopped by a callback that follows two eval sets."""
        return True

    def link(self, estimator: BaseEstimator) -> Link:
        """How a regressor's predictions become its margins."""
        objective = str(self.value(estimator, "objective")).lower()
        if objective.startswith(self.log_objectives):
            return "log"
        return "logit" if objective.startswith(self.logit_objectives) else "identity"

    def is_softmax(self, estimator: BaseEstimator) -> bool:
        """Whether the objective is set to one with a margin for each class, even of two."""
        objective = str(self.value(estimator, "objective")).lower()
        return objective.startswith(("multi:", "multiclass", "softmax"))

    def option_against_offset(self, estimator: BaseEstimator, target: Target) -> str | None:
        """An option under which the margins of an offset would be wrong, or are not taken."""
        return None

    def takes_soft_labels(self, estimator: BaseEstimator, *, has_text: bool) -> bool:
        """Whether weighted copies of a row count as that one row, also in any encoding of text."""
        return True

    def fix_rounds(self, estimator: BaseEstimator, rounds: int, folds: Sequence[FitInfo]) -> None:
        """Set up a refit to train for ``rounds``, and otherwise as any stopped ``folds`` did."""
        estimator.set_params(**{self.setting(estimator, self.round_names)[0]: rounds})

    def info(self, estimator: BaseEstimator) -> FitInfo:
        """What `fix_rounds` needs to know of a fitted estimator, beyond its best round."""
        return {}

    @abstractmethod
    def why_cannot_stop(self, estimator: BaseEstimator) -> str | None:
        """Why kstack cannot stop the estimator early, if it cannot, and what to do."""

    @abstractmethod
    def gpus(self, estimator: BaseEstimator) -> list[int] | None:
        """The GPUs that the estimator names; an empty list if any will do; None for the CPU."""

    @abstractmethod
    def version_names(
        self, estimator: BaseEstimator, fit_params: Mapping[str, Any], stops: bool
    ) -> Iterator[str]:
        """The narrower entries of `VERSIONS` that the estimator's options fall under."""

    @abstractmethod
    def relabel(self, estimator: BaseEstimator, codes: ClassCodes) -> None:
        """Rewrite the options that name or count classes, for the numbered classes of a fold."""

    @abstractmethod
    def configure(self, estimator: BaseEstimator, threads: int) -> None:
        """Set the thread count, and silence the library unless the user set its verbosity."""

    @abstractmethod
    def input_tags(
        self, estimator: BaseEstimator, columns: Sequence[Hashable], fit_params: Mapping[str, Any]
    ) -> InputTags:
        """What the library accepts in a table."""

    @abstractmethod
    def fit(self, estimator: BaseEstimator, training: Training) -> None:
        """Fit, passing each round's losses to the stopper if there is one."""

    @abstractmethod
    def predict(
        self, estimator: BaseEstimator, method: str, X: Table, rounds: int | None, threads: int
    ) -> Array:
        """Call ``method`` of the model as it was after ``rounds``, or at its end."""

    @abstractmethod
    def margins(
        self, estimator: BaseEstimator, X: Table, offset: Array, rounds: int | None, threads: int
    ) -> Array:
        """As `predict`, for the raw scores of a model that was fitted on top of an offset."""


def query_weights(part: Subset) -> Array | None:
    """The mean weight of each query's rows, for a library that weighs whole queries."""
    if part.weights is None or part.groups is None:
        return part.weights
    queries = np.unique(part.groups, return_inverse=True)[1]
    return np.asarray(np.bincount(queries, part.weights) / np.bincount(queries))


def count_present(codes: ClassCodes) -> int:
    """How many of the classes given to `Booster.relabel` the fold has."""
    return sum(code is not None for code in codes.values())


def as_list(option: Any) -> list[Any]:
    """The items of an option that takes None, one item or several."""
    if option is None:
        return []
    return list(option) if isinstance(option, list | tuple | set) else [option]
