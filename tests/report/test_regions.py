import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from kstack import KstackError, Model
from tests.helpers import numeric, quiet_stack, raw
from tests.report.stacks import AWKWARD, N, awkward, texts, two_levels


def painted(ax):
    """The middle of each cell of the plane, and its class."""
    mesh = ax.collections[0]
    corners = np.asarray(mesh.get_coordinates())
    return ((corners[1:, 1:] + corners[:-1, :-1]) / 2).reshape(-1, 2), mesh.get_array().ravel()


def members_of(axes):
    return [ax.get_title().partition("\n")[0] for ax in axes]


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_regions_are_what_each_member_predicts(task):
    X, y, _ = numeric(task)
    X, models = X[["a", "b"]].to_numpy(), {"svm": LinearSVC(), "line": LogisticRegression()}
    stack = quiet_stack(X, target=y)
    stack.add_level({name: Model(model, refit=True) for name, model in models.items()})
    stack.add_level({"top": LogisticRegression()}).run(keep_models=True)
    axes = stack.plot.decision_regions(["svm", "line", "top"])
    for ax, model in zip(axes[:2], models.values(), strict=True):
        points, classes = painted(ax)
        assert_array_equal(classes, clone(model).fit(X, y).predict(points))
    assert_array_equal(painted(axes[2])[1], stack.predict(points))
    for code, dots in enumerate(axes[0].collections[1:]):
        assert_allclose(dots.get_offsets(), X[y == code])


def test_other_features_are_held_at_the_median_and_the_threshold_is_the_fitted_one():
    X, y, _ = numeric("regression", 201)
    X, y = X.assign(b=np.exp(X["b"])), y > 18
    stack = quiet_stack(X, target=y, metric="f1").add_level(
        {"m": Model(LogisticRegression(), refit=True)}
    )
    [ax] = stack.run(keep_models=True).plot.decision_regions(features=("c", "a"))
    points, classes = painted(ax)
    rows = pd.DataFrame(points, columns=["c", "a"]).assign(**X[["b", "d"]].median())[X.columns]
    y_pred = LogisticRegression().fit(X, y).predict_proba(rows)[:, 1]
    assert stack["m"].decision != 0.5
    assert_array_equal(classes, y_pred > stack["m"].decision)


def test_text_is_held_at_its_commonest_value_in_a_raw_table():
    X, _, _ = raw()
    y = (X["b"] > 0) ^ (X["city"] != "Zürich")
    stack = quiet_stack(X, target=y).add_level(
        [Model(DecisionTreeClassifier(), features=["b", "city"])]
    )
    [ax] = stack.run(keep_models=True).plot.decision_regions(features=("count", "b"))
    points, classes = painted(ax)
    clear = np.abs(points[:, 1]) > 0.3
    assert X["city"].mode()[0] == "Zürich"
    assert_array_equal(classes[clear], points[clear, 1] > 0)


def test_one_of_several_targets_under_blending():
    stack, _ = two_levels(several=True)
    stack.run("blending", holdout=0.5, keep_models=True)
    axes = stack.plot.decision_regions(features=["c", "d"], target="second")
    points, classes = painted(axes[-1])
    assert members_of(axes)[-1] == "blend"
    assert np.mean(classes == (points[:, 0] + points[:, 1] ** 3 > 1)) > 0.85
    assert sum(len(dots.get_offsets()) for dots in axes[0].collections[1:]) == N / 2


def test_a_member_that_cannot_predict_is_drawn_only_if_asked_for():
    X, y, _ = numeric()
    stack = quiet_stack(X[["a", "b"]], target=y).add_level({"line": LogisticRegression()})
    stack.add_predictions(1 / (1 + np.exp(-X["a"].to_numpy())), name="theirs")
    stack.add_level({"top": LogisticRegression()}, inputs=["line"]).run(keep_models=True)
    assert members_of(stack.plot.decision_regions()) == ["line", "top"]
    with pytest.raises(KstackError, match="cannot predict new rows"):
        stack.plot.decision_regions("theirs")


def test_names_are_drawn_as_they_are_written():
    axes = awkward().run(keep_models=True).plot.decision_regions()
    shown = texts(axes[0])
    assert {*AWKWARD, "$<b>^$", "$<i>$", "$x_$", "_y"} <= set(shown)
    assert shown.count("_hidden") == 2


def test_what_cannot_be_drawn_is_refused_and_leaves_no_figure():
    X, y, _ = raw()
    stack = quiet_stack(X.assign(one=1), target=y).add_level([DecisionTreeClassifier()]).run()
    for features, message in [
        (("a", "b"), r"keep_models=True"),
        (None, r"Pass features=\(a, b\), two of: a, b"),
        (("a", "a"), "two features"),
        ("ab", "two features"),
        (("a", "cty"), "Did you mean 'city'"),
        (("a", "city"), "'city' does not hold numbers"),
        (("a", "one"), "'one' does not vary"),
        (("a", "nothing"), "'nothing' does not vary"),
    ]:
        with pytest.raises(KstackError, match=message):
            stack.plot.decision_regions(features=features)
    with pytest.raises(KstackError, match="needs classes"):
        two_levels("regression")[0].run().plot.decision_regions(features=("a", "b"))
    with pytest.raises(KstackError, match="dense table"):
        two_levels(X=sparse.csr_matrix(numeric(n=N)[0]))[0].run().plot.decision_regions()
    assert pyplot.get_fignums() == []


def test_a_member_that_learns_from_the_id_is_drawn_at_the_middle_id():
    X, y, _ = numeric()
    table = X[["a", "b"]].assign(id=[f"{k // 50}_{k}" for k in range(len(X))])
    member = Model(LogisticRegression(), features=["a", "b", "id_0"], refit=True)
    stack = quiet_stack(table, target=y, id="id").add_level([member]).run(keep_models=True)
    points, classes = painted(stack.plot.decision_regions()[0])
    model = LogisticRegression().fit(np.c_[X[["a", "b"]], np.arange(len(X)) // 50], y)
    assert_array_equal(classes, model.predict(np.c_[points, np.ones(len(points))]))
