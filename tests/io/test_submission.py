from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

from kstack import KstackError, Model
from tests.helpers import SHARED, Constant, Echo, needs_shared, numeric, quiet_stack


def fitted(task="binary", labels=None, model=None, ids=range(30), **options):
    X, y, X_test = numeric(task)
    train = X.assign(id=range(1000, 1120), y=y if labels is None else np.array(labels)[y])
    stack = quiet_stack(train, X_test.assign(id=list(ids)), target="y", id="id", **options)
    return stack.add_level(
        [model or (Ridge() if task == "regression" else LogisticRegression())]
    ).run()


def sample(*columns, ids=range(30)):
    return pd.DataFrame({"ID": list(ids), **dict.fromkeys(columns, 0)})


def written(name="submission.csv"):
    return pd.read_csv(name, dtype=str, keep_default_na=False)


@given(order=st.permutations(range(30)))
def test_the_samples_header_ids_and_order_with_full_floats(order):
    stack = fitted()
    frame = stack.write_submission(sample=sample("Pred", ids=order))
    assert list(written()) == ["ID", "Pred"]
    assert list(written()["ID"]) == [str(k) for k in order]
    assert [float(text) for text in written()["Pred"]] == list(stack.final.test[order])
    pd.testing.assert_frame_equal(frame, pd.read_csv("submission.csv"))


def test_ids_stay_distinct_and_unchanged():
    ids = ["007", "7", "0013_01", "1e5", "9223372036854775809", "9223372036854775808", "NA"]
    Path("train.csv").write_text("id,x,y\n" + "".join(f"{k},{k},{k / 2}\n" for k in range(10)))
    Path("test.csv").write_text("id,x\n" + "".join(f"{id},{k}\n" for k, id in enumerate(ids)))
    Path("sample.csv").write_text("id,y\n" + "".join(f"{id},0\n" for id in ids[::-1]))
    stack = quiet_stack("train.csv", "test.csv", target="y", id="id").add_level([Echo()]).run()
    stack.write_submission(sample="sample.csv")
    assert written().to_numpy().tolist() == [[id, f"{k}.0"] for k, id in enumerate(ids)][::-1]


@pytest.mark.parametrize(
    ("labels", "texts"),
    [([0.0, 1.0], ["0", "1"]), ([False, True], ["False", "True"]), (["no", "yes"], ["no", "yes"])],
)
def test_labels_are_written_as_the_user_has_them(labels, texts):
    stack = fitted(labels=labels, metric="accuracy")
    stack.write_submission(sample=sample("y"))
    assert list(written()["y"]) == [texts[int(p > 0.5)] for p in stack.final.test]


@pytest.mark.parametrize("prefix", ["", "Status_"])
def test_class_columns_are_matched_by_label(prefix):
    stack = fitted("multiclass", ["C", "CL", "D"])
    frame = stack.write_submission(sample=sample(*(prefix + c for c in ("D", "C", "CL"))))
    assert_allclose(frame.iloc[:, 1:], stack.final.test[:, [2, 0, 1]])


def test_two_class_columns_for_a_binary_target():
    stack = fitted()
    frame = stack.write_submission(sample=sample("class_0", "class_1"))
    assert_allclose(frame.iloc[:, 1:], np.c_[1 - stack.final.test, stack.final.test])


def test_top_k_lists_the_likeliest_first():
    stack = fitted("multiclass", ["p", "q", "r"], metric="map@2")
    expected = [" ".join(pd.Series(row, list("pqr")).nlargest(2).index) for row in stack.final.test]
    assert list(stack.write_submission(sample=sample("y"))["y"]) == expected


def test_qwk_gives_the_level_between_the_cut_points():
    stack = fitted("multiclass", [3, 4, 5], Ridge(), metric="qwk")
    stack.write_submission(decision=[3.5, 4.5])
    assert list(written()["y"]) == [str(min(5, max(3, round(value)))) for value in stack.final.test]


def test_several_targets_are_matched_by_name():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X.assign(p=y, q=-y), X_test.rename_axis("ID"), target=["p", "q"])
    frame = stack.add_level([Ridge()]).run().write_submission(sample=sample("q", "p")[::-1])
    assert_allclose(frame[["p", "q"]], stack.final.test[::-1])


def test_rmsle_never_submits_a_negative_value():
    stack = fitted("regression", model=Model(Constant(-3), log_target=False), metric="rmsle")
    assert set(stack.write_submission()["y"]) == {0}


def test_a_short_sample_gives_only_its_header_with_a_notice(capsys):
    frame = fitted().write_submission(sample=sample("y", ids=range(3)))
    assert list(frame["ID"]) == list(range(30))
    assert "has 3 rows and the test table has 30" in capsys.readouterr().err


def test_a_forgotten_id_is_still_matched_by_the_samples_column():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X.assign(id=range(120)), X_test.assign(id=range(30)), target=y)
    frame = stack.add_level([Echo()]).run().write_submission(sample=sample("y")[::-1])
    assert_allclose(frame["y"], X_test["a"][::-1])


@pytest.mark.parametrize(
    ("stack", "given", "message"),
    [
        ({}, sample("y", ids=range(5, 35)), r"5 ids that the test table lacks \(30, 31"),
        ({}, sample("y", ids=[0] * 30), "repeats 1 id"),
        ({}, sample("p", "q"), "asks for p, q"),
        ({"task": "multiclass"}, sample("y"), "one column for 3 classes"),
        (
            {"task": "multiclass", "labels": ["a b", "c", "d"], "metric": "map@2"},
            sample("y"),
            "spaces",
        ),
        ({"model": LinearSVC(), "metric": "logloss"}, None, "predicts margins"),
        ({"task": "regression", "model": Constant(1e4), "metric": "rmsle"}, None, "infinite"),
    ],
)
def test_a_wrong_submission_is_never_written(stack, given, message):
    Path("submission.csv").write_text("the last good one")
    with pytest.raises(KstackError, match=message), np.errstate(over="ignore"):
        fitted(**stack).write_submission(sample=given)
    assert Path("submission.csv").read_text() == "the last good one"


def test_the_sample_itself_is_not_overwritten():
    sample("y").to_csv("submission.csv", index=False)
    with pytest.raises(KstackError, match="is the sample"):
        fitted().write_submission(sample="submission.csv")


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "gridlock_truncated_sample",
        "ncaa2018_composite_id_probability",
        "pawpularity_hex_id",
        "s6e1_regression_int_placeholder",
        "mallorn_string_id_label",
        "otto_class_columns",
    ],
)
def test_real_samples_of_every_shape(name):
    path = SHARED / "sample_submissions" / f"{name}.csv"
    shown = written(path)
    y = np.resize(shown.columns[1:], 90) if shown.shape[1] > 2 else np.arange(90) % 2
    ids = (range(90), shown.iloc[::-1, 0].to_numpy())
    stack = quiet_stack(np.arange(90)[:, None], np.ones((len(shown), 1)), target=y, id=ids)
    stack.add_level([LogisticRegression()]).run().write_submission(sample=path)
    assert list(written()) == list(shown)
    assert list(written().iloc[:, 0]) == list(shown.iloc[:, 0])
    assert_allclose(written().iloc[:, 1:].astype(float).squeeze(), stack.final.test)
