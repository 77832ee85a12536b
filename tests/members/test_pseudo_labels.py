import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.svm import LinearSVC

from kstack import Average, KstackError, Model
from kstack.members.pseudo_labels import takes_soft_labels
from tests.helpers import Broken, booster, fit_one, numeric, quiet_stack, raw, sources


def student_of(teachers, student, task, **options):
    X, y, X_test = numeric(task)
    stack = quiet_stack(X, X_test, target=y, **options)
    return stack.add_level({"student": student, **teachers}).run(), X, y, X_test


@pytest.mark.parametrize("log", [False, True])
def test_each_fold_learns_the_test_rows_as_its_own_teachers_label_them(log):
    teachers = {"near": KNeighborsRegressor(), "line": LinearRegression()}
    student = Model(Ridge(), pseudo_labels=["near", "line"], pseudo_weight=0.5, refit=True)
    stack, X, y, X_test = student_of(
        teachers, student, "regression", metric="rmsle" if log else "rmse"
    )
    scale, back = (np.log1p, np.expm1) if log else (np.array, np.array)

    def fitted(rows, labels):
        weights = np.r_[np.ones(len(rows)), np.full(30, 0.5)]
        return Ridge().fit(
            pd.concat([X.iloc[rows], X_test]), np.r_[scale(y[rows]), labels], weights
        )

    for train, valid in stack.folds:
        labels = [
            clone(one).fit(X.iloc[train], scale(y[train])).predict(X_test)
            for one in teachers.values()
        ]
        expected = fitted(train, np.mean(labels, axis=0)).predict(X.iloc[valid])
        assert_allclose(stack["student"].oof[valid], back(expected))
    labels = np.mean([scale(stack[name].test) for name in teachers], axis=0)
    assert_allclose(stack["student"].test, back(fitted(np.arange(120), labels).predict(X_test)))


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize(
    ("student", "soft"),
    [
        (LogisticRegression(tol=1e-10), True),
        (
            make_pipeline(
                StandardScaler(with_mean=False, with_std=False), LogisticRegression(tol=1e-10)
            ),
            True,
        ),
        (KNeighborsClassifier(), False),
        (LogisticRegression(class_weight="balanced"), False),
    ],
)
def test_labels_are_soft_where_the_student_can_weigh_them(task, student, soft):
    teacher = KNeighborsClassifier(7)
    model = Model(student, pseudo_labels="teacher", pseudo_confidence=0.6)
    stack, X, y, X_test = student_of({"teacher": teacher}, model, task)
    for train, valid in stack.folds:
        labels = teacher.fit(X.iloc[train], y[train]).predict_proba(X_test)
        sure = labels.max(axis=1) >= 0.6
        assert 0 < sure.sum() < 30
        if soft:
            classes = range(labels.shape[1])
            fitted = LogisticRegression(tol=1e-10).fit(
                pd.concat([X.iloc[train], *(X_test[sure] for _ in classes)]),
                np.r_[y[train], np.repeat(classes, sure.sum())],
                np.r_[np.ones(len(train)), labels[sure].T.ravel()],
            )
        else:
            both = pd.concat([X.iloc[train], X_test[sure]])
            fitted = clone(student).fit(both, np.r_[y[train], labels[sure].argmax(axis=1)])
        expected = fitted.predict_proba(X.iloc[valid])
        assert_allclose(
            stack["student"].oof[valid], expected[:, 1] if task == "binary" else expected, atol=1e-5
        )


def test_a_step_that_learns_from_labels_gets_hard_ones():
    class Counts(TargetEncoder):
        def fit_transform(self, X, y):
            assert len(X) == 96 + 30
            return X

        def transform(self, X):
            return X

    student = Model(make_pipeline(Counts(), LogisticRegression()), pseudo_labels="teacher")
    stack, *_ = student_of({"teacher": LogisticRegression()}, student, "binary")
    assert stack["student"].score > 0.8


@pytest.mark.parametrize(
    ("student", "soft"),
    [
        (booster("xgboost"), True),
        (booster("lightgbm"), True),
        (booster("lightgbm", is_unbalance=True), False),
        (booster("catboost"), False),
        (CalibratedClassifierCV(LogisticRegression()), False),
        (
            Model(
                make_pipeline(LogisticRegression()),
                fit_params={"logisticregression__sample_weight": None},
            ),
            False,
        ),
    ],
)
def test_a_student_that_would_count_the_copies_gets_none(student, soft):
    X, *_ = raw()
    model = student if isinstance(student, Model) else Model(student)
    assert takes_soft_labels(model.estimator, X, model.fit_params or {}) == soft


def test_a_student_of_counts_gets_no_negative_label():
    X, y, X_test = numeric("regression")
    student = Model(PoissonRegressor(), pseudo_labels="line")
    stack = quiet_stack(X, X_test - 3, target=y).add_level({"line": Ridge(), "student": student})
    assert stack.run()["line"].test.min() < 0 < stack["student"].test.min()


def test_under_forward_folds_a_teacher_never_learns_from_later_rows():
    def oof(y):
        stack = quiet_stack(X, X_test, target=y, time=np.arange(120)).add_level({"line": Ridge()})
        return stack.add_level([Model(Ridge(), pseudo_labels="line")], cv=3).run().final.oof

    X, y, X_test = numeric("regression")
    assert_allclose(oof(np.append(y[:-1], 1000)), oof(y))


