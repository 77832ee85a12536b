"""What was stored in format 1 still opens, whole.

The fixtures were written once, by the two `write_` functions.
A later format gets fixtures of its own.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optuna.study import StudyDirection
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from kstack import BestWeights, load
from kstack.engine.cache import Cache
from kstack.io.prediction_file import read_metadata
from kstack.members.base import FoldResult
from kstack.tuning.storage import read_study
from tests.helpers import quiet_stack

FIXTURES = Path(__file__).parent / "fixtures"
CACHE, FILE = FIXTURES / "cache-format-1", FIXTURES / "predictions-format-1.parquet"
STUDY, SAVED = FIXTURES / "study-format-1.log", FIXTURES / "stack-format-1.kstack"

rng = np.random.RandomState(0)  # NumPy promises never to change this generator's numbers.
LABELS = np.array(["cat", "dog", "eel"])[np.arange(30) % 3]
TRAIN = pd.DataFrame({"id": [f"{k:03}" for k in range(30)], "x": 0, "y": LABELS})
TEST = pd.DataFrame({"id": [f"{k:03}" for k in range(25, 35)], "x": 0})
OOF = (rng.dirichlet([1, 1, 1], 30) + np.eye(3)[np.arange(30) % 3]) / 2
TEST_HALF, FOLD = rng.dirichlet([1, 1, 1], 10), rng.permutation(30) % 3
FITS = {
    "a" * 64: FoldResult(OOF[:10], TEST_HALF, "probability", 0.5, {"weights": [0.25, 0.75]}, 1.5),
    # Large enough to be kept in a file of its own.
    "b" * 64: FoldResult(
        rng.randn(10).astype("f4"), np.ones(8200, "f4"), "margin", 0.0, {"rounds": 7}, 2.0
    ),
}
RECORD = {"parameters": "c" * 64, "keys": ["a" * 64]}


def stack_for(**options):
    return quiet_stack(TRAIN, TEST, target="y", id="id", **options)


def write_fixtures():
    with Cache(CACHE) as cache:
        for key, fit in FITS.items():
            cache.save(key, fit, "m")
        cache.record_run("m", RECORD)
    (CACHE / ".gitignore").unlink()
    stack = stack_for(cv=FOLD, author="ana")
    stack.add_predictions(OOF, test=TEST_HALF, name="m", cv=FOLD).export(FIXTURES)[0].rename(FILE)


def write_study_and_stack():
    stack = quiet_stack(OOF[:, :2], target=OOF[:, 2], cache="scratch", cv=FOLD)
    stack.add_level({"ridge": Ridge(50.0), "flat": Ridge(1e3)}).tune("ridge", n_trials=6)
    next(Path("scratch/studies").glob("*.log")).rename(STUDY)
    stack.add_level([BestWeights()]).run(keep_models=True).save(SAVED)


def test_a_study_of_format_1():
    study = read_study(Path(shutil.copy(STUDY, "old.log")), "any", StudyDirection.MINIMIZE)
    assert study.study_name == "ridge"
    assert study.user_attrs == {"format": 1, "metric": "rmse", "goal": "solo"}
    assert len(study.trials) == 6
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    model, folds = Ridge(**study.best_params), PredefinedSplit(FOLD)
    errors = cross_val_predict(model, OOF[:, :2], OOF[:, 2], cv=folds) - OOF[:, 2]
    assert study.best_value == pytest.approx(np.sqrt(np.mean(errors**2)))


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_a_saved_stack_of_format_1():
    stack = load(SAVED, test=TEST_HALF[:, :2])
    assert list(stack) == ["ridge", "flat", "bestweights"]
    assert "tuned" in stack.leaderboard().loc["ridge", "note"]
    # The three shares sum to one, which the tuned ridge has all but learned.
    assert_allclose(stack.write_submission()["target"], TEST_HALF[:, 2], atol=0.02)


@pytest.mark.parametrize("folders", [["old"], ["new", "old"]])
def test_a_cache_of_format_1(folders):
    shutil.copytree(CACHE, "old")
    with Cache(*map(Path, folders)) as cache:
        for key, fit in FITS.items():
            loaded = cache.load(key)
            for name, value in vars(fit).items():
                assert_array_equal(getattr(loaded, name), value, strict=True)
        assert cache.last_run("m") == {"format": 1, **RECORD}
        assert [(entry.member, entry.seconds) for entry in cache.entries()] == [
            ("m", 1.5),
            ("m", 2),
        ]


def test_a_value_file_of_format_1_is_found_without_its_database():
    shutil.copytree(CACHE, "old", ignore=shutil.ignore_patterns("cache.db"))
    with Cache(Path("new"), Path("old")) as cache:
        assert_array_equal(cache.load("b" * 64).valid, FITS["b" * 64].valid)


def test_a_prediction_file_of_format_1():
    stack = stack_for(cv=FILE).add_predictions(FILE)
    member = stack["ana/m"]
    assert_allclose(member.oof, OOF, rtol=1e-6)
    assert_allclose(member.test, TEST_HALF, rtol=1e-6)
    assert (member.kind, member.caveats) == ("probability", ())
    assert [list(valid) for _, valid in stack.folds] == [
        list(np.flatnonzero(k == FOLD)) for k in range(3)
    ]
    header = read_metadata(FILE)
    assert (header["format"], header["metric"]) == (1, "logloss")
    assert header["score"] == pytest.approx(-np.log(OOF[range(30), np.arange(30) % 3]).mean())
    assert len(header["labels_digest"]) == 64
