"""What the engine needs to know of a member, whether it is an estimator or a combiner."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from kstack.problem.target import Target
from kstack.problem.types import Array, Kind, Rows


@dataclass(frozen=True, eq=False)
class Fit:
    """What one fit leaves behind. The cache holds all of it but the model."""

    valid: Array
    test: Array
    kind: Kind
    #: Above this, a binary prediction means the positive class.
    threshold: float = 0.5
    #: Numbers about the fit, such as its best round or a combiner's weights.
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    #: Where it is kept: a function from new rows to what ``test`` would hold for them.
    model: Any = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(ABC):
    """One member on one target: all that its fits have in common."""

    #: What is fitted, with every option that changes a prediction.
    recipe: Any
    target: Target
    weights: Array | None
    #: Whether fits predict on the log1p scale.
    log: bool
    n_seeds: int = 1
    #: Whether test rows are predicted by one more fit, on all rows.
    refit: bool = False
    n_test: int = 0

    #: Whether a fit is worth sending, with its data, to another process.
    travels: ClassVar[bool] = True

    @abstractmethod
    def data(self) -> Sequence[Any]:
        """Every table and array that a fit reads, apart from the target and the weights."""

    @abstractmethod
    def kinds(self, train: Rows, valid: Rows) -> Iterable[str]:
        """The entries of `numerics.VERSIONS` that the fit on one split depends on."""

    @abstractmethod
    def expected_kind(self) -> Kind:
        """The kind of prediction that a fit will give, as far as that is known beforehand."""

    @abstractmethod
    def fit(
        self,
        train: Rows,
        valid: Rows,
        seed: int,
        repeat: int,
        threads: int,
        folds: Sequence[dict[str, Any]],
    ) -> Fit:
        """Fit on ``train``, and predict ``valid`` and the test rows.

        ``repeat`` counts the member's seeds from 0. A refit gets the details of its ``folds``.
        """

    def seeds(self, seed: int, repeat: int) -> Sequence[Any]:
        """The seeds that a fit ends up with."""
        return ()

    def cost(self, n_rows: int) -> float:
        """A rough guess at the seconds of one fit on one core."""
        return 0.0

    def table_bytes(self) -> int:
        """The least memory that a fit needs for its table."""
        return 0

    def could_give(self, fit: Fit, n_valid: int) -> bool:
        """Whether a stored fit has the shapes that one of this job's would."""
        width = (len(self.target.labels),) if self.target.task == "multiclass" else ()
        return (fit.valid.shape, fit.test.shape) == ((n_valid, *width), (self.n_test, *width))

    @cached_property
    def gains_from_threads(self) -> bool:
        """Whether one fit is faster on several cores."""
        return False

    @cached_property
    def suits_threads(self) -> bool:
        """Whether fits can share a process: they release the GIL and keep no global state."""
        return True

    @cached_property
    def sets_global_threads(self) -> bool:
        """Whether a fit's thread count holds for its whole process, as LightGBM's does."""
        return False

    @cached_property
    def asks_for_gpu(self) -> bool:
        """Whether a fit is set to a GPU, and does not merely take one if there is one."""
        return False

    @cached_property
    def gpus(self) -> Sequence[int] | None:
        """The GPUs that a fit names; none if any will do; None if it runs on the CPU."""
        return None
