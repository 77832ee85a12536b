"""An upgrade from 0.1.0 refits exactly the members whose way of being fitted has changed."""

MEMBERS = """
    import lightgbm
    import numpy as np
    import pandas as pd
    from catboost import CatBoostClassifier, CatBoostRegressor
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.ensemble import ExtraTreesClassifier
    from sklearn.linear_model import Ridge, RidgeClassifier
    from sklearn.metrics import roc_auc_score
    from xgboost import XGBClassifier, XGBRegressor
    from xgboost.callback import EarlyStopping
    from kstack import Model, Stack

    rng = np.random.RandomState(0)
    X = pd.DataFrame(rng.randn(2600, 4), columns=list("abcd"))
    value = (X["a"] + X["b"] + rng.randn(2600) / 2).to_numpy()
    label = (value > 0).astype(int)
    valid, train = np.arange(200), np.arange(200, 400)
    first = np.random.RandomState(0).permutation(200) % 2 == 0
    usual = dict(n_estimators=30, learning_rate=0.3, max_depth=3)

    def stopped(cls, fit_params=None, **params):
        return Model(cls(**usual | params), early_stopping=4, fit_params=fit_params)

    def brier_score(y, p):
        return float(np.mean((y - p) ** 2))

    def own_error(y, p):
        return "own", float(np.mean((p > 0.5) != y)), False

    def stacks(cache):
        def stack(y, members, cv=((train, valid),), **options):
            made = Stack(
                X[: len(y)], X[:20], target=y, cv=list(cv), cache=cache, verbose=False,
                **{"n_jobs": 1} | options,
            )
            return made.add_level(members)

        start = LGBMRegressor(n_estimators=9, verbose=-1, n_jobs=1).fit(X[400:], value[400:])
        start.booster_.save_model("start.txt")
        old = {"init_model": "start.txt"}
        sampling = dict(subsample=0.7, subsample_freq=1, **usual)
        values = {
            "changed: warm start": stopped(LGBMRegressor, old),
            "warm start": Model(LGBMRegressor(**usual), fit_params={"init_model": start.booster_}),
            "changed: bagging_seed": Model(LGBMRegressor(bagging_seed=1, **sampling), seeds=2),
            "bagging_seed": LGBMRegressor(bagging_seed=2, **sampling),
            "changed: min_delta": stopped(LGBMRegressor, early_stopping_min_delta=0.05),
            "changed: xgboost's min_delta": XGBRegressor(
                callbacks=[EarlyStopping(rounds=4, min_delta=0.05)], **usual
            ),
            "changed: rate": Model(CatBoostRegressor(300, depth=2), early_stopping=3),
            "rate": CatBoostRegressor(100, depth=2),
            "rate of mae": Model(CatBoostRegressor(30, loss_function="MAE"), early_stopping=3),
            "changed: shrinkage": stopped(
                CatBoostRegressor, monotone_constraints={"a": 1}, learning_rate=0.8
            ),
            "shrinkage": CatBoostRegressor(model_shrink_rate=0.05, **usual),
            "changed: metric_period": stopped(CatBoostRegressor, {"metric_period": 10}),
            "changed: copies": Model(Ridge(), extra_rows=(X[:50], value[:50])),
            "copies": Model(Ridge(), extra_rows=(X[300:450], value[300:450])),
        }
        labels = {
            "changed: class_names": CatBoostClassifier(class_names=[1, 0], **usual),
            "class_names": CatBoostClassifier(class_names=[0, 1], **usual),
            "class_weights": stopped(CatBoostClassifier, class_weights={1: 3, 0: 1}),
            "custom_metric": stopped(CatBoostClassifier, eval_metric="AUC", custom_metric="F1"),
            "changed: brier_score": stopped(XGBClassifier, eval_metric=brier_score),
            "changed: map-": stopped(XGBClassifier, eval_metric="map-"),
            "roc_auc_score": stopped(XGBClassifier, eval_metric=roc_auc_score),
            "changed: list": stopped(LGBMClassifier, {"eval_metric": [own_error]}),
            "changed: metrics": stopped(LGBMClassifier, metric=["binary_logloss", "binary_error"]),
            "function": stopped(LGBMClassifier, {"eval_metric": own_error}),
            "eval_metric": stopped(LGBMClassifier, {"eval_metric": "auc"}),
            "callback": Model(
                LGBMClassifier(**usual), fit_params={"callbacks": [lightgbm.early_stopping(3)]}
            ),
        }
        stopping = {
            "changed: stopped": stopped(LGBMClassifier, metric="auc"),
            "fixed": LGBMClassifier(**usual),
        }
        goss = {"changed: goss": LGBMRegressor(data_sample_strategy="goss", **usual)}
        margins = {"changed: margins": RidgeClassifier(), "forest": ExtraTreesClassifier(3)}
        y = label[:400]
        return {
            "values": stack(value[:400], values),
            "labels": stack(y, labels),
            "forward": stack(y, stopping, [(valid, train)]),
            "one group": stack(y, stopping, groups=np.maximum(np.arange(400), 199)),
            "one-class half": stack(y * np.r_[first, np.ones(200, int)], stopping),
            "one-class fold": stack(np.r_[y[:200], np.ones(200, int)], margins),
            "threads": stack(value, goss, [(np.arange(200, 2600), valid)], n_jobs=2),
        }
"""


def test_only_the_members_whose_numbers_change_are_fitted_again(release):
    changed = {
        "values": [
            *("warm start", "bagging_seed", "min_delta", "xgboost's min_delta", "rate"),
            *("shrinkage", "metric_period", "copies"),
        ],
        "labels": ["class_names", "brier_score", "map-", "list", "metrics"],
        "forward": ["stopped"],
        "one group": ["stopped"],
        "one-class half": ["stopped"],
        "one-class fold": ["margins"],
        "threads": ["goss"],
    }
    expected = {(case, f"changed: {name}") for case, names in changed.items() for name in names}
    assert release.refitted_members(MEMBERS) == expected
