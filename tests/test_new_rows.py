import json
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

import kstack
from kstack import Average, BestWeights, KstackError, Linear, Model, Stack
from tests.helpers import (
    BOOSTERS,
    ROOT,
    booster,
    fit_one,
    numeric,
    quiet_stack,
    raw,
    run_script,
    sources,
)


def three_levels(stack, task):
    regression = task == "regression"
    forest = (RandomForestRegressor if regression else RandomForestClassifier)(5)
    linear = Ridge() if regression else LogisticRegression(max_iter=20)
    boosters = {b: Model(booster(b, task), early_stopping=3) for b in BOOSTERS}
    stack.add_level(
        boosters | {"forest": Model(forest, features=["a", "city"], seeds=2, refit=True)}
    )
    stack.add_level({"weights": BestWeights(), "linear": linear}, passthrough=True)
    return stack.add_level({"mean": Average(), "stacker": Linear()})


@pytest.mark.parametrize(
    ("task", "options", "mode"),
    [
        ("binary", {}, "stacking"),
        ("multiclass", {"n_jobs": 2}, "stacking"),
        ("regression", {"metric": "rmsle"}, "blending"),
        ("regression", {"cv": TimeSeriesSplit(3)}, "stacking"),
    ],
)
def test_new_rows_get_what_they_would_have_got_as_test_rows(task, options, mode):
    X, y, X_test = raw(task)
    options = {"target": y, "cv": 3, **options}
    holdout = 0.4 if mode == "blending" else None
    known = three_levels(quiet_stack(X, X_test, **options), task).run(mode, holdout=holdout)
    later = three_levels(quiet_stack(X, **options), task).run(
        mode, holdout=holdout, keep_models=True
    )
    shuffled = X_test[X_test.columns[::-1]].assign(extra=1)
    for name in later:
        y_pred = (later.predict if task == "regression" else later.predict_proba)(
            shuffled, model=name
        )
        assert_allclose(y_pred[:, 1] if task == "binary" else y_pred, known[name].test, rtol=1e-6)
    assert_allclose(later.predict(X_test[3:4]), later.predict(X_test)[3:4], rtol=1e-6)


@pytest.mark.parametrize("metric", ["f1", "auc"])
def test_predict_gives_the_users_labels_by_the_fitted_decision(metric):
    X, y, X_test = numeric()
    stack = quiet_stack(X, X_test, target=np.array(["no", "yes"])[y], metric=metric)
    stack.add_level([LogisticRegression()]).run(keep_models=True)
    threshold = stack.final.decision if metric == "f1" else 0.5
    assert_array_equal(stack.predict(X_test), np.where(stack.final.test > threshold, "yes", "no"))


def test_many_rows_are_predicted_side_by_side_with_the_same_numbers():
    X, y, X_test = raw()
    stack = quiet_stack(X, X_test, target=y, n_jobs=2).add_level([booster(b) for b in BOOSTERS])
    stack.add_level([Linear()]).run(keep_models=True)
    assert_allclose(
        stack.predict_proba(pd.concat([X_test] * 400))[:, 1], np.tile(stack.final.test, 400)
    )


def test_ranks_name_no_label():
    X, y, X_test = numeric()
    stack = quiet_stack(X, target=y).add_level([LinearSVC()]).add_level([Average(how="rank")])
    with pytest.raises(KstackError, match="name no class under auc"):
        stack.run(keep_models=True).predict(X_test)


def test_several_targets():
    X, y, X_test = numeric()
    targets = pd.DataFrame({"p": y, "q": (X["c"] > 0).astype(int)})
    stack = quiet_stack(X, X_test, target=targets).add_level([LogisticRegression(), LinearSVC()])
    stack.add_level([Linear()]).run(keep_models=True)
    assert_allclose(stack.predict_proba(X_test), stack.final.test)
    assert_array_equal(stack.predict(X_test), stack.final.test > 0.5)
    with pytest.raises(KstackError, match="predicts margins"):
        stack.predict_proba(X_test, model="linearsvc")


