"""Three levels of regression on the diabetes table: with Stack, and with nested estimators."""

from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, train_test_split
from sklearn.svm import SVR

from kstack import Model, Stack, StackingRegressor

X, X_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=42)
first = {"ridge": RidgeCV(), "lasso": LassoCV(), "svr": SVR(C=100)}
second = {
    "forest": RandomForestRegressor(30, max_features=1, max_leaf_nodes=5, random_state=42),
    "boosting": GradientBoostingRegressor(n_estimators=30, max_depth=2, random_state=42),
}

# With scikit-learn's folds and its refits on all rows, both ways give the same numbers.
stack = Stack(X, X_test, target=y, metric="r2", cv=KFold(5))
for level in (first, second, {"top": RidgeCV()}):
    stack.add_level({name: Model(one, refit=True) for name, one in level.items()})
print(stack.run().leaderboard())

upper = StackingRegressor(list(second.items()), RidgeCV())
nested = StackingRegressor(list(first.items()), upper).fit(X, y)

print(f"Test R2 of the Stack: {r2_score(y_test, stack.final.test):.3f}")
print(f"Test R2 of the nested StackingRegressors: {nested.score(X_test, y_test):.3f}")
