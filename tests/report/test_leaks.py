"""The leaderboard names a feature that gives the target away."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from kstack import Average, Model
from kstack.data import target as target_module
from tests.helpers import quiet_stack

N = 1200
rng = np.random.RandomState(0)
NOISE = pd.DataFrame(rng.randn(N, 2), columns=["a", "b"])
AMOUNT = np.exp(rng.randn(N))
TWO, THREE, RARE = AMOUNT > 1, np.digitize(AMOUNT, [0.5, 2]), np.sort(AMOUNT)[-12] < AMOUNT
PATIENT = np.arange(N) // 4
STATE = rng.randint(40, size=N)


def note(X, y, **options):
    stack = quiet_stack(X, target=y, cv=2, **options)
    dummy = DummyRegressor() if stack.task == "regression" else DummyClassifier()
    return stack.add_level([make_pipeline(dummy)]).run().leaderboard()["note"].iloc[0]


LEAKS = {
    "the labels as text": (np.where(TWO, "yes", "no"), TWO),
    "a category": (pd.Categorical(np.array(["c", "a", "b"])[THREE]), THREE),
    "other numbers": (7 - 3 * THREE, THREE),
    "finer levels": ([f"state {k}" for k in STATE], STATE % 3),
    "the amount that was cut in two": (AMOUNT, TWO),
    "the amount that was cut in three": (AMOUNT, np.array(["low", "mid", "high"])[THREE]),
    "a rare class": (AMOUNT, RARE),
    "a date": (pd.Timestamp("2020") + pd.to_timedelta(AMOUNT, "D"), TWO),
    "a value that only one class has": (np.where(TWO, AMOUNT, np.nan), TWO),
    "text that only one class has": (pd.Series(map(str, AMOUNT)).where(TWO), TWO),
    "a log": (AMOUNT, np.log1p(AMOUNT)),
    "a falling transform": (1 / AMOUNT, AMOUNT),
    "a copy in float32": ((1000 + AMOUNT).astype("f4"), 1000 + AMOUNT),
}


@pytest.mark.parametrize("case", LEAKS)
def test_a_perfect_single_predictor_is_named(case):
    column, y = LEAKS[case]
    assert note(NOISE.assign(source=column), y) == (
        "feature 'source' alone predicts the target perfectly"
    )


HONEST = {
    "a text id": ([f"row {k}" for k in range(N)], TWO),
    "a numeric id": (np.arange(N), AMOUNT),
    "an id with repeats": ([f"patient {k}" for k in PATIENT], TWO[PATIENT]),
    "a numeric id with repeats": (PATIENT, AMOUNT[PATIENT]),
    "a strong feature": (AMOUNT + rng.randn(N) / 50, TWO),
    "one exception": (np.r_[TWO[:-1], ~TWO[-1:]], TWO),
    "a constant": (1, RARE),
    "an empty column": (np.nan, RARE),
    "one rare row": (AMOUNT, np.sort(AMOUNT)[-2] <= AMOUNT),
}


@pytest.mark.parametrize("case", HONEST)
def test_other_features_are_not_named(case):
    column, y = HONEST[case]
    assert note(NOISE.assign(source=column), y) == ""


@pytest.mark.parametrize("convert", [np.asarray, csr_matrix])
def test_a_column_of_a_matrix_is_named_by_its_position(convert):
    assert "feature 2 alone" in note(convert(np.c_[NOISE, AMOUNT * TWO]), TWO)


def test_the_note_follows_the_members_that_see_the_feature():
    def empty():
        return quiet_stack(NOISE.assign(source=AMOUNT), target=TWO, cv=2, author="ana")

    model = LogisticRegression()
    stack = empty().add_level({"all": model, "some": Model(model, features=["a"])})
    stack.add_level({"mean": Average(), "stacked": model})
    stack.add_level({"passed": model}, inputs=["some"], passthrough=True).run()
    notes = stack.leaderboard()["note"]
    assert set(notes.index[notes.str.contains("'source'")]) == {"all", "mean", "stacked", "passed"}
    assert not notes.str.contains("feature 'all'").any()
    [path] = stack.export("team", models=["all"])
    assert "'source'" in empty().add_predictions(path).leaderboard().loc["ana/all", "note"]


def test_a_long_table_is_screened_on_a_few_rows(monkeypatch):
    lengths, determines = [], target_module._determines

    def counted(column, *args):
        lengths.append(len(column))
        return determines(column, *args)

    monkeypatch.setattr(target_module, "_determines", counted)
    X = np.random.RandomState(0).randn(50_000, 20)
    assert "feature 3 alone" in note(X, X[:, 3] > 3)
    assert sum(lengths) <= 50_000 + 20 * 500
