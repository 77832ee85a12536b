import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB

from kstack import KstackError, Linear, Model, Shrunk
from tests.helpers import quiet_stack


def test_predictions_that_no_memory_could_hold_are_refused_before_any_fit():
    y = np.arange(100_000) % 2000
    stack = quiet_stack(y[:, None], np.zeros((2_000_000, 1)), target=y, metric="logloss")
    with pytest.raises(KstackError, match=r"predictions of level 1 would take 80,\d+ GB.*fewer"):
        stack.add_level([Model(LogisticRegression(), seeds=1000)]).run()


def test_a_run_goes_ahead_where_the_swap_cannot_be_measured(monkeypatch):
    def swap_memory():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", swap_memory)
    stack = quiet_stack(np.eye(20), target=np.arange(20) / 3).add_level([Ridge()])
    assert stack.run().final.covered.all()


def test_linear_refuses_too_many_classes_where_shrunk_takes_them():
    y = np.arange(1000) % 250
    stack = quiet_stack(np.eye(250)[y], target=y, metric="logloss", cv=2)
    stack.add_level({name: GaussianNB(var_smoothing=k + 1) for k, name in enumerate("abc")})
    with pytest.raises(KstackError, match="3 members of 250 classes are too many for Linear"):
        stack.add_level([Linear()]).run()
    assert stack.add_level([Shrunk()], level=2).run().final.score < 0.1


def test_a_sparse_frame_that_is_too_large_to_make_dense_is_refused(monkeypatch):
    monkeypatch.setattr("kstack.engine.run._total_memory", lambda: 10**7)
    matrix = sparse.random(20_000, 200, 0.001, random_state=0)
    y = np.arange(20_000) / 7
    with pytest.raises(KstackError, match=r"once it is dense.*to_coo"):
        quiet_stack(pd.DataFrame.sparse.from_spmatrix(matrix), target=y).add_level([Ridge()]).run()
    assert quiet_stack(matrix, target=y).add_level([Ridge()]).run().final.covered.all()