def test_a_refreshed_teacher_is_fitted_once_and_keeps_the_reported_numbers():
    def unseeded(fold):
        return lambda X: X["a"] + np.random.default_rng().random()

    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y, cache="c").add_level([unseeded])
    stack.add_level([Model(Ridge(), pseudo_labels="unseeded")]).run()
    refreshed = stack.run(refresh=["unseeded"])["unseeded"].oof
    assert set(sources(stack.run()).values()) == {"cached"}
    assert_allclose(stack["unseeded"].oof, refreshed)


def test_a_blend_teaches_a_student_on_the_level_above_it():
    X, y, X_test = numeric("regression")
    members = {"near": KNeighborsRegressor(), "line": LinearRegression()}
    student = Model(Ridge(), pseudo_labels="mean", features=list(X))
    stack = quiet_stack(X, X_test, target=y).add_level(members).add_level({"mean": Average()})
    stack.add_level({"student": student}, passthrough=True).run()
    beside, *_ = student_of(members, Model(Ridge(), pseudo_labels=["near", "line"]), "regression")
    assert_allclose(stack["student"].oof, beside["student"].oof)


def test_only_a_teacher_that_stops_on_its_validation_rows_is_fitted_again(capsys):
    teacher = booster("lightgbm", "regression", 100)
    for options, said in (({}, False), ({"early_stopping": 5}, True)):
        student = Model(Ridge(), pseudo_labels="teacher")
        student_of({"teacher": Model(teacher, **options)}, student, "regression", verbose=True)
        line = "Level 1 has pseudo-labels by fold, which takes 5 more fits of teacher."
        assert (line in capsys.readouterr().out) == said


def test_a_student_follows_its_teacher_through_edits_tuning_and_failure():
    teachers = {"teacher": Ridge(), "other": Ridge(3)}
    student = Model(Ridge(9), pseudo_labels="teacher")
    stack, *_, X_test = student_of(teachers, student, "regression", cache="c")
    stack.add("teacher", Ridge(1e4))
    assert list(stack.results.predictions) == ["other"]
    assert sources(stack.run()) == {"other": "cached", "teacher": "fitted", "student": "fitted"}
    stack.tune("teacher", n_trials=3, keep=1)
    assert "built on tuned members" in stack.run()["student"].notes
    assert stack.tune("student", n_trials=3).best_value == pytest.approx(
        stack.run()["student"].score
    )
    stack.run(keep_models=True)
    assert_allclose(stack.predict(X_test, model="student"), stack["student"].test)
    with pytest.raises(KstackError, match="Member 'teacher' failed"):
        stack.add("teacher", Broken()).run()
    assert "student" not in stack.results.predictions


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ("tacher", "Did you mean 'teacher'"),
        ("student", "go round in a circle"),
        ("mean", "on a higher level"),
        ("imported", "carry every label"),
        ("svm", "margins, which are no labels"),
    ],
)
def test_an_unfit_teacher_is_refused_before_any_fit(teacher, message):
    X, y, X_test = numeric()
    stack = quiet_stack(X, X_test, target=y)
    student = Model(LogisticRegression(), pseudo_labels=teacher)
    stack.add_level({"teacher": LogisticRegression(), "svm": LinearSVC(), "student": student})
    stack.add_predictions(X["a"].to_numpy(), test=X_test["a"].to_numpy(), name="imported")
    with pytest.raises(KstackError, match=message):
        stack.add_level({"mean": Average(how="rank")}).run()
    assert "teacher" not in stack.results.predictions


@pytest.mark.parametrize(
    "form", ["all", "confident", "with other rows", "with train", "shuffled matrix"]
)
def test_extra_rows_made_of_the_test_rows_are_refused_or_marked(form):
    X, y, X_test = numeric("regression")
    extra = {
        "all": X_test,
        "confident": X_test[X_test["a"] > 0.5],
        "with other rows": pd.concat([numeric(seed=1)[0], X_test]),
        "with train": pd.concat([X, X_test]),
        "shuffled matrix": X_test.sample(frac=1, random_state=0).to_numpy(np.float32),
    }[form]
    rows = extra, np.full(len(extra), 10.0)
    with pytest.raises(KstackError, match="pseudo_labels="):
        fit_one(Model(Ridge(), extra_rows=rows), X, y, X_test)
    stack = quiet_stack(X, X_test, target=y, author="ana")
    stack.add_level({"m": Model(Ridge(), extra_rows=rows, allow_test_rows=True)})
    stack.add_level([Average()]).run().export("team")
    other = quiet_stack(X, X_test, target=y).add_predictions("team").run()
    for board in (stack.leaderboard(), other.leaderboard()):
        assert board["note"].str.contains("learns test rows").all()


def test_rows_that_coincide_with_test_rows_by_chance_are_taken():
    rng = np.random.RandomState(0)
    X, extra, X_test = (pd.DataFrame(rng.randint(0, 6, (n, 3))) for n in (60, 80, 900))
    got = fit_one(Model(Ridge(), extra_rows=(extra, rng.randn(80))), X, rng.randn(60), X_test)
    assert got.caveats == ()


def test_rows_are_compared_with_the_test_rows_on_more_than_a_members_features():
    X, y, X_test = numeric("regression")
    X, X_test, other = X.assign(year=1), X_test.assign(year=2), numeric(seed=1)[2].assign(year=2)
    assert fit_one(Model(Ridge(), features=["year"], extra_rows=(other, y[:30])), X, y, X_test)
    with pytest.raises(KstackError, match="pseudo_labels="):
        fit_one(Model(Ridge(), features=["year"], extra_rows=(X_test[:9], y[:9])), X, y, X_test)
