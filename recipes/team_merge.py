"""Two teammates with different seeds and row orders merge through a shared folder."""

from pathlib import Path

import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier

from kstack import BestWeights, Linear, Model, Stack

data = Path(__file__).parent.parent / "data" / "adult"

# Ana fits a booster and exports its predictions.
ana = Stack.from_folder(data, seed=1, author="ana")
ana.add_level({"lgbm": Model(LGBMClassifier(n_estimators=1000, num_leaves=15), early_stopping=50)})
[anas_file] = ana.run().export("team")

# Bob's rows are in another order, and he never asks for her seed. He adopts her file's folds.
train = pd.read_csv(data / "train.csv").sort_values("age")
stack = Stack(
    train, data / "test.csv", target="over_50k", id="id", seed=2, cv=anas_file, author="bob"
)
stack.add_level({"forest": RandomForestClassifier(min_samples_leaf=5)}).add_predictions("team")
stack.add_level({"weights": BestWeights(), "linear": Linear()})

print(stack.run().leaderboard())
stack.export("team")
stack.write_submission("submission.csv", sample=data / "sample_submission.csv")
