"""What each scheduling heuristic gains, on work of the kind that it is meant for.

    python benchmarks/scheduling.py [--repeats N] [NAME...]

Each heuristic is timed with it and without it, in turns, each time in a fresh process.
"""

import argparse
import subprocess
import sys
import time
from statistics import median

import numpy as np
from lightgbm import LGBMRegressor
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor

from kstack import Stack
from kstack.engine import backends, pool, runner, time_limit
from kstack.tuning import racing


def make_stack(n_rows, members, **options):
    X = np.random.default_rng(0).standard_normal((n_rows, 20))
    stack = Stack(X, target=X[:, 0] * X[:, 1] + X[:, 2], cache=None, verbose=False, **options)
    return stack.add_level(members)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def boosters(n_members, rounds):
    return [LGBMRegressor(n_estimators=rounds, num_leaves=20 + k) for k in range(n_members)]


def longest_first(on):
    """Seconds for short members, and then one whose single-threaded fits are long."""
    if not on:
        runner.LongestFirst._priority = lambda self, task: 0
    members = [*boosters(4, 100), GradientBoostingRegressor(n_estimators=60)]
    return seconds(make_stack(8000, members).run)


def waiting_for_cores(on):
    """Seconds for five folds of one booster, of which the last may get both cores."""
    if not on:
        runner.LongestFirst._should_wait_for_cores = lambda self: False
    return seconds(make_stack(200_000, boosters(1, 100)).run)


def threads(on):
    """Seconds for short fits, in threads or else in worker processes."""
    if not on:
        pool._LITTLE_WORK = pool._SHORT_FIT = 0
    return seconds(make_stack(5000, boosters(3, 100)).run)


def idle_workers(on):
    """Seconds for a second run in worker processes."""
    stack = make_stack(2000, [MLPRegressor(max_iter=10)]).run()
    while backends._idle_workers and not on:
        backends._idle_workers.pop().shutdown()
    return seconds(stack.run)


def speculative_folds(on):
    """Seconds for 50 trials on 16 simulated cores, where each fit sleeps for half a second."""
    if not on:
        pending = racing.Racing._pending_tasks
        racing.Racing._pending_tasks = lambda self: (pending(self)[0], [])
    run_task = backends.run_task

    def slowly(*arguments, **options):
        time.sleep(0.5)
        return run_task(*arguments, **options)

    backends.run_task = slowly
    stack = make_stack(200, {"m": Ridge()}, n_jobs=16)
    return seconds(lambda: stack.tune("m", n_trials=50))


def postponing(on):
    """Members that finish in 15 s, where the second of them is far too slow."""
    if not on:
        time_limit.TimeLimit._looks_too_slow = lambda self, seed: False
    first, *rest = boosters(60, 60)
    stack = make_stack(30_000, [first, ExtraTreesRegressor(3000), *rest])
    return len(list(stack.run(time_limit=15)))


HEURISTICS = {
    function.__name__: function
    for function in (
        *(longest_first, waiting_for_cores, threads, idle_workers, speculative_folds),
        postponing,
    )
}


def measure(name, on):
    command = [sys.executable, __file__, name, "--measure", "on" if on else "off"]
    return float(subprocess.run(command, capture_output=True, check=True, text=True).stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(HEURISTICS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in arguments.names:
        if arguments.measure:
            print(HEURISTICS[name](arguments.measure == "on"))
            continue
        pairs = [(measure(name, True), measure(name, False)) for _ in range(arguments.repeats)]
        with_it, without = (median(values) for values in zip(*pairs, strict=True))
        print(f"{name}: {with_it:.3g} with, {without:.3g} without. {HEURISTICS[name].__doc__}")
