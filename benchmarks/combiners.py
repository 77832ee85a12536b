"""BestWeights against AutoGluon's EnsembleSelection and hillclimbers; Linear against scikit-learn.

    pip install . autogluon.core hillclimbers     # in an environment of its own
    python benchmarks/combiners.py weights|real|linear|stack|memory [--rows N] [--members M]

docs/benchmarks.md has the figures.
"""

import argparse
import contextlib
import io
import resource
import time
import warnings

import numpy as np
import pandas as pd
from autogluon.core.metrics import get_metric, make_scorer
from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection
from hillclimbers import climb_hill, partial
from members import real, simulated
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from kstack import Average, BestWeights, Linear, Stack


def map_at_3(y, p):
    place = (p > p[np.arange(len(y)), y][:, None]).sum(axis=1)
    return np.mean((place < 3) / (place + 1))


def rounded_kappa(y, value):
    return get_metric("quadratic_kappa", "multiclass")(y, value.round().clip(0, 6).astype(int))


#: kstack's metric, the task, and the peers' scorer: AutoGluon's own wherever it has one.
CASES = {
    "rmse": ("rmse", "regression", get_metric("rmse", "regression")),
    "logloss": ("logloss", "binary", get_metric("log_loss", "binary")),
    "auc": ("auc", "binary", get_metric("roc_auc", "binary")),
    "multi-logloss": ("logloss", "multiclass", get_metric("log_loss", "multiclass")),
    "mae": ("mae", "regression", get_metric("mae", "regression")),
    "f1": ("f1", "binary", get_metric("f1", "binary")),
    "map@3": ("map@3", "multiclass", make_scorer("map3", map_at_3, needs_proba=True)),
    "qwk": ("qwk", "ordinal", make_scorer("qwk", rounded_kappa)),
}


def timed(function, repeats=1):
    """The median seconds, and the result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), result


def select(task, scorer, given):
    selection = EnsembleSelection(25, "regression" if task == "ordinal" else task, scorer)
    return selection.fit(list(given.train), given.y)


def climb(score, given, limit):
    """hillclimbers' held-out and training blends; None if it takes over ``limit`` seconds."""
    deadline = time.perf_counter() + limit

    def metric(y, predicted):
        if time.perf_counter() > deadline:
            raise TimeoutError
        return score(y.to_numpy(), predicted.to_numpy())

    oof, held = (pd.DataFrame(np.transpose(m)).add_prefix("m") for m in (given.train, given.held))
    with contextlib.suppress(TimeoutError), contextlib.redirect_stdout(io.StringIO()):
        train = pd.DataFrame({"y": given.y})
        return climb_hill(
            train,
            oof,
            held,
            "y",
            "maximize",
            partial(metric),
            plot_hill=False,
            return_oof_preds=True,
        )
    return None


def compare_weights(case, given):
    metric, task, scorer = CASES[case]

    def score(y, predicted):
        return scorer(y, (predicted > 0.5).astype(int) if metric == "f1" else predicted)

    own, found = timed(lambda: BestWeights(metric).fit(given.train, given.y), 3)
    theirs, selection = timed(lambda: select(task, scorer, given))
    blends = [
        [predict(half) for half in (given.held, given.train)]
        for predict in (found.predict, selection.predict_proba)
    ]
    line = f"{case:14}{len(given.y):>8,} x {len(given.train):<4}{own:8.3f} s"
    line += f"; selection {theirs / own:6.1f}x"
    if task != "multiclass":  # hillclimbers takes one column for each member.
        seconds, climbed = timed(lambda: climb(score, given, max(40 * own, 5)))
        line += f"; hillclimbers {'>' * (climbed is None)}{seconds / own:.0f}x"
        blends += [] if climbed is None else [climbed]

    def error(held, train):
        if metric in ("f1", "qwk"):  # Every blend gets a decision fitted to its training rows.
            stack = empty_stack(given.y, len(held), metric)
            stack.add_predictions(train, test=held, name="blend", check=False)
            held = np.searchsorted(np.ravel(stack["blend"].decision), held)
        return scorer.optimum - score(given.y_held, held.astype(float))

    errors = [error(*blend) for blend in blends]
    print(f"{line}; held-out errors {', '.join(f'{error:.6g}' for error in errors)}", flush=True)


