"""The classic stack on iris: a forest and a linear SVM under logistic regression.

Unshuffled folds and members that are refitted on all rows give the numbers of scikit-learn's
StackingClassifier. The pictures go to PNG files in the working folder.
"""

from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, confusion_matrix
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from kstack import Model, Stack


def fit(X, y):
    forest = RandomForestClassifier(n_estimators=10, random_state=42)
    svm = make_pipeline(StandardScaler(), LinearSVC(random_state=42))
    stack = Stack(X, target=y, metric="accuracy", cv=StratifiedKFold(5), cache=None, n_jobs=1)
    stack.add_level({"forest": Model(forest, refit=True), "svm": Model(svm, refit=True)})
    stack.add_level({"logistic": Model(LogisticRegression(), refit=True)})
    return stack.run(keep_models=True)


iris = load_iris(as_frame=True)
X, y = iris.data, iris.target.map(dict(enumerate(iris.target_names))).rename("species")

X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=42)
on_all = accuracy_score(y_test, fit(X_train, y_train).predict(X_test))
print(f"Test accuracy on all four features: {on_all:.3f}")

petals = X[["petal length (cm)", "petal width (cm)"]].rename(columns=lambda name: name[:-5])
X_train, X_test, y_train, y_test = train_test_split(petals, y, test_size=0.3, random_state=0)
scaler = StandardScaler().set_output(transform="pandas").fit(X_train)
stack = fit(scaler.transform(X_train), y_train)
predicted = stack.predict(scaler.transform(X_test))
on_petals = accuracy_score(y_test, predicted)
print(f"Test accuracy on the petals: {on_petals:.3f}\n{confusion_matrix(y_test, predicted)}")

print(f"On the out-of-fold training rows:\n{stack.classification_report().round(3)}")
stack.plot.confusion_matrix().figure.savefig("iris_confusion.png")
stack.plot.decision_regions()[0].figure.savefig("iris_regions.png")
