"""Five tree ensembles under logistic regression, stacked and blended, against that model alone.

One test row is 0.9 points of accuracy here, so read small differences as noise. The pictures go
to PNG files in the working folder.
"""

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kstack import Stack

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=0)

stack = Stack(X_train, X_test, target=y_train, metric="auc")
stack.add_level(
    {
        "forest_gini": RandomForestClassifier(criterion="gini"),
        "forest_entropy": RandomForestClassifier(criterion="entropy"),
        "extra_gini": ExtraTreesClassifier(criterion="gini"),
        "extra_entropy": ExtraTreesClassifier(criterion="entropy"),
        "boosting": GradientBoostingClassifier(n_estimators=50, subsample=0.5),
    }
)
stack.add_level({"logistic": LogisticRegression()})

predicted = {"stacking": stack.run().final.test}
stack.plot.scores().figure.savefig("breast_cancer_scores.png")
stack.plot.correlations(level=1).figure.savefig("breast_cancer_correlations.png")
predicted["blending"] = stack.run(mode="blending", holdout=0.2).final.test

alone = make_pipeline(StandardScaler(), LogisticRegression()).fit(X_train, y_train)
predicted["logistic alone"] = alone.predict_proba(X_test)[:, 1]

scores = pd.DataFrame(
    {
        name: {"accuracy": accuracy_score(y_test, own > 0.5), "auc": roc_auc_score(y_test, own)}
        for name, own in predicted.items()
    }
).T
print(scores.round(4))