def compare_linear(task, given):
    def logits():
        columns = np.array(given.train).T if task == "binary" else np.hstack(given.train)
        columns = np.clip(columns, 1e-6, 1 - 1e-6)
        return np.log(columns / (1 - columns) if task == "binary" else columns)

    preparing, X = timed(logits)

    def objective(coef, probabilities):
        return log_loss(given.y, probabilities, normalize=False) + np.sum(coef**2) / 2

    own, model = timed(lambda: Linear(1.0).fit(given.train, given.y), 3)
    reached = objective(model.coef_, model.predict(given.train))
    print(
        f"{task} {len(given.y):,} x {len(given.train)}: Linear {own:.2f} s, objective {reached:.2f}"
    )
    # Each solver gets the loosest tolerance, and so the least time, that comes within 1e-5 of that.
    for solver in ("lbfgs", "newton-cholesky", "newton-cg"):
        for tolerance in (1e-3, 1e-4, 1e-5, 1e-6):
            peer = LogisticRegression(solver=solver, tol=tolerance, max_iter=2000)
            seconds, _ = timed(lambda peer=peer: peer.fit(X, given.y))
            gap = objective(peer.coef_, peer.predict_proba(X).astype(float)) / reached - 1
            if gap < 1e-5 or seconds > 8 * own:
                break
        ratios = f"{(preparing + seconds) / own:.1f}x with the logits, {seconds / own:.1f}x without"
        print(f"  {solver:16}{seconds:7.2f} s, {ratios}; objective {gap:+.1e} above", flush=True)


def blend(stack, pairs, top):
    for number, (oof, test) in enumerate(pairs):
        stack.add_predictions(oof, test=test, name=f"m{number}", cv=stack.folds)
    return stack.add_level(top).run().leaderboard()


def empty_stack(y, n_test, metric):
    tables = np.zeros((len(y), 0)), np.zeros((n_test, 0))
    return Stack(*tables, target=y, metric=metric, cache=None, verbose=False)


def compare_stack(given):
    def run():
        stack = empty_stack(given.y, len(given.y_held), "auc")
        return blend(stack, zip(given.train, given.held, strict=True), [BestWeights()])

    own, theirs = timed(run)[0], timed(lambda: select("binary", CASES["auc"][2], given))[0]
    print(
        f"Import, five folds and leaderboard: {own:.1f} s, {theirs / own:.1f}x faster than one "
        "selection"
    )


def measure_memory(rows, count):
    rng, n_test = np.random.default_rng(0), rows // 3
    signal = 1.5 * rng.standard_normal((rows + n_test, 7), np.float32)
    y = (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)[:rows]

    def pairs():
        for _ in range(count):
            raised = np.exp(signal + rng.random(signal.shape, np.float32) * 2)
            yield np.split(raised / raised.sum(axis=1, keepdims=True), [rows])

    seconds, _ = timed(
        lambda: blend(empty_stack(y, n_test, "logloss"), pairs(), [Average(), BestWeights()])
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{count} x ({rows:,} + {n_test:,}) x 7: peak {peak:.1f} GB, {seconds:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["weights", "real", "linear", "stack", "memory"])
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--members", type=int, default=100)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--tasks", nargs="+", default=["binary", "multiclass"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    size = options.rows, options.members
    if options.what == "linear":
        for task in options.tasks:
            compare_linear(task, simulated(task, *size))
    elif options.what == "stack":
        compare_stack(simulated("binary", *size))
    elif options.what == "memory":
        measure_memory(*size)
    else:
        for case in options.cases:
            task = CASES[case][1]
            compare_weights(case, real(task) if options.what == "real" else simulated(task, *size))
