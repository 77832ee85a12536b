import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.svm import LinearSVC

from kstack import Average, KstackError, Metric
from tests.helpers import numeric, quiet_stack
from tests.report.stacks import WEIGHTS, N, two_levels


def reference(true, y_pred, **options):
    report = metrics.classification_report(true, y_pred, output_dict=True, **options)
    if "accuracy" in report:
        report["micro avg"] = [report["accuracy"]] * 3 + [report["macro avg"]["support"]]
    return {name: list(pd.Series(row)) for name, row in report.items()}


def assert_same(report, expected):
    assert list(report.index[-3:]) == ["micro avg", "macro avg", "weighted avg"]
    assert_allclose(report, [expected[str(name)] for name in report.index])


def test_the_report_is_scikit_learns_on_the_weighted_holdout():
    labels = np.array(["low", "mid", "high"])[numeric("multiclass", N)[1]]
    stack, y = two_levels("multiclass", y=labels, sample_weight=WEIGHTS)
    final = stack.run("blending", holdout=0.4).final
    rows = ~np.isnan(final.oof[:, 0])
    y_pred = final.classes[final.oof[rows].argmax(axis=1)]
    report = stack.classification_report()
    assert list(report.index[:3]) == ["high", "low", "mid"]
    assert_same(report, reference(y[rows], y_pred, sample_weight=WEIGHTS[rows]))


def test_several_binary_targets_get_a_row_each():
    stack, y = two_levels(several=True)
    y_pred = stack.run()["tree"].oof > 0.5
    expected = reference(y, y_pred, target_names=["first", "second"], zero_division=0)
    assert_same(stack.classification_report("tree"), expected)


def test_margins_are_cut_at_zero():
    stack, y = two_levels()
    stack.add("svm", LinearSVC()).run()
    assert_same(stack.classification_report("svm"), reference(y, (stack["svm"].oof > 0) * 1))


def test_a_metric_of_probabilities_fits_no_threshold():
    brier = Metric(metrics.brier_score_loss, greater_is_better=False, needs="probability")
    stack, y = two_levels(metric=brier)
    assert_same(stack.run().classification_report(), reference(y, (stack.final.oof > 0.5) * 1))


def test_a_fitted_threshold_gives_the_f1_of_the_leaderboard():
    stack, y = two_levels(y=numeric("regression", N)[1] > 20, metric="f1")
    member = stack.run()["line"]
    f1 = stack.classification_report("line").loc[True, "f1"]
    assert f1 == pytest.approx(member.score)
    assert f1 != pytest.approx(metrics.f1_score(y, member.oof > 0.5))
    assert f1 < metrics.f1_score(y, member.oof > member.decision)


def test_a_class_that_the_rows_lack_is_left_out_of_the_averages():
    X, y, _ = numeric("multiclass")
    oof = np.eye(4)[y] * 0.6 + 0.1
    y[0], oof[0] = 3, np.nan
    stack = quiet_stack(X, target=y).add_predictions(oof, name="m", missing="drop", check=False)
    report = stack.classification_report()
    assert list(report.index[:-3]) == [0, 1, 2]
    assert report.loc["macro avg", "f1"] == 1


def test_values_and_ranks_name_no_class():
    with pytest.raises(KstackError, match="needs classes"):
        two_levels("regression")[0].run().classification_report()
    stack = two_levels()[0].add("ranks", Average(how="rank"), level=2).run()
    with pytest.raises(KstackError, match="ranks of 'ranks' name no class under auc"):
        stack.classification_report("ranks")
