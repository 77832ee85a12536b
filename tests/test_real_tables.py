"""Time-ordered, grouped and ordinal tables, where a wrong split flatters the score."""

import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.model_selection import TimeSeriesSplit

from kstack import Average, Model
from tests.helpers import SHARED, booster, needs_shared, quiet_stack

pytestmark = needs_shared


def two_levels(table, test=None, **options):
    boosted = Model(booster("lightgbm", "regression", 100), early_stopping=10)
    stack = quiet_stack(table, test, n_jobs=2, **options)
    return (
        stack.add_level({"boosted": boosted, "ridge": Ridge()}).add_level([Average([3, 1])]).run()
    )


def test_bike_rentals_forward_in_time():
    table = pd.read_csv(SHARED / "bike_hourly/hour.csv").drop(columns=["casual", "registered"])
    stack = two_levels(
        table[:15000],
        table[15000:],
        target="cnt",
        id="instant",
        metric="rmsle",
        cv=TimeSeriesSplit(4),
    )
    assert stack.leaderboard()["rows"].to_dict() == {
        "boosted": 12000,
        "ridge": 12000,
        "average": 9000,
    }
    assert (
        stack.write_submission(model="boosted")["cnt"].corr(
            table["cnt"][15000:].reset_index(drop=True)
        )
        > 0.85
    )


def test_parkinsons_scores_are_honest_only_by_patient():
    table = pd.read_csv(SHARED / "parkinsons_telemonitoring/parkinsons_updrs.csv").drop(
        columns="motor_UPDRS"
    )
    by_row = two_levels(table, target="total_UPDRS", metric="r2")
    by_patient = two_levels(table, target="total_UPDRS", metric="r2", groups="subject#")
    assert by_patient.leaderboard()["score"].max() < 0.2 < 0.9 < by_row["boosted"].score


def test_wine_quality_as_ordered_labels():
    stack = two_levels(
        SHARED / "wine_quality_white/winequality-white.csv", target="quality", metric="qwk"
    )
    assert stack.final.score > 0.5
