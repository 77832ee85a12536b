"""kstack's StackingClassifier against scikit-learn's: a cold fit, predicting, and a grid search.

    python benchmarks/estimators.py

Each figure is the best of a few turns, taken in alternation, with workers already started.
"""

import time
from tempfile import TemporaryDirectory

import numpy as np
from lightgbm import LGBMClassifier
from sklearn import ensemble
from sklearn.datasets import load_iris, make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import kstack

MEMBERS = [
    ("forest", ensemble.RandomForestClassifier(10, max_depth=8, random_state=0)),
    ("boost", LGBMClassifier(n_estimators=30, verbosity=-1)),
    ("svm", make_pipeline(StandardScaler(), LinearSVC(random_state=0))),
]
TABLES = {
    "iris": load_iris(return_X_y=True),
    "2,000 rows": make_classification(2000, 20, random_state=0),
    "30,000 rows": make_classification(30_000, 20, random_state=0),
}


def compare(title, ours, theirs, turns):
    def seconds(work):
        time.sleep(0.3)  # Idle BLAS threads spin for a while, and would slow the next turn.
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    own, peer = np.min([(seconds(ours), seconds(theirs)) for _ in range(turns)], axis=0)
    print(f"| {title} | {own:.3f} s | {peer / own:.2f} |", flush=True)


def fit(name, n_jobs):
    X, y = TABLES[name]
    ours, theirs = (home.StackingClassifier(MEMBERS, n_jobs=n_jobs) for home in (kstack, ensemble))
    turns = 2 if len(y) > 10_000 else 4
    compare(
        f"fit, {name}, n_jobs={n_jobs}", lambda: ours.fit(X, y), lambda: theirs.fit(X, y), turns
    )
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


def search(name, n_jobs):
    def run(home, **options):
        model = home.StackingClassifier(MEMBERS, LogisticRegression(), n_jobs=n_jobs, **options)
        grid = {"final_estimator__C": np.logspace(-3, 2, 20)}
        GridSearchCV(model, grid, cv=3).fit(*TABLES[name])

    with TemporaryDirectory() as cache:
        title = f"20-point search, {name}, n_jobs={n_jobs}"
        compare(title, lambda: run(kstack, cache=cache), lambda: run(ensemble), 1)


if __name__ == "__main__":
    print("| Work | kstack | Times faster |")
    for jobs in (None, 2):
        for table in TABLES:
            fit(table, jobs)
        search("2,000 rows", jobs)
