"""Each feature through each interface, beside what one would write by hand.

    python benchmarks/features.py [ROWS...]

The table is simulated, with numbers, gaps and text, and half as many test rows. Fitting at length,
tuning, blend weights, the default recipe and the scikit-learn classes have scripts of their own.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn import metrics
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, train_test_split

import kstack

MODELS = {f"m{k}": LGBMClassifier(n_estimators=40, num_leaves=k, verbosity=-1) for k in (4, 16, 48)}
BLEND = """
import glob, numpy as np, pandas as pd
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score
y = pd.read_csv("train.csv", usecols=["id", "y"], index_col="id")["y"]
sample = pd.read_csv("sample_submission.csv")
files = [pd.read_parquet(f).astype({"id": int}).set_index("id") for f in glob.glob("team/*")]
oof, test = (
    np.column_stack([f[f["part"] == part]["prediction"].loc[ids] for f in files])
    for part, ids in (("oof", y.index), ("test", sample["id"]))
)
w = minimize(lambda w: -roc_auc_score(y, oof @ w), np.ones(3) / 3, method="Nelder-Mead").x
sample.assign(y=test @ w / w.sum()).to_csv("hand.csv", index=False)
"""
INSPECT = """
import glob, pandas as pd
for file in glob.glob("team/*"):
    print(pd.read_parquet(file).groupby("fold").size())
