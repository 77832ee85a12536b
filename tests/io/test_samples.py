"""Which column of a sample is a key, which row is which, and which class is the positive one."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.svm import LinearSVC

from kstack import KstackError, Stack, load, presets
from kstack.cli import main
from tests.helpers import booster, quiet_stack

rng = np.random.RandomState(0)
TABLE = pd.DataFrame({"id": range(100, 260), "store": rng.randint(1, 6, 160), "x": rng.randn(160)})
TABLE["y"] = 2 * TABLE["x"]
TRAIN, TRUTH = TABLE[:120], TABLE[120:].sample(frac=1, random_state=0).reset_index(drop=True)
TEST = TABLE[120:].drop(columns="y")


def write(train, test, sample):
    for name, table in {"train": train, "test": test, "sample_submission": sample}.items():
        table.to_csv(f"{name}.csv", index=False)


def submit(train, test, sample, model=None, check=True, **options):
    write(train, test, sample)
    stack = Stack.from_folder(".", cache=None, n_jobs=1, **options)
    stack.add_level([model or LinearRegression()]).run(keep_models=True).write_submission("out.csv")
    stack.save("stack.kstack")
    if check:
        result = CliRunner().invoke(main, ["check", "out.csv", "--sample", "sample_submission.csv"])
        assert result.exit_code == 0, result.output
    return pd.read_csv("out.csv", keep_default_na=False)


@pytest.mark.parametrize("placeholder", [0, rng.rand(40)], ids=["zero", "random"])
@pytest.mark.parametrize("header", ["id store y", "y id", "store y id"])
@pytest.mark.parametrize("in_test", [{}, {"y": np.nan}], ids=["", "empty target in test"])
def test_columns_that_test_has_are_keys_and_are_copied(header, placeholder, in_test):
    expected = TRUTH[header.split()]
    found = submit(TRAIN, TEST.assign(**in_test), expected.assign(y=placeholder))
    pd.testing.assert_frame_equal(found, expected)
    hidden = load("stack.kstack", test=TEST[:7]).write_submission("hidden.csv")
    pd.testing.assert_frame_equal(hidden, TABLE[120:127][header.split()].reset_index(drop=True))


def test_several_keys_may_name_a_row_together():
    def keyed(table):
        days = pd.Timestamp("2024-01-01") + pd.to_timedelta(table["id"] // 4 * 3, "D")
        return table.assign(day=days.dt.strftime("%m/%d/%Y"), store=table["id"] % 4).drop(
            columns="id"
        )

    expected = keyed(TRUTH)[["day", "store", "y"]]
    pd.testing.assert_frame_equal(submit(keyed(TRAIN), keyed(TEST), expected.assign(y=0)), expected)


@pytest.mark.parametrize("header", [["row_id", "y"], ["y", "line"]])
def test_an_id_under_another_name_is_joined_by_value(header):
    expected = TRUTH.assign(row_id=TRUTH["id"], line=TRUTH["id"])[header]
    sample = expected.assign(y=0)
    pd.testing.assert_frame_equal(submit(TRAIN, TEST, sample), expected)
    for id in ("id", None):
        stack = quiet_stack(TRAIN, TEST, target="y", id=id).add_level([LinearRegression()]).run()
        pd.testing.assert_frame_equal(stack.write_submission(sample=sample), expected)


def test_row_numbers_are_not_joined_with_a_feature_that_holds_the_same_values():
    train, test = (t.assign(rank=t.pop("id").sample(frac=1).rank().values) for t in (+TRAIN, +TEST))
    sample = pd.DataFrame({"ImageId": range(1, 41), "y": 0})
    with pytest.raises(KstackError, match=r"may count the test rows.*--id"):
        submit(train.astype({"rank": int}), test.astype({"rank": int}), sample)


@pytest.mark.parametrize("in_test_too", [False, True])
def test_the_id_may_be_the_group(in_test_too):
    train = TRAIN.assign(id=TRAIN["id"] // 2)
    test = TEST.assign(id=TEST["id"] // 2) if in_test_too else TEST
    write(train, test, test[["id"]].assign(y=0))
    stack = Stack.from_folder(".", groups="id", cache=None).add_level([LinearRegression()]).run()
    assert all(set(own // 2).isdisjoint(valid // 2) for own, valid in stack.folds)
    assert_allclose(stack.write_submission(), np.column_stack([test["id"], 2 * test["x"]]))


def test_which_copy_of_a_table_is_read_is_said(capsys):
    write(TRAIN[:50], TEST, TEST[["id"]].assign(y=0))
    TRAIN.to_parquet("train.parquet")
    os.utime("train.parquet", (0, 0))
    assert Stack.from_folder(".").dataset.n_rows == 120
    output = "Reading train.parquet, and not train.csv. train.csv was changed later."
    assert output in capsys.readouterr().err


FRAUD = TRAIN.assign(y=np.where(TRAIN["x"] + rng.randn(120) / 2 > 0, "fraud", "legit"))
IS_FRAUD = TEST["x"] > 0


@pytest.mark.parametrize("model", [LogisticRegression(), LinearSVC(), booster("xgboost")], ids=type)
@pytest.mark.parametrize(
    ("target", "column", "options"),
    [
        ("y", "fraud", {}),
        ("y", "isFraud", {}),
        ("Fraud", "p", {}),
        ("y", "y", {"pos_label": "fraud"}),
    ],
)
def test_a_name_or_pos_label_sets_the_positive_class(target, column, options, model, capsys):
    sample = TEST[["id"]].assign(**{column: 0.5})
    found = submit(FRAUD.rename(columns={"y": target}), TEST, sample, model, **options)
    assert roc_auc_score(IS_FRAUD, found[column]) > 0.9
    assert "(binary, positive class fraud) by auc (the default)" in capsys.readouterr().out


@pytest.mark.parametrize("model", [LogisticRegression(), LinearSVC()], ids=type)
def test_a_sample_that_comes_last_gets_the_class_that_it_names(model):
    stack = quiet_stack(FRAUD, TEST, target="y", id="id").add_level([model]).run()
    found = stack.write_submission(sample=TEST[["id"]].assign(fraud=0.5))
    assert stack.final.classes.tolist() == ["fraud", "legit"]
    assert roc_auc_score(IS_FRAUD, found["fraud"]) > 0.9


def test_a_column_named_after_a_label_may_hold_booleans():
    sample = TEST[["id"]].assign(fraud=0)
    found = submit(FRAUD, TEST, sample, LogisticRegression(), metric="accuracy")
    assert (found["fraud"] == IS_FRAUD.to_numpy()).mean() > 0.8


def test_pos_label_beats_a_name_and_must_be_a_label():
    sample = TEST[["id"]].assign(fraud=0.5)
    found = submit(FRAUD, TEST, sample, LogisticRegression(), pos_label="legit")
    assert roc_auc_score(~IS_FRAUD, found["fraud"]) > 0.9
    with pytest.raises(KstackError, match=r"pos_label='frod'.*Choose from: fraud, legit"):
        Stack.from_folder(".", pos_label="frod")


@pytest.mark.parametrize(
    ("name", "labels"), [("no_show", ["no", "yes"]), ("class_0", [0, 1]), ("0", ["0", "1"])]
)
def test_a_name_that_only_resembles_a_label_changes_nothing(name, labels):
    stack = quiet_stack(TRAIN.assign(**{name: labels * 60}), target=name)
    assert stack.dataset.targets[0].labels.tolist() == labels


def test_a_guessed_metric_is_pointed_out_and_na_may_be_a_label(capsys):
    train = TRAIN.assign(y=np.select([TRAIN["x"] > 0.5, TRAIN["x"] > -0.5], ["APAC", "NA"], "EMEA"))
    sample = TEST[["id"]].assign(y=["NA", "EMEA"] * 20)
    assert set(submit(train, TEST, sample, LogisticRegression())["y"]) == {"APAC", "EMEA", "NA"}
    assert "by accuracy (guessed from the sample)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "make_id",
    [
        lambda when: when.strftime("%Y-%m-%d %H:%M:%S"),
        lambda when: when.strftime("%m/%d/%Y %H:%M"),
        lambda when: [f"r{k}_{hour}" for k, hour in enumerate(when.hour)],
    ],
)
def test_the_recipe_learns_from_an_id_that_holds_a_date_or_parts_that_repeat(make_id):
    when = pd.date_range("2024-01-01", periods=480, freq="h")
    table = pd.DataFrame({"key": make_id(when), "x": rng.randn(480), "y": when.hour + 0.5})
    held = np.random.RandomState(0).rand(480) < 0.25
    write(table[~held], table[held].drop(columns="y"), table[held][["key"]].assign(y=0))
    stack = Stack.from_folder(".", cache=None, n_jobs=1, cv=2)
    stack.add_level({"forest": presets.base_level(stack)["forest"]}).run(keep_models=True)
    assert list(stack.features(1)[0]) == ["x"]
    assert np.abs(stack.write_submission()["y"] - table["y"][held].to_numpy()).mean() < 2.5
    assert_allclose(stack.predict("test.csv"), stack.final.test)
    with pytest.raises(KstackError, match="lack the id column 'key'"):
        stack.predict(table[["x"]])


def test_the_command_takes_the_options_that_errors_name():
    def spelled(table):
        days = [f"{1 + k % 12:02}/{1 + k // 12:02}/2024" for k in range(len(table))]
        return table.assign(day=days, code="1,5", x=table["x"].abs().map("1,{:.0f}00".format))

    write(spelled(FRAUD), spelled(TEST), TEST[["id"]].assign(y=0.5))
    options = "--decimal . --date-order dmy --keep-raw code --time day --pos-label fraud"
    done = CliRunner().invoke(main, ["run", ".", "--time-limit", "0.1", *options.split()])
    assert done.exit_code == 0, done.output
    assert "positive class fraud" in done.output
    assert "5 folds, forward in time" in done.output
    assert Path("submission.csv").exists()


def forecast(spelling, n_days):
    days = pd.date_range("2024-01-01", periods=40 + n_days).strftime(spelling)
    table = pd.DataFrame({"date": days.repeat(12), "store": np.resize(range(12), 12 * len(days))})
    table = table.assign(store=table["store"].map("{:03}".format), y=table["store"] * 2.5)
    return table[:480], table[480:].reset_index(drop=True)


@pytest.mark.parametrize("spelling", ["%m/%d/%Y", "%Y%m%d"])
@pytest.mark.parametrize(("n_days", "n_lines"), [(1, 12), (3, 36), (3, 14)])
def test_keys_are_written_as_the_test_file_has_them(spelling, n_days, n_lines):
    train, test = forecast(spelling, n_days)
    submit(train, test.drop(columns="y"), test[:n_lines].assign(y=0), check=n_lines == len(test))
    load("stack.kstack", test="test.csv").write_submission("hidden.csv")
    for file in ("out.csv", "hidden.csv"):
        found = pd.read_csv(file, dtype={"date": str, "store": str})
        pd.testing.assert_frame_equal(found, test, check_dtype=False)


@pytest.mark.parametrize("column", ["predicted_charged_off", "charged off label", "isChargedOff"])
def test_a_label_is_recognised_among_other_words(column):
    train = TRAIN.assign(y=np.where(TRAIN["x"] > 0, "charged off", "paid"))
    found = submit(train, TEST, TEST[["id"]].assign(**{column: 0.5}), LogisticRegression())
    assert roc_auc_score(TEST["x"] > 0, found[column]) > 0.9


def test_blend_keeps_the_positive_class_of_the_files():
    train = TRAIN.assign(y=np.where(TRAIN["x"] > 0, "fraud", "legit"))
    train.to_csv("train.csv", index=False)
    stack = quiet_stack(train, TEST, target="y", id="id", pos_label="fraud")
    stack.add_level([LogisticRegression()]).run().export("team")
    arguments = ["blend", "team", "--train", "train.csv", "--target", "y", "--out", "out.csv"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    assert roc_auc_score(TEST["x"] > 0, pd.read_csv("out.csv")["y"]) > 0.9
