"""What a stack writes spares its inputs, and a saved stack is not tied to one Python."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from kstack import BestWeights, KstackError, Metric, Model, Stack, load
from tests.helpers import numeric, quiet_stack

INPUTS = ["train", "test", "sample_submission", "oof_x", "submission_x", "extra"]


@pytest.fixture
def stack():
    X, y, X_test = numeric()
    X.assign(id=range(120), y=y).to_csv("train.csv", index=False)
    X_test.assign(id=range(30)).to_csv("test.csv", index=False)
    X_test.assign(id=range(30), y=0.5)[["id", "y"]].to_csv("sample_submission.csv", index=False)
    (X_test + 1).to_csv("extra.csv", index=False)
    X["a"].rank(pct=True).to_csv("oof_x.csv", index=False)
    X_test["a"].rank(pct=True).to_csv("submission_x.csv", index=False)
    stack = Stack.from_folder(".", cache=None, n_jobs=1, verbose=False)
    member = Model(LogisticRegression(), extra_rows=("extra.csv", y[:30]))
    stack.add_level({"m": member}).add_predictions("oof_x.csv", column="a")
    return stack.add_level([BestWeights()], inputs=["m"]).run(keep_models=True)


@pytest.mark.parametrize("loaded", [False, True])
def test_no_verb_writes_over_an_input(stack, loaded):
    if loaded:
        stack.save("stack.kstack")
        stack = load("stack.kstack")
    for name in INPUTS:
        file = Path(f"{name}.csv")
        before = file.read_bytes()
        Path(f"{name}.html").symlink_to(file)
        Path(f"{name}.hard").hardlink_to(file)
        attempts = [(stack.report, f"{name}.html")]
        for path in (file, file.absolute(), f"{name}.html", f"{name}.hard"):
            attempts += [(stack.save, path), (stack.write_submission, path)]
        for write, path in attempts:
            with pytest.raises(KstackError, match="Write to another path"):
                write(path)
        assert file.read_bytes() == before


def test_a_loaded_stack_may_be_saved_where_it_came_from(stack):
    stack.save("stack.kstack")
    load("stack.kstack").save("stack.kstack")
    assert list(load("stack.kstack")) == list(stack)
    assert b"pathlib" not in Path("stack.kstack").read_bytes()


BRIER = Metric(sk.brier_score_loss, greater_is_better=False, needs="probability")
METRICS = {
    "scorer": ("neg_brier_score", -1),
    "function": (BRIER, 1),
    "partial": (Metric(partial(sk.mean_squared_error), greater_is_better=False, needs="value"), 1),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", METRICS)
def test_a_saved_stack_holds_no_bytecode_for_a_librarys_metric(name, weighted):
    X, y, X_test = numeric()
    (metric, sign), weights = METRICS[name], np.arange(120) % 3 + 1 if weighted else None
    stack = quiet_stack(X, X_test, target=y, metric=metric, sample_weight=weights, task="binary")
    stack.add_level([LogisticRegression()]).add_level([BestWeights(), BestWeights("neg_log_loss")])
    stack.run(keep_models=True).save("first.kstack")
    load("first.kstack").save("second.kstack")
    for file in ("first.kstack", "second.kstack"):
        assert b"CodeType" not in Path(file).read_bytes()
        final = load(file, test=X).final
        assert final.score == pytest.approx(
            sign * np.average((final.oof - y) ** 2, weights=weights)
        )


STUDIES = """
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss
from kstack import BestWeights, Metric, Stack

X, y = make_classification(80, 4, random_state=0)
metrics = "neg_brier_score", Metric(brier_score_loss, greater_is_better=False, needs="probability")
for number, metric in enumerate(metrics):
    stack = Stack(X, target=y, metric=metric, cv=2, n_jobs=1, verbose=False)
    stack.add_level({"m": LogisticRegression()}).tune("m", n_trials=3)
    print(stack.add_level([BestWeights()]).run().final.source)
    stack.run(keep_models=True).save(f"{number}.kstack")
"""


def test_the_releases_studies_and_stacks_under_such_metrics_carry_on(release, capsys):
    release.run(STUDIES)
    for file, sign in (("0.kstack", -1), ("1.kstack", 1)):
        final = load(file).final
        y = final.dataset.targets[0].y
        assert final.score == pytest.approx(sign * sk.brier_score_loss(y, final.oof))
        load(file).save("again.kstack")
        assert b"CodeType" not in Path("again.kstack").read_bytes()
    studies = set(Path(".kstack/studies").glob("*.log"))
    exec(STUDIES, {})
    assert len(studies) == 2
    assert set(Path(".kstack/studies").glob("*.log")) == studies
    assert capsys.readouterr().out.split() == ["cached", "cached"]
