"""Boosting on a linear model's residuals. The second level is nested, so its score is honest."""

from pathlib import Path

from lightgbm import LGBMRegressor
from sklearn.linear_model import RidgeCV

from kstack import Model, Stack

DATA = Path(__file__).parent.parent / "data"

lgbm = LGBMRegressor(n_estimators=1000, num_leaves=4, learning_rate=0.02)
stack = Stack.from_folder(DATA / "diabetes", metric="rmse")
stack.add_level({"linear": RidgeCV(), "lgbm": Model(lgbm, early_stopping=50)})
stack.add_level(
    {"boosted": Model(lgbm, offset="linear", early_stopping=50)},
    inputs=["linear"],
    passthrough=True,
)
print(stack.run().leaderboard())
stack.write_submission()