"""
CHECK = """
import pandas as pd
own, sample = pd.read_csv("submission.csv"), pd.read_csv("sample_submission.csv")
assert list(own) == list(sample) and set(own["id"]) == set(sample["id"])
assert own.notna().all(axis=None)
"""


def write_tables(rows):
    rng, size = np.random.default_rng(1), rows + rows // 2
    table = pd.DataFrame(rng.standard_normal((size, 12)).round(4)).add_prefix("x")
    table["y"] = (table["x0"] * table["x1"] + table["x2"] > rng.standard_normal(size)).astype(int)
    table["x3"] = table["x3"].mask(table["x4"] > 1)
    for levels in (3, 30, 300):
        table[f"text{levels}"] = "v" + pd.Series(rng.integers(levels, size=size)).astype(str)
    table = table.rename_axis("id")
    table[:rows].to_csv("train.csv")
    table[rows:].drop(columns="y").to_csv("test.csv")
    table[rows:][[]].assign(y=0.5).to_csv("sample_submission.csv")


class ByHand:
    """The usual notebook."""

    def read(self):
        train, test = (pd.read_csv(f"{name}.csv", index_col="id") for name in ("train", "test"))
        self.y = train.pop("y")
        self.types = train.filter(like="text").astype("category").dtypes.to_dict()
        self.X, self.X_test = train.astype(self.types), test.astype(self.types)
        self.folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(train, self.y))

    def fit(self, folds):
        self.oof, self.models = pd.DataFrame(np.nan, self.X.index, list(MODELS)), {}
        for column, (name, model) in enumerate(MODELS.items()):
            self.models[name] = [clone(model).fit(self.X.iloc[t], self.y.iloc[t]) for t, _ in folds]
            for fitted, (_, valid) in zip(self.models[name], folds, strict=True):
                self.oof.iloc[valid, column] = fitted.predict_proba(self.X.iloc[valid])[:, 1]
        known = self.oof.dropna()
        self.top = LogisticRegression().fit(known, self.y[known.index])
        self.test = self.predict(self.X_test)

    def predict(self, X):
        X = X[self.X.columns].astype(self.types)
        each = {
            n: np.mean([m.predict_proba(X)[:, 1] for m in own], 0) for n, own in self.models.items()
        }
        below = pd.DataFrame(each, X.index)
        return below.assign(top=self.top.predict_proba(below)[:, 1])

    def scores(self):
        parts = [slice(None), *(valid for _, valid in self.folds)]
        return [
            [metrics.roc_auc_score(self.y.iloc[rows], self.oof[name].iloc[rows]) for rows in parts]
            for name in MODELS
        ]

    def export(self):
        for name in MODELS:
            pd.concat([self.oof[[name]], self.test[[name]]]).to_parquet(f"hand-{name}.parquet")

    def join(self):
        for name in MODELS:
            own = pd.read_parquet(f"hand-{name}.parquet")[name]
            metrics.roc_auc_score(self.y, own.loc[self.X.index]), own.loc[self.X_test.index]

    def submit(self):
        sample = pd.read_csv("sample_submission.csv")
        sample.assign(y=self.test["top"].loc[sample["id"]].to_numpy()).to_csv(
            "hand.csv", index=False
        )

    def roc(self):
        ax = plt.subplots()[1]
        for name in MODELS:
            metrics.RocCurveDisplay.from_predictions(self.y, self.oof[name], name=name, ax=ax)
        ax.figure.savefig("hand.png")


def compare(title, ours, theirs=None, turns=2):
    def seconds(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    own, peer = np.min(
        [(seconds(ours), seconds(theirs) if theirs else np.nan) for _ in range(turns)], 0
    )
    print(f"| {title} | {own:.3f} s | {peer / own:.2f} |", flush=True)


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def command(line):
    return python("-m", "kstack", *line.split())


def in_python():
    def new():
        return kstack.Stack.from_folder(".", metric="auc", verbose=False)

    def run(mode):
        return lambda: stack.run(mode, keep_models=True, refresh=list(stack))

    hand = ByHand()
    compare("Read a folder", new, hand.read)
    stack = new().add_level(MODELS).add_level([kstack.Linear()])
    holdout = [train_test_split(np.arange(len(hand.y)), test_size=0.1, stratify=hand.y)]
    compare("Blend three boosters", run("blending"), lambda: hand.fit(holdout))
    compare("Stack them", run("stacking"), lambda: hand.fit(hand.folds), turns=1)
    compare("Run again, and the leaderboard", lambda: stack.run().leaderboard(), hand.scores)
    compare("Correlations", stack.correlations, lambda: hand.oof.sub(hand.y, axis=0).corr())
    compare("Export", lambda: stack.export("team"), hand.export)
    others = [new(), new()]
    compare("Import", lambda: others.pop().add_predictions("team"), hand.join)
    compare("Write a submission", stack.write_submission, hand.submit)
    rows = pd.read_csv("test.csv")
    for title, X in (("one new row", rows[:1]), ("the test rows", rows)):
        compare(f"Predict {title}", lambda X=X: stack.predict_proba(X), lambda X=X: hand.predict(X))
    compare(
        "Save and load",
        lambda: (stack.save("saved"), kstack.load("saved")),
        lambda: joblib.load(*joblib.dump((hand.models, hand.top), "hand")),
    )
    y_pred = hand.oof["m48"] > 0.5
    compare(
        "Classification report",
        stack.classification_report,
        lambda: metrics.classification_report(hand.y, y_pred),
    )
    compare("ROC curves", lambda: stack.plot.roc().figure.savefig("own.png"), hand.roc)
    compare("The HTML report", stack.report, turns=1)


def commands():
    blend = "blend team --train train.csv --target y --sample sample_submission.csv"
    compare("kstack blend", command(blend), python("-c", BLEND), turns=1)
    compare("kstack inspect", command("inspect team"), python("-c", INSPECT))
    check = "check submission.csv --sample sample_submission.csv"
    compare("kstack check", command(check), python("-c", CHECK))
    compare("kstack cache list", command("cache list"))
    compare("kstack cache prune", command("cache prune --all"), turns=1)


def main(sizes):
    boosters = python("-c", "import catboost, lightgbm, xgboost")
    compare("import kstack", python("-c", "import kstack"), boosters)
    compare("kstack --help", command("--help"), boosters)
    for rows in sizes:
        print(f"| {rows:,} rows | kstack | Times faster |")
        with TemporaryDirectory() as folder:
            os.chdir(folder)
            write_tables(rows)
            in_python()
            commands()
            os.chdir(Path(__file__).parent)


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [3000, 400_000])
