"""The engine's own work grows in step with the number of fits, and a run always ends."""

import sys

import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import KFold

from kstack import Average
from tests.helpers import quiet_stack, run_script

X = np.random.RandomState(0).randn(200, 2)


def engine_calls(stack, **options):
    """How many calls of the engine's functions, and turns of its generators, a run makes."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and frame.f_globals["__name__"].startswith("kstack.engine")

    sys.setprofile(count)
    try:
        stack.run(**options)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("time_limit", [None, 1e6])
@pytest.mark.parametrize("many", ["members", "folds"])
def test_four_times_the_fits_take_at_most_four_times_the_calls(many, time_limit):
    def calls(size):
        members, folds = (size, 2) if many == "members" else (1, 2 * size)
        stack = quiet_stack(X, target=X[:, 0], cv=KFold(folds), cache=f"cache{size}")
        stack.add_level([DummyRegressor(strategy="constant", constant=k) for k in range(members)])
        return engine_calls(stack.add_level([Average()]), time_limit=time_limit)

    assert calls(100) < 4.2 * calls(25)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_run_finishes_in_a_thread_that_outlives_the_main_one(when):
    done = run_script(f"""
        import threading, time
        from pathlib import Path
        import numpy as np
        from kstack import Stack

        class Echo:
            def fit(self, X, y): Path("begun").touch()
            def predict(self, X): return X[:, 0]

        def work():
            if {when == "before"}:
                threading.main_thread().join()
            X = np.random.RandomState(0).randn(60, 2)
            stack = Stack(X, target=X[:, 0], cv=20, n_jobs=2, verbose=False)
            print(stack.add_level([Echo()]).run().final.score)

        thread = threading.Thread(target=work)
        thread.start()
        while {when == "during"} and thread.is_alive() and not Path("begun").exists():
            time.sleep(0.001)
    """)
    assert done.stdout == "0.0\n", done.stderr
