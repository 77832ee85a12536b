"""Many members' predictions, read a block of rows at a time so that they are never copied whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kstack.messages import KstackError, some
from kstack.problem.kinds import to_log
from kstack.problem.types import Array, Rows

#: A block of about this many numbers stays in the processor's cache while it is worked on.
_BLOCK = 500_000


@dataclass(frozen=True)
class Panel:
    """One array for each member, all of one shape, and the rows of them to use."""

    arrays: Sequence[Array]
    rows: Rows | None = None
    #: Whether to read them on the log1p scale.
    log: bool = False

    @classmethod
    def of(cls, members: Sequence[Any]) -> "Panel":
        """Check what the user passed to a combiner."""
        if (
            isinstance(members, np.ndarray | Mapping)
            or hasattr(members, "columns")
            or not len(members)
        ):
            raise KstackError(
                "A combiner takes a list with one array for each member. For a matrix with a "
                "column for each member, pass list(matrix.T)."
            )
        if names := [list(m.columns) for m in members if hasattr(m, "columns") and m.shape[1] > 1]:
            members = [
                m[names[0]] if set(getattr(m, "columns", ())) == set(names[0]) else m
                for m in members
            ]
        arrays = [np.asarray(member) for member in members]
        arrays = [array[:, 0] if array.shape[1:] == (1,) else array for array in arrays]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise KstackError(f"The members' predictions differ in shape: {some(shapes)}.")
        gaps = [k for k, a in enumerate(arrays) if a.dtype.kind == "f" and not np.isfinite(a).all()]
        if gaps:
            raise KstackError(f"Members {some(gaps)} hold NaN or infinity. Leave those rows out.")
        return cls(arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one member."""
        first = self.arrays[0]
        return (len(first if self.rows is None else self.rows), *first.shape[1:])

    @property
    def dtype(self) -> Any:
        """The type for a working copy: float32 where its size matters more than its last digits."""
        return np.float32 if len(self) * np.prod(self.shape) > 2_000_000 else np.float64

    def member(self, number: int, part: slice = slice(None)) -> Array:
        """One member's predictions."""
        array = self.arrays[number]
        values = array[part] if self.rows is None else array.take(self.rows[part], axis=0)
        return to_log(values) if self.log else values

    def only(self, rows: Rows) -> "Panel":
        """Some of the rows."""
        return Panel(self.arrays, rows if self.rows is None else self.rows[rows], self.log)

    def blocks(
        self, dtype: Any = np.float64, less: Array | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Each run of rows, with a members-by-rows array of it that is the caller's to change.

        ``less`` is subtracted from each member before it is rounded to ``dtype``.
        """
        n_rows, *columns = self.shape
        step = max(2048, _BLOCK // (len(self) * int(np.prod(columns))))
        for start in range(0, n_rows, step):
            part = slice(start, min(start + step, n_rows))
            block = np.empty((len(self), part.stop - start, *columns), dtype)
            for number in range(len(self)):
                if less is None:
                    block[number] = self.member(number, part)
                else:
                    np.subtract(
                        self.member(number, part), less[part], block[number], casting="same_kind"
                    )
            yield part, block

    def weighted_sum(self, weights: Array) -> Array:
        total = np.zeros(self.shape)
        for number in np.flatnonzero(weights):
            total += weights[number] * self.member(int(number))
        return total


def covariance(blocks: Iterator[tuple[slice, Array]], weights: Array | None) -> tuple[Array, Array]:
    """The weighted mean of each row of some blocks, and the sums of products about the means."""
    sums: Any = 0.0
    products: Any = 0.0
    total, origin = 0.0, np.empty(0)
    for part, block in blocks:
        flat = block.reshape(len(block), -1)
        # Members often correlate above 0.99, so products about zero would lose their differences.
        origin = origin if part.start else flat.mean(axis=1)
        flat -= origin[:, None]
        own = (
            np.ones(flat.shape[1])
            if weights is None
            else np.repeat(weights[part], block[0, 0].size)
        )
        total, sums = total + own.sum(), sums + flat @ own
        if weights is not None:
            flat *= np.sqrt(own)
        products = products + flat @ flat.T
    return np.asarray(origin + sums / total), np.asarray(products - np.outer(sums, sums) / total)
