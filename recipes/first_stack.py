"""Two levels on the Adult demo: three boosters and a forest, under a mean and a linear model.

Run it twice. The second run fits nothing, and after an edit only what changed is fitted.
"""

from pathlib import Path

from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

from kstack import Average, Model, Stack

stack = Stack.from_folder(Path(__file__).parent.parent / "data" / "adult", metric="auc")
stack.add_level(
    {
        "lightgbm": Model(LGBMClassifier(n_estimators=1000, num_leaves=15), early_stopping=50),
        "xgboost": Model(XGBClassifier(n_estimators=1000, max_depth=3), early_stopping=50),
        "catboost": CatBoostClassifier(iterations=150, learning_rate=0.15),
        "forest": RandomForestClassifier(min_samples_leaf=5),
    }
)
stack.add_level({"mean": Average(), "linear": LogisticRegression()})

print(stack.run().leaderboard())
stack.write_submission("submission.csv")
