"""PyTorch loops and skorch networks. Without torch, all are skipped."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kstack
from kstack import Fold, KstackError, Model
from tests.helpers import fit_one, numeric, quiet_stack, raw, run_recipe

torch = pytest.importorskip("torch")
nn = torch.nn


def loop(fold, n_epochs=25):
    X, y = (torch.tensor(np.asarray(one), dtype=torch.float32) for one in (fold.X, fold.y))
    net = nn.Sequential(nn.Linear(X.shape[1], 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    for _ in range(n_epochs):
        for rows in torch.randperm(len(X)).split(32):
            optimizer.zero_grad()
            nn.functional.mse_loss(net(X[rows])[:, 0], y[rows]).backward()
            optimizer.step()
        yield lambda X: net(torch.tensor(X.to_numpy("float32"))).detach()


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_loop_is_seeded_and_predicts_test_and_new_rows_at_its_best_epoch(n_jobs):
    X, y, X_test = numeric("regression")
    rows = np.arange(120)
    splits = [(rows[40:], rows[:40]), (rows[:80], rows[80:])]
    stack = quiet_stack(
        X, X_test, target=y, cv=splits, seed=3, metric="neg_mean_squared_error", n_jobs=n_jobs
    )
    stack.add_level([loop]).run(keep_models=True).save("stack.kstack")
    tests = []
    for train, valid in splits:
        torch.manual_seed(3)
        by_epoch = [
            (
                np.mean((predict(X.iloc[valid]).numpy()[:, 0] - y[valid]) ** 2),
                predict(X_test).numpy(),
            )
            for predict in loop(Fold(X=X.iloc[train], y=y[train]))
        ]
        errors = [error for error, _ in by_epoch]
        tests.append(by_epoch[np.argmin(errors)][1][:, 0])
        assert np.argmin(errors) < 24
    assert_allclose(stack.final.test, np.mean(tests, axis=0), rtol=1e-3)
    assert_allclose(kstack.load("stack.kstack").predict(X_test), stack.final.test, rtol=1e-5)


def test_a_tensor_that_a_function_is_given_is_cached_by_its_values():
    def scaled(fold, factor):
        return lambda X: X["a"] * float(factor.sum())

    X, y, _ = numeric("regression")
    factors = torch.ones(2), torch.ones(2), torch.ones(3), torch.tensor(2, dtype=torch.bfloat16)
    got = [fit_one(partial(scaled, factor=one), X, y, cache="c").source for one in factors]
    assert got == ["fitted", "cached", "fitted", "fitted"]


def test_torch_gets_the_folds_threads():
    def threads(fold):
        n_threads = torch.get_num_threads()
        return lambda X: np.full(len(X), n_threads / fold.n_threads)

    X, y, _ = numeric("regression")
    before = torch.get_num_threads()
    for n_jobs in (1, 2):
        assert set(fit_one(threads, X, y, cv=3, n_jobs=n_jobs).oof) == {1}
    assert torch.get_num_threads() == before


class Net(nn.Module):
    def __init__(self, n_outputs=1):
        super().__init__()
        self.layer = nn.LazyLinear(n_outputs)

    def forward(self, X):
        return self.layer(X)


def skorch_net(task, **options):
    skorch = pytest.importorskip("skorch")
    options |= {"max_epochs": 30, "lr": 0.1, "train_split": None, "verbose": 0}
    if task == "multiclass":
        return skorch.NeuralNetClassifier(
            Net, module__n_outputs=3, criterion=nn.CrossEntropyLoss, **options
        )
    return (skorch.NeuralNetBinaryClassifier if task == "binary" else skorch.NeuralNetRegressor)(
        Net, **options
    )


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_skorch_network_takes_a_raw_table_and_text_labels(task):
    X, y, X_test = raw(task)
    labels, features = y if task == "regression" else np.array(list("abc"))[y], ["a", "b", "city"]
    got = fit_one(Model(skorch_net(task), features=features), X, labels, X_test, cv=2)
    matrix = pd.get_dummies(X[features]).to_numpy(np.float32)
    target = {
        "binary": y.astype(np.float32),
        "multiclass": y,
        "regression": y[:, None].astype(np.float32),
    }
    for train, valid in got.folds:
        torch.manual_seed(42)
        net = skorch_net(task).fit(matrix[train], target[task][train])
        expected = net.predict_proba(matrix[valid])
        assert_allclose(
            got.oof[valid], expected if task == "multiclass" else expected[:, -1], atol=1e-5
        )


def test_a_skorch_network_may_end_a_pipeline_on_encoded_categories():
    X, y, X_test = raw()
    model = Model(make_pipeline(StandardScaler(), skorch_net("binary")), encode="ordinal")
    stack = quiet_stack(X, X_test, target=y, cv=2).add_level({"m": model}).run(keep_models=True)
    assert stack.final.score > 0.8
    stack.save("stack.kstack")
    assert_array_equal(kstack.load("stack.kstack").predict(X_test), stack.predict(X_test))
    with pytest.raises(KstackError, match="does not take them"):
        fit_one(skorch_net("binary"), X, y, sample_weight=np.ones(150))


def test_the_recipe_runs():
    assert run_recipe("pytorch_loop")["stack"]["network"].score > 0.87
