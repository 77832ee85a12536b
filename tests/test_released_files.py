"""What 0.1.0 wrote for each task and kind of member still opens, and gives the same numbers."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kstack import KstackError, load
from tests import released_stacks
from tests.helpers import ROOT, sources
from tests.released_stacks import TARGETS, TEST, empty_stack, make_stack, summary, tune

cases = pytest.mark.parametrize("case", TARGETS)


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shutil.copy(released_stacks.__file__, folder)
        release.run("import released_stacks\nreleased_stacks.write('.')")
    return folder, pickle.loads((folder / "expected.pickle").read_bytes())


@cases
def test_predictions_are_unchanged(written, case):
    assert summary(make_stack(case).run(keep_models=True)) == written[1][case][0]


@cases
def test_fits_are_hits_and_the_study_resumes(written, case):
    folder, expected = written
    shutil.copytree(folder / "cache", "cache")
    studies = set(Path("cache/studies").iterdir())
    stack = make_stack(case, "cache").run()
    assert set(sources(stack).values()) == {"cached"}
    assert tune(stack, 4)[:3] == expected[case][1]
    assert set(Path("cache/studies").iterdir()) == studies


@cases
def test_prediction_files_import(written, case):
    folder, expected = written
    stack = empty_stack(case).add_predictions(folder / case)
    assert len(list(stack)) == len(list((folder / case).iterdir())) > 4
    for name in stack:
        member = expected[case][0][name.removeprefix("ana/")]
        assert_allclose(stack[name].oof, member["oof"], rtol=1e-5, atol=1e-6)
        assert_allclose(stack[name].test, member["test"], rtol=1e-5, atol=1e-6)


@cases
def test_saved_stacks_predict_the_same_numbers_and_can_be_saved_again(written, case):
    folder, expected = written
    stack = load(folder / f"{case}.kstack")
    assert summary(stack) == expected[case][0]
    stack.save("again.kstack")
    assert summary(load("again.kstack")) == expected[case][0]
    hidden = load(folder / f"{case}.kstack", test=TEST[::-1])
    assert_allclose(hidden.final.test[::-1], expected[case][0]["top"]["test"], atol=1e-7)


def test_a_pickled_scikit_learn_estimator_predicts_the_same_numbers(release):
    release.run("""
        import pickle
        from pathlib import Path
        from sklearn.datasets import load_diabetes
        from sklearn.linear_model import Lasso, Ridge
        from kstack import StackingRegressor

        X, y = load_diabetes(return_X_y=True)
        model = StackingRegressor([("ridge", Ridge()), ("lasso", Lasso())]).fit(X, y)
        Path("model.pickle").write_bytes(pickle.dumps((model, X, model.predict(X))))
    """)
    model, X, expected = pickle.loads(Path("model.pickle").read_bytes())
    assert_array_equal(model.predict(X), expected)


def test_a_loaded_stack_does_not_overwrite_its_sample(release):
    shutil.copytree(ROOT / "data" / "diabetes", "data")
    release.run("""
        from sklearn.linear_model import Ridge
        from kstack import Stack
        Stack.from_folder("data").add_level([Ridge()]).run(keep_models=True).save("old.kstack")
    """)
    with pytest.raises(KstackError, match="is the sample"):
        load("old.kstack").write_submission("data/sample_submission.csv")


FIXTURES = ROOT / "tests" / "fixtures"


def write_fixtures(folder, cases=TARGETS):
    """Run with the oldest libraries, whose pickles the newer ones read."""
    for case in cases:
        stack = make_stack(case, small=True).run(keep_models=True)
        stack.save(folder / f"{case.replace(' ', '-')}.kstack")
        new = {name: member["new"][:10] for name, member in summary(stack).items()}
        (folder / f"{case.replace(' ', '-')}.json").write_text(json.dumps(new))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "file",
    sorted(FIXTURES.glob("stacks-*/*.kstack")),
    ids=lambda file: f"{file.parent.name}/{file.stem}",
)
def test_stacks_that_were_saved_with_older_libraries_predict_the_same_numbers(file):
    found = summary(load(file))
    for name, expected in json.loads(file.with_suffix(".json").read_text()).items():
        if np.asarray(expected).dtype.kind == "f":
            assert_allclose(found[name]["new"][:10], expected, rtol=1e-5)
        else:
            assert_array_equal(found[name]["new"][:10], expected)
