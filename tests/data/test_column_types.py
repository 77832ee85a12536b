"""Numbers, dates and categories are recognised once, and read alike in every table."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

from kstack import KstackError, Model, load, presets
from tests.helpers import fit_one, numeric, quiet_stack, raw


def read(train, test=None, **options):
    """One column, or several, as members see them in the training table and the test table."""
    train, test = (
        None if one is None else pd.DataFrame(one if isinstance(one, dict) else {"x": one})
        for one in (train, test)
    )
    stack = quiet_stack(train, test, target=np.arange(len(train)), metric="mae", cv=2, **options)
    columns = [table["x"].tolist() for table in stack.features(1) if table is not None]
    return columns[0] if test is None else columns


TIME_FORMATS = [
    *("%m/%d/%Y %H:%M:%S", "%d/%m/%Y %I:%M:%S %p", "%d.%m.%Y, %H:%M:%S", "%d-%b-%Y %H:%M:%S"),
    *("%B %d, %Y at %I:%M:%S %p", "%a %b %d %H:%M:%S +0000 %Y", "%Y/%m/%d %H:%M:%S"),
    *("%a %b %d %H:%M:%S PDT %Y", "%a %b %d %Y %H:%M:%S GMT+0000 (UTC)", "%Y-%m-%d %H:%M:%S EST"),
    *("%d%b%Y:%H:%M:%S", "%d/%b/%Y:%H:%M:%S +0000", "%Y%m%dT%H%M%S"),
]


@given(
    times=st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)), min_size=1),
    form=st.sampled_from(TIME_FORMATS),
)
def test_any_times_come_back_from_any_spelling(times, form):
    times = [time.replace(microsecond=0) for time in (*times, datetime(2024, 1, 31, 12, 5))]
    assert [datetime.fromisoformat(t) for t in read([t.strftime(form) for t in times])] == times


@given(
    cents=st.lists(st.integers(-(10**12), 10**12), min_size=1),
    marks=st.sampled_from([",.", ".,", " ,", "'."]),
    form=st.sampled_from(["{}", "${}", "{} €", "EUR {}"]),
)
def test_any_amounts_come_back_from_any_spelling(cents, marks, form):
    amounts = [number / 100 for number in (*cents, 123456)]
    texts = [form.format(f"{one:,.2f}".translate(str.maketrans(",.", marks))) for one in amounts]
    assert read(texts) == pytest.approx(amounts, rel=1e-14)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["12%", "7.5%"], [0.12, 0.075]),
        (["$20,377", "$1,204"], [20377, 1204]),
        (["1,204.5", "3,000"], [1204.5, 3000]),
        (["1,5", "3,000"], [1.5, 3]),
        (["12,34,567", "1,000"], [1234567, 1000]),
        (["1", "2", "?", "#DIV/0!"], [1, 2, np.nan, np.nan]),
        (["1", "2"] * 20 + ["two"], [1, 2] * 20 + [np.nan]),
        ([1.5, 2, "?"], [1.5, 2, np.nan]),
        (["1 year", *(f"{k} years" for k in range(2, 30))], range(1, 30)),
        (["1.5", "inf", "-"], [1.5, np.inf, np.nan]),
    ],
)
def test_amounts_are_numbers(texts, expected):
    assert_array_equal(read(texts), expected)


@pytest.mark.parametrize(
    "texts",
    [
        ["1", "2", "3"],
        ["007", "012", "?"],
        ["2", "3", "4", "more"],
        ["1st", "2nd", "3rd"],
        ["36 months", "60 months"],
        ["1.2.10", "3.11.2"],
        ["10-20", "20-30"],
        ["1,2", "3", "1,2,3"],
        ["12-34-56", "40-47-84"],
        ["2011-12", "2012-13", "2013-14"],
        ["2009-10", "2010-11", "2011-12"],
        ["Marathon 2016", "Junior 2011"],
        [*(str(k) for k in range(1, 21)), *[">20", "<1"] * 3],
        [f"{k}{letter}" for k in range(1, 30) for letter in "ABCDEF"],
        [*(str(k) for k in range(100, 900, 10)), *(f"{k}k" for k in range(1, 9))],
    ],
)
def test_codes_stay_text(texts):
    assert read(texts) == texts


def test_an_ambiguous_comma_is_refused_unless_something_settles_it():
    texts = ["1,234", "20,377"]
    with pytest.raises(KstackError, match=r"'1,234' in column 'x'.*decimal=.*--decimal"):
        read(texts)
    assert read(texts, decimal=",") == [1.234, 20.377]
    assert read(texts, decimal=".") == read({"x": texts, "z": [0.5, 1]}) == [1234, 20377]
    assert read({"x": texts, "z": ["0,5", "1"]}) == [1.234, 20.377]
    assert read(["1,234.5", "1"], texts)[1] == [1234, 20377]


def test_points_mark_thousands_in_a_file_with_decimal_commas():
    Path("train.csv").write_text("x;y\n" + "1.200;0,5\n950;1,25\n12.345;2\n" * 4)
    stack = quiet_stack("train.csv", target="y")
    assert stack.features(1)[0]["x"].tolist() == [1200, 950, 12345] * 4
    assert stack.dataset.targets[0].y.tolist() == [0.5, 1.25, 2] * 4


def test_day_and_month_are_never_guessed():
    texts, january = ["01/02/2024", "01/03/2024"], ["2024-01-02", "2024-01-03"]
    with pytest.raises(KstackError, match=r"'01/02/2024' in column 'x'.*'dmy' or.*--date-order"):
        read(texts)
    with pytest.raises(KstackError, match="The test table has dates such as"):
        read(january, texts)
    assert read(texts, date_order="dmy") == ["2024-02-01", "2024-03-01"]
    assert read(texts, date_order="mdy") == january
    assert read(texts, ["01/31/2024"])[0] == january
    assert read(["01/31/2024"] * 2, texts)[1] == january
    assert read({"x": texts, "z": ["12/24/2023"] * 2}) == january


def test_a_short_year_that_may_come_first_is_not_guessed():
    days = pd.date_range("2023-12-01", periods=90)
    with pytest.raises(KstackError, match="date_order='ymd'"):
        read(days.strftime("%y-%m-%d"))
    assert read(days.strftime("%y-%m-%d"), date_order="ymd") == list(days.astype(str))


@pytest.mark.parametrize(("first", "last"), [(1935, 2006), (1940, 1965), (2015, 2045)])
def test_short_years_stay_in_order(first, last):
    days = pd.to_datetime([f"{year}-03-25" for year in range(first, last)])
    assert read(days.strftime("%m/%d/%y")) == list(days.astype(str))


@pytest.mark.parametrize(
    "texts", [["13/01/2024", "01/13/2024", "14/01/2024"], ["3 März 2024", "5 Dezember 2023"]]
)
def test_dates_in_mixed_formats_are_refused_with_advice(texts):
    with pytest.raises(KstackError, match=r"holds dates, but.*keep_raw=\['x'\]"):
        read(texts)
    assert read(texts, keep_raw=["x"]) == texts


@pytest.mark.parametrize("as_text", [True, False])
def test_the_recipe_sees_the_local_hour_whatever_the_offset(as_text):
    times = pd.Series(pd.date_range("2024-01-01", periods=300, freq="25h", tz="Europe/Berlin"))
    X = pd.DataFrame({"x": times.map(pd.Timestamp.isoformat) if as_text else times})
    stack = quiet_stack(X, target=np.arange(300) / 2)
    seen = presets.base_level(stack)["forest"].estimator[0].fit_transform(stack.features(1)[0])
    assert seen["x hour"].tolist() == times.dt.hour.tolist()


def test_a_unit_that_changes_the_scale_is_refused():
    with pytest.raises(KstackError, match="in %, and the training table in no unit"):
        read([12, 45], ["12%", "45%"])
    assert read([0.12, 0.45], ["12%", "45%"])[1] == [0.12, 0.45]


def test_a_level_is_respelled_only_if_training_has_one_such():
    train = ["red", "Blue", "blue", "green"]
    assert read(train, ["RED", "BLUE", "blue", "pink"])[1] == ["red", "BLUE", "blue", "pink"]
    assert read(pd.Categorical(train), ["Green"])[1] == ["green"]
    assert read(train, ["RED"], keep_raw="x")[1] == ["RED"]


@pytest.fixture
def garages():
    rng = np.random.RandomState(0)
    table = pd.DataFrame({"id": range(200), "garage": rng.choice(["None", "NA", "Own", None], 200)})
    table["day"] = [f"2024-{month:02}-15" for month in rng.randint(1, 13, 200)]
    table["price"] = rng.randint(1000, 9000, 200) / 1
    return table, (table["garage"] == "None") & (table["day"] > "2024-07")


@pytest.mark.parametrize("dtype", [object, "category"])
def test_new_rows_are_read_as_training_saw_them(garages, dtype):
    table, y = garages
    table = table.astype({"garage": dtype})
    stack = quiet_stack(table, table, target=y, id="id", cv=2)
    stack.add_level([LogisticRegression()]).run(keep_models=True).save("stack.kstack")
    table.assign(
        day=pd.to_datetime(table["day"]).dt.strftime("%m/%d/%Y"),
        price=table["price"].map("${:,.0f}".format),
    ).to_csv("new.csv", index=False)
    assert_allclose(stack.predict_proba("new.csv")[:, 1], stack.final.test)
    assert_allclose(load("stack.kstack", test="new.csv").final.test, stack.final.test)


def test_none_in_a_frame_is_missing_if_it_was_so_in_the_training_file(garages):
    table, y = garages
    table.to_csv("train.csv", index=False)
    X, X_test = quiet_stack("train.csv", table, target=y, id="id").features(1)
    assert X_test["garage"].isna().tolist() == X["garage"].isna().tolist()


def test_a_members_data_and_extra_rows_get_types_too():
    rng = np.random.RandomState(0)
    X = pd.DataFrame({"x": rng.randint(1000, 9000, 80)})
    texts, y = X.map("${:,}".format), X["x"].to_numpy() / 7
    members = {
        "own": Model(Ridge(), data=(texts[:60], texts[60:])),
        "extra": Model(
            DecisionTreeRegressor(), extra_rows=(texts[60:], y[60:]), allow_test_rows=True
        ),
    }
    stack = quiet_stack(X[:60], X[60:], target=y[:60]).add_level(members).run()
    for name in members:
        assert_allclose(stack[name].test, y[60:], rtol=1e-6)


def test_a_target_may_be_an_amount_but_labels_stay_as_written():
    X = pd.DataFrame({"x": range(60)})
    amounts = quiet_stack(X.assign(y=[f"${1000 + k:,}" for k in range(60)]), target="y")
    assert amounts.dataset.targets[0].y.tolist() == list(range(1000, 1060))
    labels = quiet_stack(X.assign(y=["10%", "20%"] * 30), target="y")
    assert labels.dataset.targets[0].labels.tolist() == ["10%", "20%"]
    assert len(quiet_stack(X.assign(y=["0", "1", "?"] * 20), target="y").folds.rows) == 40


@pytest.mark.parametrize("labels", [["EU", "NA"], ["AS", "EU", "NA"]])
def test_na_is_a_label_among_codes(labels):
    pd.DataFrame({"x": range(30), "y": np.resize(labels, 30)}).to_csv("train.csv", index=False)
    assert quiet_stack("train.csv", target="y").dataset.targets[0].labels.tolist() == labels


def test_na_among_other_labels_is_missing_unless_kept_raw(capsys):
    Path("train.csv").write_text("x,y\n" + "1,no\n2,yes\n3,NA\n" * 5)
    assert quiet_stack("train.csv", target="y").task == "binary"
    assert "NA is a class, pass keep_raw=['y']" in capsys.readouterr().err
    assert quiet_stack("train.csv", target="y", keep_raw=["y"]).task == "multiclass"


@pytest.mark.parametrize("label", ["Grand Total", "shop"])
def test_a_row_of_totals_is_found_with_or_without_its_label(label):
    table = pd.DataFrame({"shop": [f"s{k % 3}" for k in range(30)], "y": np.arange(30) / 4})
    table.loc[30] = [label, table["y"].sum()]
    with pytest.raises(KstackError, match=f"row 31: {label}, 108.75"):
        quiet_stack(table, target="y")
    table.loc[30, "y"] = 99.0
    assert quiet_stack(table, target="y").dataset.n_rows == 31


def test_one_marker_among_many_whole_numbers_is_found():
    texts = [str(number) for number in range(1, 12_000)]
    texts[7] = "?"
    assert np.isnan(read(texts)).nonzero()[0].tolist() == [7]


def test_both_unicode_forms_of_a_training_level_are_one_level():
    composed, decomposed = "Z\u00fcrich", "Zu\u0308rich"
    assert read([composed, decomposed, "Lima"], [decomposed])[1] == [composed]
    assert read([composed, decomposed, "Lima"]) == [composed, composed, "Lima"]


@pytest.mark.parametrize("options", [{}, {"metric": "accuracy"}, {"task": "multiclass"}])
@pytest.mark.parametrize(
    "labels",
    [
        [f"{k}A" for k in range(1, 25)],
        list(pd.date_range("2020-01-01", periods=24, freq="MS").strftime("%b-%y")),
        ["10%", "20%", "unknown"],
    ],
)
def test_labels_that_look_like_amounts_or_dates_stay_as_written(labels, options):
    stack = quiet_stack(
        pd.DataFrame({"x": range(120), "y": np.resize(labels, 120)}), target="y", **options
    )
    assert stack.dataset.targets[0].labels.tolist() == sorted(labels)


def test_commas_in_a_list_column_do_not_turn_points_into_thousands():
    Path("train.csv").write_text("tags,y\n" + '1,8.599\n"1,2",41.024\n"2,3",7.125\n' * 4)
    with pytest.raises(KstackError, match=r"the point in y may stand for.*--decimal"):
        quiet_stack("train.csv", target="y")
    expected = [8.599, 41.024, 7.125] * 4
    assert (
        quiet_stack("train.csv", target="y", decimal=".").dataset.targets[0].y.tolist() == expected
    )
    pd.read_csv("train.csv").assign(x=0.5).to_csv("train.csv", index=False)
    assert quiet_stack("train.csv", target="y").dataset.targets[0].y.tolist() == expected


NEW_YORK = pd.Series(pd.date_range("2024-01-01", periods=200, freq="25h", tz="America/New_York"))


@pytest.mark.parametrize("as_text", [True, False])
def test_times_in_another_zone_are_converted_to_the_training_tables(as_text):
    in_utc = NEW_YORK.dt.tz_convert("UTC")
    train, test = read(NEW_YORK, in_utc.dt.strftime("%Y-%m-%dT%H:%M:%SZ") if as_text else in_utc)
    assert train == test == NEW_YORK.dt.tz_localize(None).tolist()


def test_local_offsets_against_utc_are_read_in_utc_or_refused():
    local, in_utc = (
        t.map(pd.Timestamp.isoformat) for t in (NEW_YORK, NEW_YORK.dt.tz_convert("UTC"))
    )
    for times in read(local, in_utc):
        assert pd.to_datetime(times, utc=True).tolist() == NEW_YORK.tolist()
    stack = quiet_stack(local.to_frame("x"), target=np.arange(200) / 2).add_level([Ridge()])
    with pytest.raises(KstackError, match="has 'x' in UTC, and the training table in local time"):
        stack.run(keep_models=True).predict(in_utc.to_frame("x"))


def test_one_new_row_may_lack_the_currency_and_be_of_any_size():
    amounts = np.arange(20, 100)
    stack = quiet_stack(pd.DataFrame({"x": [f"${k}" for k in amounts]}), target=amounts / 2)
    stack.add_level([Ridge(0)]).run(keep_models=True)
    assert_allclose(stack.predict(pd.DataFrame({"x": [2500.0]})), [1250])


def test_a_row_of_totals_is_found_above_one_of_averages():
    table = pd.DataFrame({"shop": [f"s{k % 3}" for k in range(30)], "y": np.arange(30) / 4})
    table.loc[30], table.loc[31] = ["Total", 108.75], ["Average", 3.625]
    with pytest.raises(KstackError, match=r"row 31: Total.*and those below it"):
        quiet_stack(table, target="y")


@pytest.mark.parametrize("backend", ["pyarrow", "numpy_nullable"])
def test_other_dtype_backends_give_the_same_predictions(backend):
    X, y, X_test = raw("regression")
    train, test = (
        table.drop(columns=["grade", "nothing", "ratio", "flag"]).assign(
            price=(table["a"] * 9000).map("${:,.2f}".format), day=table["day"].astype(str)
        )
        for table in (X, X_test.assign(city=X_test["city"].str.upper()))
    )
    expected = fit_one(Ridge(), train, y, test)
    train, test = (table.convert_dtypes(dtype_backend=backend) for table in (train, test))
    assert_allclose(fit_one(Ridge(), train, y, test).test, expected.test, rtol=1e-5)


def test_a_column_that_is_empty_in_new_rows_is_pointed_out(capsys):
    X, y, X_test = numeric()
    stack = quiet_stack(X, X_test, target=y).add_level([LogisticRegression()])
    stack.run(keep_models=True).save("stack.kstack")
    load("stack.kstack", test=X_test.assign(a=np.nan))
    assert "Column 'a' is empty in the test table" in capsys.readouterr().err
