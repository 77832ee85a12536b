from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from kstack import KstackError, Stack
from tests.helpers import SHARED, needs_shared


def folder(labels, answers, **more):
    train = pd.DataFrame(
        {"Id": range(30), "x": np.arange(30) / 7, "y": np.resize(labels, 30), **more}
    )
    train.to_csv("train.csv", index=False)
    pd.DataFrame({"Id": [30, 31], "x": 1}).to_csv("Test.csv.gz", index=False)
    pd.DataFrame({"id": [30, 31], **answers}).to_csv("sample_submission.csv", index=False)
    Path("submission.csv").write_text("my own")
    return "."


@pytest.mark.parametrize(
    ("labels", "answers", "metric"),
    [
        ([0, 1], {"y": 0.5}, "auc"),
        ([0, 1], {"y": 0}, "auc"),
        ([0, 1], {"prediction": [0, 1]}, "accuracy"),
        ([False, True], {"y": False}, "accuracy"),
        (["p", "q", "r"], {"y": "p"}, "accuracy"),
        ([1, 2, 3], {"y": 1}, "accuracy"),
        (["p", "q", "r"], {"y": "p q"}, "map@2"),
        (["p", "q", "r"], {"p": 1, "q": 0, "r": 0}, "logloss"),
        ([1, 2, 3], {"y": 2.5}, "rmse"),
        (np.arange(30), {"y": 0}, "rmse"),
    ],
)
def test_the_sample_tells_the_id_the_target_and_a_metric_that_fits(labels, answers, metric):
    stack = Stack.from_folder(folder(labels, answers))
    assert list(stack.features(1)[0]) == ["x"]
    assert stack.dataset.metric.name == metric


def test_options_override_what_is_found():
    stack = Stack.from_folder(
        folder([0, 1], {"y": [0, 1]}, g=range(30)), metric="logloss", groups="g", cv=3
    )
    assert (stack.dataset.metric.name, len(stack.folds)) == ("logloss", 3)


def test_columns_that_test_lacks_are_left_out_with_a_notice(capsys):
    stack = Stack.from_folder(folder([0, 1], {"y": 0.5}, leak=1))
    assert list(stack.features(1)[0]) == ["x"]
    assert "Leaving out leak" in capsys.readouterr().err


def test_what_cannot_be_found_is_asked_for():
    with pytest.raises(KstackError, match="is not a folder"):
        Stack.from_folder("nowhere")
    with pytest.raises(KstackError, match="has no train tables"):
        Stack.from_folder(".")
    with pytest.raises(KstackError, match=r"one of y, z. Pass target="):
        Stack.from_folder(folder([0, 1], {"prediction": 0.5}, z=1))


@needs_shared
@pytest.mark.parametrize(
    ("name", "n_targets", "n_features", "metric"),
    [
        ("titanic", 1, 10, "accuracy"),
        ("house_prices", 1, 79, "rmse"),
        ("spaceship_titanic", 1, 12, "accuracy"),
        ("ps_s3e13_vector_borne", 1, 64, "map@3"),
        ("ps_s4e3_steel_plates", 7, 27, "auc"),
    ],
)
def test_real_downloads(name, n_targets, n_features, metric):
    dataset = Stack.from_folder(SHARED / name).dataset
    assert (len(dataset.targets), dataset.X.shape[1], dataset.metric.name) == (
        n_targets,
        n_features,
        metric,
    )


@pytest.mark.parametrize("labels", [["FALSE", "TRUE"], ["false", "true"], ["01", "02", "03"]])
def test_labels_go_out_as_they_were_spelled_and_never_over_the_tables(labels):
    stack = Stack.from_folder(folder(labels, {"y": labels[0]}), n_jobs=1)
    stack.add_level([LogisticRegression()]).run().write_submission()
    assert set(pd.read_csv("submission.csv", dtype=str)["y"]) <= set(labels)
    with pytest.raises(KstackError, match="Write to another path"):
        stack.write_submission("train.csv")