def test_models_are_fitted_once_and_last_until_their_member_changes():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, target=y, cache="cache").add_level({"a": Ridge(), "b": Ridge(9)}).run()
    with pytest.raises(KstackError, match=r"not kept. Call run\(keep_models=True\)"):
        stack.predict(X_test)
    assert set(sources(stack.run(keep_models=True)).values()) == {"fitted"}
    assert sources(stack.add("b", Ridge(5)).run(keep_models=True)) == {"a": "cached", "b": "fitted"}
    assert len(stack.run().predict(X_test, model="b")) == 30
    with pytest.raises(KstackError, match="not kept"):
        stack.run(refresh=["b"]).predict(X_test, model="b")


def test_fold_models_never_stand_in_for_a_refit_and_twins_both_keep_theirs():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, target=y).add_level({"a": Ridge()}).run(keep_models=True)
    with pytest.raises(KstackError, match="not kept"):
        stack.add("a", Model(Ridge(), refit=True)).run().predict(X_test)
    stack.add("b", Ridge()).run(keep_models=True, refresh=["a", "b"])
    assert_allclose(stack.predict(X_test, model="a"), Ridge().fit(X, y).predict(X_test))
    assert_allclose(stack.predict(X_test, model="b"), fit_one(Ridge(), X, y, X_test).test)


def test_a_test_table_without_ids_keeps_the_saved_sample():
    X, y, X_test = numeric()
    X.assign(label=y).to_csv("train.csv", index=False)
    X_test.to_csv("test.csv", index=False)
    pd.DataFrame({"ImageId": range(1, 31), "Label": 0}).to_csv("sample.csv", index=False)
    stack = Stack.from_folder(".", cache=None).add_level([LogisticRegression()])
    stack.run(keep_models=True).save("saved")
    written = kstack.load("saved", test=X_test).write_submission()
    pd.testing.assert_frame_equal(written, stack.write_submission())
    with pytest.raises(KstackError, match="no ids to match them by"):
        kstack.load("saved", test=X_test[:9]).write_submission()


def test_members_that_cannot_predict_are_named_unless_they_have_no_weight(capsys):
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y)
    stack.add_level({"ridge": Ridge(), "own": Model(Ridge(), data=(X**2, X_test**2))})
    stack.add_predictions(y + np.arange(120) % 9, test=np.arange(30.0), name="theirs", check=False)
    stack.add_level({"mean": Average()}).run(keep_models=True)
    assert "'own' (it has its own data=), 'theirs' (imported) cannot" in capsys.readouterr().err
    for verb in (lambda: stack.predict(X_test), lambda: stack.save("stack.kstack")):
        with pytest.raises(KstackError, match=r"'own'.*'theirs'.*cannot predict new rows"):
            verb()
    stack.add_level({"mean": Average([1, 0, 0])}).run(keep_models=True).save("stack.kstack")
    loaded = kstack.load("stack.kstack", test=X_test[:7])
    assert_allclose(loaded.final.test, stack["ridge"].test[:7])
    with pytest.raises(KstackError, match=r"'theirs' \(imported\) cannot predict"):
        loaded.write_submission(model="theirs")


def test_a_saved_stack_leaves_its_features_behind_and_still_reads_new_rows_alike():
    X, y, X_test = raw()
    X = X.assign(code=[None, *np.resize(["1", "2", "x"], len(X) - 1)])
    X.loc[:, "code"] = X["code"].mask((y == 1) & X["code"].notna(), "1")
    X_test = X_test.assign(code=np.resize([1, 2], 30))
    stack = quiet_stack(X, X_test, target=y).add_level([booster("lightgbm")])
    stack.run(keep_models=True).save("saved")
    assert X["a"][77].tobytes() not in Path("saved").read_bytes()
    loaded = kstack.load("saved", test=X_test)
    assert_allclose(loaded.final.test, stack.final.test)
    assert loaded.leaderboard().equals(stack.leaderboard())
    for verb in (loaded.run, lambda: loaded.tune("lgbm"), lambda: loaded.features(1)):
        with pytest.raises(KstackError, match="has no training features"):
            verb()


