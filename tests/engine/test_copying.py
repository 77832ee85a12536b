"""A member is a copy, taken when it is added."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from kstack import Average, Model, presets
from kstack.engine.fingerprint import fingerprint
from kstack.io.prediction_file import read_metadata
from tests.helpers import Constant, Echo, numeric, plain_loop, quiet_stack

X, y, X_test = numeric("regression")


def new_stack():
    return quiet_stack(X, X_test, target=y, cv=3)


def assert_as_loop(stack, name, estimator, weights=None):
    assert_allclose(stack[name].oof, plain_loop(estimator, X, y, X_test, stack.folds, weights)[0])


def test_one_estimator_that_is_edited_in_a_loop_gives_each_setting():
    stack, tree = new_stack(), DecisionTreeRegressor(random_state=0)
    for depth in (1, 2, 3):
        stack.add(f"depth{depth}", tree.set_params(max_depth=depth))
    stack.run()
    for depth in (1, 2, 3):
        assert_as_loop(stack, f"depth{depth}", tree.set_params(max_depth=depth))


def test_later_edits_reach_no_table_no_fit_parameter_and_no_combiner():
    table, extra, extra_y = X.copy(), X_test[:20] + 1, np.zeros(20)
    weights, shares = np.arange(120.0), {"data": 1, "extra": 0, "weighted": 0}
    members = {
        "data": Model(Echo(), data=(table, X_test)),
        "extra": Model(Ridge(), extra_rows=(extra, extra_y)),
        "weighted": Model(Ridge(), fit_params={"sample_weight": weights}),
    }
    stack = new_stack().add_level(members).add_level({"top": Average(shares)})
    table["a"], extra["a"], extra_y[:], weights[:], shares["extra"] = 0, 0, 9, 1, 5
    stack.run()
    assert_allclose(stack["data"].oof, X["a"])
    assert_allclose(stack["top"].oof, X["a"])
    assert_as_loop(stack, "weighted", Ridge(), np.arange(120.0))
    train, valid = stack.folds[0]
    ridge = Ridge().fit(pd.concat([X.iloc[train], X_test[:20] + 1]), [*y[train], *[0] * 20])
    assert_allclose(stack["extra"].oof[valid], ridge.predict(X.iloc[valid]))


def test_a_frozen_step_is_as_it_was_fitted_when_added():
    stack, scaler = new_stack(), StandardScaler(with_mean=False)
    for factor in (1, 2):
        stack.add(f"m{factor}", make_pipeline(FrozenEstimator(scaler.fit(X * factor)), Echo()))
    for factor in (1, 2):
        assert_allclose(stack.run()[f"m{factor}"].oof, X["a"] / X["a"].std(ddof=0) / factor)


def test_a_fitted_model_among_the_fit_parameters_stays_as_it_is():
    fitted = LGBMRegressor(n_estimators=2, verbose=-1).fit(X, y)
    for given in (fitted, fitted.booster_):
        stack = new_stack().add("m", Model(LGBMRegressor(), fit_params={"init_model": given}))
        assert fingerprint(stack.members["m"].fit_params["init_model"]) == fingerprint(given)


@pytest.mark.parametrize("table", [X.copy(), X.to_numpy(copy=True)], ids=["frame", "array"])
def test_members_share_one_copy_of_a_table_until_it_is_edited(table):
    def add(name):
        step = FunctionTransformer(np.add, kw_args={"table": table})
        stack.add(name, Model(make_pipeline(step, Ridge()), data=(table, X_test)))
        member = stack.members[name]
        assert member.estimator[0].kw_args["table"] is member.data[0]
        return member.data[0]

    stack = new_stack()
    first = add("first")
    assert add("second") is first is not table
    table *= 2
    assert_allclose(add("third"), 2 * X)
    assert_allclose(first, X)


def test_members_can_be_edited_through_the_stack_and_through_the_presets():
    stack = new_stack().add("m", Constant(1)).run()
    stack.members["m"].estimator.set_params(value=2)
    assert_allclose(stack.run()["m"].oof, 2)
    member = presets.base_level(stack)["lightgbm"]
    member.estimator[-1].set_params(num_leaves=3)
    assert stack.add("n", member).members["n"].estimator[-1].num_leaves == 3


def test_an_export_states_the_parameters_that_were_fitted():
    def exported_alpha():
        return read_metadata(stack.export("team")[0])["estimator"]["parameters"]["alpha"]

    stack = new_stack().add("m", ridge := Ridge(1.0)).run()
    ridge.set_params(alpha=5.0)
    stack.members["m"].estimator.set_params(alpha=9.0)
    assert exported_alpha() == 1
    stack.run()
    assert exported_alpha() == 9
