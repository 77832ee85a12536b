"""A metric that reads another column: the mean AUC within each sex, less their spread."""

from pathlib import Path

import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

from kstack import BestWeights, Metric, Stack

DATA = Path(__file__).parent.parent / "data" / "adult"


def even_auc(y, predicted, meta):
    by_group = [
        roc_auc_score(y[rows], predicted[rows]) for rows in meta.groupby("group").indices.values()
    ]
    return pd.Series(by_group).mean() - pd.Series(by_group).std(ddof=0)


# A meta column is no feature, so the column is copied to be both.
train, test = (pd.read_csv(DATA / f"{name}.csv") for name in ("train", "test"))
train["group"], test["group"] = train["sex"], test["sex"]
metric = Metric(even_auc, greater_is_better=True, needs="order")
stack = Stack(train, test, target="over_50k", id="id", meta=["group"], metric=metric)
stack.add_level([LGBMClassifier(num_leaves=8), RandomForestClassifier(min_samples_leaf=5)])
stack.add_level({"blend": BestWeights()})
print(stack.run().leaderboard())
stack.write_submission(sample=DATA / "sample_submission.csv")
