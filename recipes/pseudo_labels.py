"""Pseudo-labels with an honest score: each fold learns from that fold's teachers alone."""

from pathlib import Path

from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier

from kstack import BestWeights, Model, Stack

DATA = Path(__file__).parent.parent / "data"

lgbm = LGBMClassifier(n_estimators=1000, num_leaves=8)
stack = Stack.from_folder(DATA / "adult", metric="auc")
stack.add_level(
    {
        "lgbm": Model(lgbm, early_stopping=30),
        "forest": RandomForestClassifier(min_samples_leaf=5),
        "student": Model(
            lgbm, early_stopping=30, pseudo_labels=["lgbm", "forest"], pseudo_weight=0.5
        ),
    }
)
stack.add_level({"blend": BestWeights()})
print(stack.run().leaderboard())
stack.write_submission()
