"""A soft vote of three classifiers on two iris species, and why a vote can beat its voters.

The pictures go to PNG files in the working folder.
"""

from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from kstack import Average, Stack, majority_vote_error, plot_majority_vote_error

error = majority_vote_error(11, 0.25)
print(f"Eleven independent voters that are each wrong 25% of the time: {error:.4f}")
plot_majority_vote_error(11).figure.savefig("voting_error.png")

iris = load_iris(as_frame=True)
X = iris.data.iloc[50:, [1, 2]]
y = iris.target[50:].map(dict(enumerate(iris.target_names))).rename("species")
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.5, random_state=1)

stack = Stack(X_train, X_test, target=y_train, metric="auc", cv=StratifiedKFold(10), cache=None)
stack.add_level(
    {
        "logistic": make_pipeline(StandardScaler(), LogisticRegression(C=1000)),
        "tree": DecisionTreeClassifier(random_state=0),
        "neighbour": make_pipeline(StandardScaler(), KNeighborsClassifier(1)),
    }
)
stack.add_level({"vote": Average()}).run(keep_models=True)

# The leaderboard and the pictures pool the out-of-fold rows. This is the mean over the folds.
mean_auc = {name: stack[name].fold_scores.mean() for name in stack}
for name, auc in mean_auc.items():
    print(f"{name}: AUC {auc:.2f} ± {stack[name].spread:.2f}")

stack.plot.roc().figure.savefig("voting_roc.png")
stack.plot.decision_regions()[0].figure.savefig("voting_regions.png")
