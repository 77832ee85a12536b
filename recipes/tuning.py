"""Tune a booster on the Adult demo, and keep the trials that add most to the blend.

Run it again, and nothing is fitted. Raise n_trials, and the study carries on.
"""

from pathlib import Path

from lightgbm import LGBMClassifier
from sklearn.ensemble import ExtraTreesClassifier

from kstack import BestWeights, Model, Stack

stack = Stack.from_folder(Path(__file__).parent.parent / "data" / "adult", metric="auc")
stack.add_level(
    {
        "lightgbm": Model(LGBMClassifier(n_estimators=1000, learning_rate=0.1), early_stopping=20),
        "forest": ExtraTreesClassifier(50, min_samples_leaf=5),
    }
)
stack.add_level({"weights": BestWeights()})

study = stack.tune("lightgbm", n_trials=20, keep=2)
print(study.trials_dataframe(("value", "params", "state")).nlargest(5, "value"))

print(stack.run().leaderboard())
stack.write_submission("submission.csv")