def test_a_saved_stack_submits_hidden_rows_in_another_process_with_no_fit():
    folder = ROOT / "data" / "penguins"
    Path("mine.py").write_text(
        "import os\n"
        "from sklearn.linear_model import LogisticRegression\n"
        "class Mine(LogisticRegression):\n"
        "    def fit(self, X, y):\n"
        "        assert os.path.exists('mine.py')\n"
        "        return super().fit(X, y)\n"
    )
    done = run_script(f"""
        from lightgbm import LGBMClassifier
        from kstack import Average, Stack
        from mine import Mine

        stack = Stack.from_folder({str(folder)!r}, n_jobs=2, cv=2)
        stack.add_level([Mine(), LGBMClassifier(n_estimators=9), Mine(C=9)])
        stack.add_level([Average([1, 1, 0])]).run(keep_models=True).save("stack.kstack")
        stack.write_submission("whole.csv")
        stack.write_submission("whole_2.csv", model="mine_2")
        assert type(stack.results.models["mine"][0].models[0].wrapper.last) is Mine
    """)
    assert done.returncode == 0, done.stderr
    Path("mine.py").unlink()
    pd.read_csv(folder / "test.csv")[::-2].to_csv("hidden.csv", index=False)
    done = run_script("""
        import kstack
        stack = kstack.load("stack.kstack", test="hidden.csv")
        assert stack["mine_2"].test is None
        stack.write_submission("part.csv")
        stack.write_submission("part_2.csv", model="mine_2")
    """)
    assert done.returncode == 0, done.stderr
    for ending in ("", "_2"):
        expected = pd.read_csv(f"whole{ending}.csv")[::-2].reset_index(drop=True)
        pd.testing.assert_frame_equal(pd.read_csv(f"part{ending}.csv"), expected)


def test_what_is_no_whole_saved_stack_is_explained(capsys):
    stack = Stack.from_folder(ROOT / "data" / "diabetes", cache=None, verbose=False)
    stack.add_level([Ridge()]).run(keep_models=True).save("good")
    line, _, body = Path("good").read_bytes().partition(b"\n")
    start, header = line[: line.index(b"{")], json.loads(line[line.index(b"{") :])

    def with_header(**changes):
        return start + json.dumps(header | changes).encode() + b"\n" + body

    for content, message in [
        (b"id,y\n1,2\n", "not a saved stack"),
        (line + b"\n" + body[:-500], "cut short"),
        (with_header(format=3), "Upgrade kstack"),
        (with_header(versions={"Python": "2.7"}), "same Python"),
    ]:
        Path("bad").write_bytes(content)
        with pytest.raises(KstackError, match=message):
            kstack.load("bad")
    Path("old").write_bytes(with_header(versions={"sklearn": "0.1"}))
    assert kstack.load("old").final.score == stack.final.score
    assert "saved with sklearn 0.1" in capsys.readouterr().err
    with pytest.raises(KstackError, match="lacks the id column"):
        kstack.load("good", test=stack.dataset.X_test)


SCALE = 1.0


def scaled(X):
    return X * SCALE


def test_an_edited_global_cannot_change_what_kept_models_predict(monkeypatch):
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y)
    stack.add_level([make_pipeline(FunctionTransformer(scaled), Ridge())]).run(keep_models=True)
    with monkeypatch.context() as patch:
        patch.setattr(f"{__name__}.SCALE", 5.0)
        for verb in (lambda: stack.predict(X_test), lambda: stack.save("saved")):
            with pytest.raises(KstackError, match="or a global that it reads, has changed"):
                verb()
    assert_allclose(stack.predict(X_test), stack.final.test)


class Locked(Ridge):
    def fit(self, X, y):
        self.lock_ = threading.Lock()
        return super().fit(X, y)


def test_a_model_that_cannot_be_pickled_still_predicts():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y, n_jobs=2).add_level([Locked()]).run(keep_models=True)
    assert_allclose(stack.predict(X_test), stack.final.test)
    with pytest.raises(KstackError, match="cannot be saved"):
        stack.save("stack.kstack")
    assert not Path("stack.kstack").exists()
