"""The recipes run, and the classics give their well-known figures."""

import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestClassifier, StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from tests.helpers import ROOT, run_recipe


def run_notebook(notebook, monkeypatch):
    """How many pictures each code cell shows."""
    monkeypatch.delenv("MPLBACKEND", raising=False)
    shutil.copytree(ROOT / "data", "data")
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": Path.cwd()}}).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return {
        cell.source: sum("image/png" in one.get("data", ()) for one in cell.outputs)
        for cell in cells
    }


@pytest.mark.parametrize(
    "name", ["first_stack", "team_merge", "tuning", "pseudo_labels", "residuals", "metric_by_group"]
)
def test_a_competition_recipe_writes_a_submission(name):
    stack = run_recipe(name)["stack"]
    assert len(pd.read_csv("submission.csv")) == len(stack.final.test)


def test_three_levels_give_the_same_numbers_both_ways():
    found = run_recipe("three_levels")
    assert_allclose(found["stack"].final.test, found["nested"].predict(found["X_test"]))
    assert found["nested"].score(found["X_test"], found["y_test"]) > 0.45


def test_iris():
    found = run_recipe("iris", ["confusion", "regions"])
    assert (round(found["on_all"], 3), round(found["on_petals"], 3)) == (0.947, 0.978)
    forest = RandomForestClassifier(10, random_state=42)
    svm = make_pipeline(StandardScaler(), LinearSVC(random_state=42))
    theirs = StackingClassifier([("forest", forest), ("svm", svm)], LogisticRegression())
    X, X_test = (found["scaler"].transform(found[name]) for name in ("X_train", "X_test"))
    expected = theirs.fit(X, found["y_train"]).predict_proba(X_test)
    assert_allclose(found["stack"].predict_proba(X_test), expected, atol=1e-6)


def test_breast_cancer():
    scores = run_recipe("breast_cancer", ["scores", "correlations"])["scores"]
    assert list(scores.index) == ["stacking", "blending", "logistic alone"]
    assert (scores["accuracy"] > 0.94).all()
    assert (scores["auc"] > 0.99).all()


def test_voting():
    found = run_recipe("voting", ["error", "roc", "regions"])
    assert round(found["error"], 4) == 0.0343
    # The neighbour's is exactly 0.925, which may be rounded either way.
    assert_allclose(list(found["mean_auc"].values()), [0.98, 0.93, 0.93, 0.98], atol=0.005 + 1e-9)
    members = {
        "logistic": make_pipeline(StandardScaler(), LogisticRegression(C=1000)),
        "tree": DecisionTreeClassifier(random_state=0),
        "neighbour": make_pipeline(StandardScaler(), KNeighborsClassifier(1)),
    }
    members["vote"] = VotingClassifier(list(members.items()), voting="soft")
    for name, model in members.items():
        expected = cross_val_score(
            model, found["X_train"], found["y_train"], cv=10, scoring="roc_auc"
        )
        assert_allclose(found["stack"][name].fold_scores, expected)


def test_the_quick_start_is_clean_runs_and_shows_each_picture_once(monkeypatch):
    notebook = nbformat.read(ROOT / "recipes" / "quick_start.ipynb", 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    more = {
        "ax = stack.plot.scores()\nstack.plot.roc();": 2,
        "try:\n    stack.plot.residuals()\nexcept Exception as error:\n    print(error)": 0,
        "from sklearn.linear_model import LogisticRegression, Ridge\n"
        "small = Stack.from_folder('data/diabetes', n_jobs=1).add_level([Ridge()])\n"
        "small.run().plot.residuals()": 1,
        "from sklearn.datasets import make_moons\nX, y = make_moons()\n"
        "small = Stack(X, target=y, n_jobs=1).add_level([LogisticRegression()])\n"
        "small.run(keep_models=True).plot.decision_regions()": 1,
    }
    notebook.cells += [nbformat.v4.new_code_cell(source) for source in more]
    pictures = run_notebook(notebook, monkeypatch)
    assert pictures == {source: int(source.startswith("stack.plot.")) for source in pictures} | more

    [ran] = [cell for cell in notebook.cells if cell.source.endswith("\nstack.run()")]
    assert "<th>lightgbm</th>" in ran.outputs[-1].data["text/html"]
    assert Path("report.html").read_text("utf-8").count("<img") == 5
    submitted, truth = (
        pd.read_csv(path, index_col="id") for path in ("submission.csv", "data/adult/solution.csv")
    )
    assert roc_auc_score(truth["over_50k"], submitted.loc[truth.index, "over_50k"]) > 0.88
