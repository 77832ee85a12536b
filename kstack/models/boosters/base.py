"""What kstack needs from a boosting library."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from kstack.models.prepare import Diet
from kstack.models.stopping import Stopper
from kstack.problem.types import Part


@dataclass(frozen=True)
class Training:
    """One call of a booster's ``fit``, on prepared tables and with classes numbered from 0."""

    train: Part
    fit_params: dict[str, Any]
    watched: Sequence[Part] = ()
    stopper: Stopper | None = None


class Booster(ABC):
    """The ways in which one library differs. Each tuple of names lists synonyms."""

    library: ClassVar[str]
    seed_names: ClassVar[tuple[str, ...]]
    round_names: ClassVar[tuple[str, ...]]
    patience_names: ClassVar[tuple[str, ...]]
    #: Parameters and fit parameters that may name columns.
    column_options: ClassVar[tuple[str, ...]] = ()
    default_rounds: ClassVar[int] = 100
    #: More synonyms, of the parameters that are often tuned.
    synonyms: ClassVar[tuple[tuple[str, ...], ...]] = ()
    #: What must also be set for ``subsample`` to have any effect.
    to_sample_rows: ClassVar[Mapping[str, Any]] = {}

    def names_for(self, name: str) -> tuple[str, ...]:
        """A parameter's synonyms, itself among them."""
        known = (self.seed_names, self.round_names, *self.synonyms)
        return next((names for names in known if name in names), (name,))

    def can_sample_rows(self, estimator: Any) -> bool:
        return True

    def setting(self, estimator: Any, names: Sequence[str]) -> tuple[str, Any]:
        """Which synonym the estimator sets, and to what; the last one and None if it sets none."""
        params = self.params(estimator)
        given = ((name, params[name]) for name in names if params.get(name) is not None)
        return next(given, (names[-1], None))

    def params(self, estimator: Any) -> dict[str, Any]:
        """The estimator's parameters."""
        return dict(estimator.get_params())

    def device(self, estimator: Any) -> str:
        """Where it trains: "cpu", or "gpu" or "cuda" and then the numbers of any that it names."""
        return str(self.params(estimator).get("device") or "cpu")

    def rounds(self, estimator: Any) -> int:
        """The most rounds that the estimator trains for."""
        return int(self.setting(estimator, self.round_names)[1] or self.default_rounds)

    def patience(self, estimator: Any, fit_params: Mapping[str, Any]) -> int | None:
        """The patience that the user's own parameters or callbacks ask for.

        Both are taken out before a fit, since they would stop on the rows being predicted.
        """
        patience = self.setting(estimator, self.patience_names)[1]
        return int(patience) if patience and patience > 0 else None

    def clear(self, estimator: Any, names: Collection[str]) -> None:
        """Unset parameters."""
        if given := [name for name in self.params(estimator) if name in names]:
            estimator.set_params(**dict.fromkeys(given))

    def pin(self, estimator: Any, folds: Sequence[Mapping[str, Any]]) -> None:
        """Set up a refit to train as the early-stopped ``folds`` did."""
        rounds = round(sum(fold["rounds"] for fold in folds) / len(folds))
        estimator.set_params(**{self.setting(estimator, self.round_names)[0]: rounds})

    def relabel(self, estimator: Any, codes: Mapping[Any, int | None]) -> None:
        """Restate options that name labels as ``codes``, where None is a class the fold lacks."""
        return

    def details(self, estimator: Any) -> dict[str, Any]:
        """What `pin` needs to know of a fitted estimator, beyond its best round."""
        return {}

    def can_rewind(self, estimator: Any) -> bool:
        """Whether the first rounds of a longer fit are the model that a shorter fit gives."""
        return True

    def can_watch_two(self, estimator: Any) -> bool:
        """Whether a fit can follow two sets of rows, and be stopped from outside."""
        return True

    @abstractmethod
    def configure(self, estimator: Any, threads: int) -> None:
        """Set the thread count, and silence the library unless the user asked it to talk."""

    @abstractmethod
    def diet(
        self, estimator: Any, columns: Sequence[Hashable], fit_params: Mapping[str, Any]
    ) -> Diet:
        """What the library accepts in a table."""

    @abstractmethod
    def fit(self, estimator: Any, training: Training) -> None:
        """Fit, passing each round's losses to the stopper if there is one."""

    @abstractmethod
    def at_round(self, rounds: int | None, threads: int) -> dict[str, Any]:
        """The arguments of ``predict`` that use only the first ``rounds``, or all of them."""
