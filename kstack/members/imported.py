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
from kstack.scoring.predictions import PERFECT, TUNING_NOTES, Predictions

Missing = Literal["error", "drop", "fill"]

_CAVEATS = MIXED_FOLDS, UNKNOWN_FOLDS, IN_SAMPLE = (
    "mixed folds",
    "folds unknown",
    "may be in-sample",
)
VERSION_MARK = "@"


@dataclass(frozen=True, eq=False, kw_only=True)
class Imported:
    """Predictions in the stack's row and class order, with NaN where a row has none."""

    name: str
    #: The file, or how else to speak of where they came from.
    origin: str
    oof: Array
    test: Array | None
    kind: Kind
    threshold: float = 0.5
    #: The folds that they were made on, where known.
    folds: PackedFolds | None = None
    missing: Missing = "error"
    from_file: bool = False
    #: Whether they were one file of many, and may be left out unasked if the stack has them.
    from_glob: bool = False
    #: What a kstack file says of itself. Empty for anything else.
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
    def blended(self) -> bool:
        """Whether they were made on a single holdout."""
        return self.folds is not None and len(self.folds.splits) == 1

    def require_rows(self, folds: Folds, dataset: Dataset) -> None:
        """Refuse to narrow the rows that ``folds`` cover, unless that was asked for."""
        wanted, gaps = folds.times_validated > 0, missing_rows(self.oof)
        lacking = wanted & gaps
        if self.missing != "error" or not lacking.any():
            return
        cause = "Was it made from another version of the training table? If that is meant, pass"
        if self.blended:
            cause = (
                "It comes from a blending run: use run(mode='blending', "
                f"holdout={1 - gaps.mean():.2g}), or pass"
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
        caveats: tuple[str, ...] = (UNKNOWN_FOLDS,)
        if self.folds is not None:
            caveats = () if self.folds.agrees_with(folds.packed) else (MIXED_FOLDS,)
        stated = [text for text in self.header.get("caveats", ()) if isinstance(text, str)]
        caveats += tuple(text for text in _CAVEATS if text in stated)
        caveats += tuple(text for text in stated if text.endswith(PERFECT) and text.isprintable())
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
            caveats=tuple(dict.fromkeys(caveats)),
        )
