"""A member whose predictions were made elsewhere."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kstack._typing import Array, Kind
from kstack.data.dataset import Dataset
from kstack.data.folds import Folds, PackedFolds
from kstack.exceptions import KstackError
from kstack.messages import count, some
from kstack.scoring.kinds import missing_rows
from kstack.scoring.predictions import (
    IMPORTS_NOT_NESTED,
    LEARNS_TEST_ROWS,
    NOT_NESTED,
    PERFECT,
    TUNING_NOTES,
    Predictions,
)

#: What to do about rows that an import does not predict.
Missing = Literal["error", "drop", "fill"]

MIXED_FOLDS = "mixed folds"
UNKNOWN_FOLDS = "folds unknown"
IN_SAMPLE = "may be in-sample"
_KNOWN_CAVEATS = (
    MIXED_FOLDS,
    UNKNOWN_FOLDS,
    IN_SAMPLE,
    NOT_NESTED,
    IMPORTS_NOT_NESTED,
    LEARNS_TEST_ROWS,
)
#: Separates a member's name from its version, as in ``ana/lgbm@1a2b3c4d``.
VERSION_MARK = "@"


@dataclass(frozen=True, eq=False, kw_only=True)
class Imported:
    """Predictions in the stack's row and class order, with NaN where a row has none."""

    name: str
    #: What messages call their source: a file's path, or the name given to an array.
    origin: str
    oof: Array
    test: Array | None
    kind: Kind
    threshold: float = 0.5
    #: The folds that they were made on, where known.
    folds: PackedFolds | None = None
    missing: Missing = "error"
    from_file: bool = False
    #: Whether a folder or a glob found the file. It is then left out if it repeats a member.
    from_glob: bool = False
    #: The JSON metadata of a kstack file. Empty for any other source.
    header: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    #: A short hash of a file's content, which tells it from others of the same name.
    version: str = ""
    #: The absolute paths of the files that it was read from.
    files: tuple[str, ...] = ()

    @property
    def is_revision(self) -> bool:
        """Whether it was exported beside an earlier version of the same member."""
        return bool(self.header.get("revision"))

    @property
    def versioned_name(self) -> str:
        suffix = f"{VERSION_MARK}{self.version}"
        return self.name.removesuffix(suffix) + suffix

    @property
    def is_from_holdout(self) -> bool:
        """Whether they were made on a single holdout."""
        return self.folds is not None and len(self.folds.splits) == 1

    def require_rows(self, folds: Folds, dataset: Dataset) -> None:
        """Raise if a row that ``folds`` validate has no prediction, and ``missing`` is 'error'."""
        wanted, unpredicted = folds.times_validated > 0, missing_rows(self.oof)
        lacking = wanted & unpredicted
        if self.missing != "error" or not lacking.any():
            return
        cause = "Was it made from another version of the training table? If that is meant, pass"
        if self.is_from_holdout:
            cause = (
                "It comes from a blending run: use run(mode='blending', "
                f"holdout={1 - unpredicted.mean():.2g}), or pass"
            )
        raise KstackError(
            f"{self.origin} has no prediction for {lacking.sum():,} of the "
            f"{count(wanted.sum(), 'training row')} (ids {some(dataset.ids[lacking], 3)}), and a "
            f"blend could be flattered by their absence. {cause} missing='drop' or 'fill'."
        )

    def on(self, folds: Folds, dataset: Dataset) -> Predictions:
        """The predictions as a member of a level with these folds."""
        wanted = folds.times_validated > 0
        if not (wanted & ~missing_rows(self.oof)).any():
            raise KstackError(f"{self.origin} predicts none of the rows that this run validates.")
        oof = self.oof
        if not wanted.all():
            oof = oof.copy()
            oof[~wanted] = np.nan
        tuning = [note for note in TUNING_NOTES if note == self.header.get("tuning")]
        return Predictions(
            name=self.name,
            oof=oof,
            test=self.test,
            kind=self.kind,
            threshold=self.threshold,
            dataset=dataset,
            folds=folds,
            source="imported",
            notes=(*tuning, *self.notes),
            caveats=self._caveats(folds),
        )

    def _caveats(self, folds: Folds) -> tuple[str, ...]:
        """The caveat about its folds, and those in the file's header that kstack recognises."""
        caveats = []
        if self.folds is None:
            caveats.append(UNKNOWN_FOLDS)
        elif not self.folds.agrees_with(folds.packed):
            caveats.append(MIXED_FOLDS)
        stated = [text for text in self.header.get("caveats", ()) if isinstance(text, str)]
        caveats += [text for text in _KNOWN_CAVEATS if text in stated]
        caveats += [text for text in stated if text.endswith(PERFECT) and text.isprintable()]
        return tuple(dict.fromkeys(caveats))
