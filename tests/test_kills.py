"""Real signals to real processes."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor

from kstack.engine.cache import Cache
from tests.helpers import numeric, quiet_stack, run_script

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_no_worker_and_no_shared_table_outlives_the_caller(how, tmp_path):
    script = """
        import os, signal, time
        import numpy as np, pandas as pd
        from sklearn.linear_model import Ridge
        from kstack import Stack

        class Endless(Ridge):
            def fit(self, X, y):
                open(f"worker-{os.getpid()}", "w").close()
                time.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = pd.DataFrame(np.eye(20))
        Stack(X, target=np.arange(20) / 3, n_jobs=2).add_level([Endless()]).run()
    """
    (scratch := tmp_path / "scratch").mkdir()
    options = {"env": os.environ | {"TMPDIR": str(scratch)}, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, start_new_session=True, **options) as caller:
        assert eventually(lambda: len(list(Path().glob("worker-*"))) == 2)
        assert list(scratch.glob("kstack-*/*"))
        children = [child.pid for child in psutil.Process(caller.pid).children(recursive=True)]
        os.killpg(caller.pid, signal.SIGINT) if how == "ctrl-c" else caller.kill()
        assert caller.wait(60) != 0
    assert eventually(lambda: all(map(is_gone, children)))
    assert not list(scratch.glob("kstack-*"))


def test_a_killed_tuning_resumes_to_the_same_study():
    script = """
        import os, sys
        from sklearn.datasets import load_diabetes
        from sklearn.linear_model import Ridge
        from kstack import Stack

        def space(trial):
            if trial.number == 14 and os.path.exists("kill"):
                os.remove("kill")
                os.kill(os.getpid(), 9)
            return {"alpha": trial.suggest_float("alpha", 1e-3, 10, log=True)}

        X, y = load_diabetes(return_X_y=True)
        for cache in ("cache", None):
            stack = Stack(X, target=y, cache=cache, n_jobs=2, verbose=False).add_level([Ridge()])
            study = stack.tune("ridge", n_trials=20, space=space)
            print([(t.params, t.state.name, t.value) for t in study.trials])
    """
    Path("kill").touch()
    assert run_script(script).returncode == -9
    assert next(Path("cache/studies").glob("*.log")).read_text().count("alpha") > 8
    resumed, unbroken = run_script(script).stdout.splitlines()
    assert resumed == unbroken
    assert "RUNNING" not in resumed


class NeedsAllTheMemory(Ridge):
    """Is killed, as if by the kernel, the first time."""

    def fit(self, X, y):
        with suppress(FileExistsError):
            Path("killed").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().fit(X, y)


def test_a_fit_whose_worker_is_killed_is_tried_again_alone():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, n_jobs=2).add_level({"a": NeedsAllTheMemory(), "b": Ridge()})
    assert_allclose(stack.run()["a"].oof, stack["b"].oof)
    assert Path("killed").exists()


def test_a_worker_that_died_between_runs_is_replaced():
    Path("killed").touch()
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, n_jobs=2).add_level({"a": NeedsAllTheMemory()})
    first = stack.run()["a"].oof
    workers = [one for one in psutil.Process().children() if "popen_loky" in str(one.cmdline())]
    assert workers
    for worker in workers:
        worker.kill()
    assert_allclose(stack.run()["a"].oof, first)


class Interrupted(MLPRegressor):
    def _backprop(self, *arguments):
        raise KeyboardInterrupt


def test_ctrl_c_inside_a_network_stops_the_run_and_caches_nothing():
    X, y, _ = numeric("regression")
    with pytest.raises(KeyboardInterrupt):
        quiet_stack(X, target=y, cache="cache").add_level([Interrupted()]).run()
    with Cache(Path("cache")) as cache:
        assert cache.entries() == []
