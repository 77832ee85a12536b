"""Train is compared with test before any fit, and the folds imitate the difference."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit

from kstack import Average, KstackError, Model, Stack, presets
from tests.helpers import ROOT, SHARED, needs_shared, numeric, quiet_stack


def as_sets(splits):
    return [(set(train), set(valid)) for train, valid in splits]


def shuffled(n_rows):
    return as_sets(KFold(5, shuffle=True, random_state=42).split(range(n_rows)))


def visits(n_patients=40):
    """Each patient has a level of their own, which their other features give away."""
    rng = np.random.RandomState(0)
    patient = np.repeat(rng.permutation(n_patients), 8)
    table = pd.DataFrame({"patient": patient, "height": rng.randn(n_patients)[patient]})
    table["y"] = rng.randn(n_patients)[patient] + rng.randn(len(table)) / 10
    return table


def sales(n_days=60):
    rng = np.random.RandomState(0)
    days = np.repeat(pd.date_range("2024-01-01", periods=n_days), 4)
    table = pd.DataFrame({"day": days, "shop": np.resize(list("abcd"), len(days))})
    return table.assign(y=np.arange(len(table)) / 10 + rng.randn(len(table)))


@pytest.mark.parametrize(
    "spell", [lambda p: p, lambda p: p / 1, lambda p: "P" + p.astype(str), pd.Categorical]
)
def test_new_entities_in_test_give_group_folds(spell, capsys):
    table = visits()
    train, test = (t.assign(patient=spell(t["patient"])) for t in (table[:240], table[240:]))
    stack = Stack(train, test.drop(columns="y"), target="y", cache=None, n_jobs=1)
    assert "new values of 'patient', so the folds keep" in capsys.readouterr().out
    splitter = GroupKFold(5, shuffle=True, random_state=42)
    assert as_sets(stack.folds) == as_sets(splitter.split(train, groups=train["patient"]))
    member = stack.add_level([ExtraTreesRegressor(10)]).run().final
    assert member.score > 0.5 * np.sqrt(np.mean((member.test - test["y"]) ** 2))


def test_an_entity_inside_the_id_counts_too():
    table = visits()
    table["id"] = [f"P{patient}_{k % 8}" for k, patient in enumerate(table.pop("patient"))]
    stack = quiet_stack(table[:240], table[240:], target="y", id="id")
    for train, valid in stack.folds:
        assert set(table["height"][train]).isdisjoint(table["height"][valid])


def test_of_nested_entities_the_coarsest_is_kept_whole():
    table = visits().assign(hospital=np.arange(320) // 40)
    for train, valid in quiet_stack(table[:240], table[240:], target="y").folds:
        assert set(train // 40).isdisjoint(valid // 40)


@pytest.mark.parametrize(
    "spell",
    [
        lambda day: {"day": day},
        lambda day: {"day": day.dt.strftime("%m/%d/%Y")},
        lambda day: {"when": day.dt.strftime("%Y%m%d").astype(int)},
        lambda day: {"day": day.astype(str).astype("category")},
        lambda day: {"day": day.astype(str).convert_dtypes(dtype_backend="pyarrow")},
        lambda day: {"day": day.dt.date.astype("date32[pyarrow]")},
        lambda day: {"day_number": day.dt.day_of_year},
    ],
)
def test_later_dates_in_test_give_forward_folds_in_any_row_order(spell, capsys):
    table = sales()
    days = table.pop("day")
    table = table.assign(**spell(days))
    train = table[:192].sample(frac=1, random_state=0)
    stack = Stack(train, table[192:], target="y", cache=None)
    assert "so the folds run forward in time" in capsys.readouterr().out
    folds = [(train.index[rows], train.index[valid]) for rows, valid in stack.folds]
    assert as_sets(folds) == as_sets(TimeSeriesSplit(5).split(train))


def test_entities_that_span_time_come_before_later_dates():
    table = visits().assign(day=np.resize(np.arange(8), 320) + 8 * (np.arange(320) >= 240))
    for train, valid in quiet_stack(table[:240], table[240:], target="y").folds:
        assert set(table["patient"][train]).isdisjoint(table["patient"][valid])


@pytest.mark.parametrize(("table", "n_rows"), [(visits(), 240), (sales(), 192)])
def test_a_number_of_folds_still_shuffles_and_so_does_a_random_split(table, n_rows):
    stack = quiet_stack(table[:n_rows], table[n_rows:], target="y", cv=5)
    assert as_sets(stack.folds) == shuffled(n_rows)
    table = table.sample(frac=1, random_state=0).assign(serial=range(len(table)))
    assert as_sets(quiet_stack(table[:n_rows], table[n_rows:], target="y").folds) == shuffled(
        n_rows
    )


@given(times=st.lists(st.integers(0, 12), min_size=2).filter(lambda t: len(set(t)) > 1))
def test_under_time_every_training_row_precedes_every_validation_row(times):
    times = np.array(times)
    folds = quiet_stack(times[:, None], target=np.arange(len(times)) / 2 + 0.1, time=times).folds
    assert len(folds)
    for train, valid in folds:
        assert set(train) == set(np.flatnonzero(times < times[valid].min()))
    assert set(np.flatnonzero(times == times.max())) <= set(folds[-1][1])


@pytest.mark.parametrize("cv", [None, 3, TimeSeriesSplit(3)])
@pytest.mark.parametrize("mode", ["stacking", "blending"])
def test_time_gives_the_results_of_a_table_in_time_order(cv, mode):
    table = sales()
    table["day"] += pd.to_timedelta(np.resize(range(4), len(table)), "h")
    mixed = table.sample(frac=1, random_state=0)

    def run(train, **options):
        stack = quiet_stack(train, table[:9], target="y", **options)
        return stack.add_level([Ridge(), Ridge(99)]).add_level([Average()]).run(mode).final

    expected = run(table, cv=TimeSeriesSplit(5 if cv is None else 3))
    found = run(mixed, time="day", cv=cv)
    assert_allclose(found.oof, expected.oof[mixed.index])
    assert_allclose(found.test, expected.test)


def test_time_and_groups_give_forward_folds_of_whole_groups():
    table = visits().assign(day=np.arange(320) // 8 + np.resize(range(8), 320))
    for train, valid in quiet_stack(table, target="y", time="day", groups="patient").folds:
        assert table["day"][train].max() < table["day"][valid].min()
        assert set(table["patient"][train]).isdisjoint(table["patient"][valid])


def test_the_holdout_under_time_and_groups_is_later_and_of_whole_groups():
    table = visits().assign(day=np.arange(320) // 8 + np.resize(range(8), 320))
    stack = quiet_stack(table, target="y", time="day", groups="patient").add_level([Ridge()])
    [(train, valid)] = stack.run("blending").final.folds
    assert table["day"][train].max() < table["day"][valid].min()
    assert set(table["patient"][train]).isdisjoint(table["patient"][valid])


def test_time_is_refused_with_groups_that_span_the_period():
    table = visits().assign(day=np.random.RandomState(0).randint(0, 100, 320))
    with pytest.raises(KstackError, match=r"groups overlap in time.*but not both"):
        quiet_stack(table, target="y", time="day", groups="patient")


def test_a_levels_cv_overrules_inferred_groups():
    table, folds = visits(), KFold(3, shuffle=True, random_state=0)
    stack = quiet_stack(table[:240], table[240:], target="y").add_level([Ridge()], cv=folds)
    assert as_sets(stack.run().final.folds) == as_sets(folds.split(table[:240]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["soon", "later"], "takes dates or numbers"),
        ([1, None], "is missing"),
        ([1, 1], "every row"),
    ],
)
def test_a_bad_time_column_is_named(values, message):
    with pytest.raises(KstackError, match=message):
        quiet_stack(sales().assign(t=values * 120), target="y", time="t")


@pytest.mark.parametrize(
    ("in_train", "in_test", "reason"),
    [
        ([5.0, np.nan], np.nan, "is empty in the test table"),
        (["yes", "no"], None, "is empty in the test table"),
        (["Male", "Female"], "M", r"has other levels in the test table \(M\)"),
    ],
)
def test_a_column_that_test_cannot_use_is_left_out_or_refused(in_train, in_test, reason, capsys):
    X, y, X_test = numeric()
    stack = quiet_stack(X.assign(paid=np.take(in_train, y)), X_test.assign(paid=in_test), target=y)
    assert {tuple(member.features) for member in presets.base_level(stack).values()} == {tuple(X)}
    assert "Leaving out paid" in capsys.readouterr().err
    with pytest.raises(KstackError, match=f"'paid' {reason}.*features="):
        stack.add_level({"m": Ridge()}).run()
    assert stack.add("m", Model(Ridge(), features=list(X))).run().final.score < 0.95


def test_a_column_that_is_seldom_filled_may_be_empty_in_test_by_chance():
    X, y, X_test = numeric()
    stack = quiet_stack(
        X.assign(rare=[1, 2] + [np.nan] * 118), X_test.assign(rare=np.nan), target=y
    )
    assert stack.add_level([Ridge()]).run().final.score > 0.7


def keeps_shuffled_folds(stack):
    target, *others = stack.dataset.targets
    splitter = KFold if others or stack.task == "regression" else StratifiedKFold
    expected = splitter(5, shuffle=True, random_state=42).split(target.y, target.y)
    return as_sets(stack.folds) == as_sets(expected) and not stack.dataset.shift.unusable


FOLDERS = sorted(
    file.parent
    for top in (ROOT / "data", SHARED)
    for file in top.glob("*/test.csv*")
    if any(file.parent.glob("*submission*"))
)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_ordinary_competitions_keep_shuffled_folds(folder):
    assert keeps_shuffled_folds(Stack.from_folder(folder, verbose=False))


@needs_shared
@pytest.mark.filterwarnings("ignore:The least populated class")
def test_ordinary_tables_keep_shuffled_folds():
    tables = {row.file: row.target for row in pd.read_csv(SHARED / "suite.csv").itertuples()}
    tables |= {
        "bike_hourly/hour.csv": "cnt",
        "parkinsons_telemonitoring/parkinsons_updrs.csv": "total_UPDRS",
    }
    for row in pd.read_csv(SHARED / "tabarena/index.csv").itertuples():
        tables[f"tabarena/{row.name}.csv.gz"] = row.target
    for file, target in tables.items():
        table = pd.read_csv(SHARED / file)
        held = np.random.RandomState(0).rand(len(table)) < 0.25
        held = table.pop("split") == "test" if "split" in table else held
        assert keeps_shuffled_folds(quiet_stack(table[~held], table[held], target=target)), file
