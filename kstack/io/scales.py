"""Recognising what someone else's numbers are: probabilities, logits, ranks, labels or logs."""

from typing import get_args

import numpy as np

from kstack._typing import Array, Kind
from kstack.data.dataset import Dataset
from kstack.data.tables import subsample
from kstack.exceptions import KstackError
from kstack.messages import notice, suggest
from kstack.scoring.kinds import missing_rows, to_log
from kstack.scoring.predictions import some_covered

_FOR_VALUES = ("value", "log")
_FOR_CLASSES = ("probability", "margin", "logit", "rank", "label")


def read_scale(
    oof: Array, test: Array | None, origin: str, dataset: Dataset, given: str | None
) -> tuple[Array, Array | None, Kind, float, tuple[str, ...]]:
    """Both halves on the stack's scale, with their kind, their threshold and any notes."""
    allowed = _FOR_VALUES if dataset.task == "regression" else _FOR_CLASSES
    if given not in (None, *allowed):
        raise KstackError(
            f"kind={given!r} does not suit a {dataset.task} task. {suggest(given, allowed)}"
        )
    refuse_infinities(oof, test, origin)
    if dataset.task == "regression":
        return _values(oof, test, origin, dataset, given)

    if (
        given is None
        and 0 <= np.nanmin(oof) <= 1 < np.nanmax(oof) - 1e-6 <= 100
        and _near_base_rate(oof / 100, dataset, 0.3)
    ):
        oof, test = oof / 100, None if test is None else test / 100  # Per cent.
    kinds: dict[str | None, Kind] = {"logit": "margin", **{kind: kind for kind in get_args(Kind)}}
    kind = kinds.get(given) or _kind_of(oof, dataset)
    if (
        test is not None
        and given is None
        and not _same_scale(kind, other := _kind_of(test, dataset), oof, test)
    ):
        raise KstackError(
            f"{origin} holds {kind}s, and its test half {other}s. An upper level needs both on one "
            "scale: ask for the test predictions as the model gave them, or pass kind=."
        )
    if kind == "rank":
        # The halves differ in length, so their ranks are comparable only as shares.
        oof, test = _as_shares(oof), None if test is None else _as_shares(test)
    low, high = np.nanmin(oof), np.nanmax(oof)
    # A regressor's scores lie around 0 to 1, and logits around 0.
    centred = kind == "margin" and (
        given == "logit" or not (low > -1 and high < 2 and _near_base_rate(oof, dataset))
    )
    return oof, test, kind, 0.0 if centred else 0.5, ()


def refuse_infinities(oof: Array, test: Array | None, origin: str) -> None:
    for half, values in (("out-of-fold", oof), ("test", test)):
        if values is not None and (number := np.count_nonzero(np.isinf(values))):
            raise KstackError(f"{origin} has {number:,} infinite {half} predictions. Clip them.")
        if values is not None and np.isnan(values).all():
            raise KstackError(f"{origin} has no {half} predictions: all of them are missing.")


def _known(values: Array) -> Array:
    flat = values.reshape(len(values), -1)
    return np.asarray(flat[~missing_rows(values)])


def _kind_of(values: Array, dataset: Dataset) -> Kind:
    known = _known(values)
    if np.isin(subsample(known), (0, 1)).all():
        return "label"
    if known.min() >= 0 and all(_evenly_spread(column) for column in known.T):
        return "rank"
    sums_to_one = dataset.task != "multiclass" or np.abs(known.sum(axis=1) - 1).max() < 0.02
    return (
        "probability" if known.min() >= 0 and known.max() <= 1 + 1e-6 and sums_to_one else "margin"
    )


def _evenly_spread(column: Array) -> bool:
    """Whether values are ranks, which are far more even than even a uniform sample."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) < 10:
        return False
    ranks = counts.cumsum() - (counts - 1) / 2
    shares = values / (len(column) if values[-1] > 1 + 1e-6 else 1)
    return bool(
        np.abs(shares - ranks / len(column)).max()
        < max(0.25 / len(column) ** 0.5, 1.01 / len(column))
    )


def _as_shares(ranks: Array) -> Array:
    return ranks / len(_known(ranks)) if np.nanmax(ranks) > 1 + 1e-6 else ranks


def _same_scale(kind: Kind, other: Kind, oof: Array, test: Array) -> bool:
    if kind == other or len(test) < 20:
        return True
    if (
        kind == "rank"
        and np.abs(np.nanquantile(test, [0.25, 0.5, 0.75]) - [0.25, 0.5, 0.75]).max() > 0.1
    ):
        return False
    # The mean of five folds' labels or ranks, or of a regressor's scores, looks like a probability.
    return other == "probability" and (
        kind != "margin" or (np.nanmin(oof) > -1 and np.nanmax(oof) < 2)
    )


def _near_base_rate(oof: Array, dataset: Dataset, slack: float = 0.5) -> bool:
    rate = dataset.truth(subsample(np.arange(dataset.n_rows))).mean()
    return bool(abs(np.nanmean(oof) - rate) < slack * min(rate, 1 - rate))


def _values(
    oof: Array, test: Array | None, origin: str, dataset: Dataset, given: str | None
) -> tuple[Array, Array | None, Kind, float, tuple[str, ...]]:
    rows = some_covered(oof)
    y_pred, truth = oof[rows], dataset.truth(rows)
    logged = given == "log"
    if given is None and truth.min() >= 0:
        # Both readings are judged on the log scale, where neither can overflow.
        as_logs, as_values = (
            np.mean((one - np.log1p(truth)) ** 2) for one in (np.maximum(y_pred, 0), to_log(y_pred))
        )
        logged = bool(as_logs < 0.5 * as_values)
        if not logged and dataset.metric.log and as_logs < 0.9 * as_values:
            raise KstackError(
                f"{origin} may hold values or their log1p: the target's scale does not tell. "
                "Pass kind='value' or kind='log'."
            )
    if not logged:
        return oof, test, "value", 0.5, ()
    centre, back = y_pred.mean(), "log1p"
    # Only a bias that stands out from the noise tells log from log1p, the likelier of the two.
    bias = centre - np.log1p(truth).mean()
    gap = np.mean(np.log(truth) - np.log1p(truth)) if truth.min() > 0 else 0
    if bias < gap / 2 < -2 * np.std(y_pred - np.log1p(truth)) / len(y_pred) ** 0.5:
        back = "log"
    undo = np.exp if back == "log" else np.expm1
    if given is None:
        notice(f"{origin} is on the {back} scale of the target, and is converted back.")
    if test is not None:
        # A test half that was written as a submission has been converted back already.
        own = subsample(_known(test))
        if abs(own.mean() - centre) <= abs(to_log(own).mean() - centre):
            test = undo(test.astype(float))
    return undo(oof.astype(float)), test, "value", 0.5, (f"converted from {back}",)
