import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import Lasso, Ridge
from sklearn.metrics import log_loss, r2_score, roc_auc_score

from kstack.cli import main
from tests.helpers import ROOT, SHARED, Broken, needs_shared, numeric, quiet_stack, sources


def kstack(*arguments):
    result = CliRunner().invoke(main, [str(one) for one in arguments], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize(
    ("name", "options", "good"),
    [
        ("adult", ["--mode", "blending"], lambda y, p: roc_auc_score(y, p) > 0.9),
        ("penguins", ["--folds", 3], lambda y, p: log_loss(y, p, labels=list(p)) < 0.15),
        ("diabetes", ["--metric", "rmsle"], lambda y, p: r2_score(y, p) > 0.25),
    ],
)
@pytest.mark.filterwarnings("ignore:The y_pr")
def test_run_turns_a_folder_into_a_good_submission(name, options, good):
    folder = ROOT / "data" / name
    code, output = kstack("run", folder, *options)
    assert code == 0
    assert "cached" not in output
    assert all(
        member in output for member in ("lightgbm", "xgboost", "catboost", "forest", "linear")
    )
    assert kstack("check", "submission.csv", "--sample", folder / "sample_submission.csv")[0] == 0
    solution, submission = (
        pd.read_csv(f, index_col="id") for f in (folder / "solution.csv", "submission.csv")
    )
    assert good(solution.squeeze(), submission.squeeze())
    assert "fitted" not in kstack("run", folder, *options, "--out", "again.csv")[1]
    assert Path("again.csv").read_text() == Path("submission.csv").read_text()


@needs_shared
def test_run_on_titanic_writes_labels():
    assert kstack("run", SHARED / "titanic")[0] == 0
    submission, sample = (
        pd.read_csv("submission.csv"),
        pd.read_csv(SHARED / "titanic/gender_submission.csv"),
    )
    assert submission.dtypes.equals(sample.dtypes)
    assert (submission == sample).all(axis=1).mean() > 0.8


def test_with_no_time_at_all_the_first_member_is_submitted_and_reported():
    folder = ROOT / "data" / "penguins"
    code, output = kstack("run", folder, "--time-limit", 0.001, "--report", "page.html")
    assert code == 0
    assert "from 'forest'" in output
    assert kstack("check", "submission.csv", "--sample", folder / "sample_submission.csv")[0] == 0
    assert "Left out for lack of time: lightgbm" in Path("page.html").read_text("utf-8")
    assert "must end in .html" in kstack("run", folder, "--report", "submission.csv")[1]


def test_run_goes_on_without_a_member_that_fails(monkeypatch):
    members = {"broken": Broken(), "ridge": Ridge()}
    monkeypatch.setattr("kstack.presets.base_level", lambda *_, **__: members)
    code, output = kstack("run", ROOT / "data/diabetes", "--jobs", 1)
    assert (code, Path("submission.csv").exists()) == (0, True)
    assert "Leaving out 'broken', which failed: ValueError: no good" in output
    del members["ridge"]
    assert kstack("run", ROOT / "data/diabetes", "--jobs", 1)[0] == 1


def test_an_error_is_one_message_and_a_failing_exit():
    code, output = kstack("run", ROOT / "data/adult", "--metric", "acu")
    assert code == 1
    assert output.startswith("Error: There is no metric 'acu'. Did you mean 'auc'?")
    assert output.count("\n") == 1


def test_a_path_that_cannot_be_written_shows_before_any_fit():
    Path("file").touch()
    assert "Cannot write" in kstack("run", ROOT / "data/diabetes", "--out", "file/out.csv")[1]
    assert not Path(".kstack").exists()


def test_help_imports_no_heavy_library():
    code = "import sys, kstack.cli; print({'numpy', 'pandas', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,y\n2,0.1\n1,0.9\n", None),
        ("id,Y\n1,0.1\n2,0.9\n", "header is id, Y"),
        (",id,y\n0,1,0.1\n1,2,0.9\n", "index=False"),
        ("id;y\n1;0.1\n2;0.9\n", "header is id;y"),
        ("id,y\n1,0.1\n", "lacks 1 id (2)"),
        ("id,y\n1.0,0.1\n2,0.9\n", "1 id that the sample does not (1.0)"),
        ("id,y\n1,0.1\n1,0.9\n", "repeats 1 id"),
        ("id,y\n1,\n2,0.9\n", "'y' is empty in 1 row (ids 1)"),
        ("id,y\n1,0.1\n2,-inf\n", "'y' is infinite in 1 row (ids 2)"),
        ("id,y\n1,True\n2,0.9\n", "'y' is not a number"),
    ],
)
def test_check_finds_what_a_competition_would_reject(text, message):
    Path("sample.csv").write_text("id,y\n1,0\n2,0\n")
    Path("mine.csv").write_text(text)
    code, output = kstack("check", "mine.csv", "--sample", "sample.csv")
    assert code == (message is not None)
    assert (message or "fits sample.csv: 2 rows") in output


def test_check_wants_labels_where_the_sample_has_them():
    Path("sample.csv").write_text("id,p,q\n1,False,cat\n")
    Path("mine.csv").write_text("id,p,q\n1,1,0.3\n")
    output = kstack("check", "mine.csv", "--sample", "sample.csv")[1]
    assert "'p' is not True or False" in output
    assert "not a label like 'cat'" in output


def run_stack(**members):
    X, y, _ = numeric("regression")
    return sources(quiet_stack(X, target=y, cache=".kstack").add_level(members).run())


def test_list_shows_each_member_and_prune_removes_only_what_it_is_asked_to():
    assert "There is no kstack cache" in kstack("cache", "list")[1]
    run_stack(ridge=Ridge(5), lasso=Lasso(), old_name=Lasso(0.1))
    run_stack(ridge=Ridge(), new_name=Lasso(0.1))
    lines = [line.split()[:2] for line in kstack("cache", "list")[1].splitlines()]
    assert ["ridge", "10"] in lines
    assert ["lasso", "5"] in lines

    assert kstack("cache", "prune")[0] == kstack("cache", "prune", "ridge", "--all")[0] == 2
    assert "Did you mean 'lasso'" in kstack("cache", "prune", "ridge", "laso")[1]
    assert "Would remove 20 fits" in kstack("cache", "prune", "--all", "--dry-run")[1]
    assert "Removed 0 fits" in kstack("cache", "prune", "lasso", "--outdated")[1]
    assert "Removed 5 fits" in kstack("cache", "prune", "--outdated")[1]
    assert "Removed 5 fits" in kstack("cache", "prune", "lasso", "old_name")[1]
    kept = run_stack(ridge=Ridge(), lasso=Lasso(), new_name=Lasso(0.1))
    assert kept == {"ridge": "cached", "lasso": "fitted", "new_name": "cached"}
    assert "Removed 15 fits" in kstack("cache", "prune", "--all")[1]
    assert "holds 0 fits" in kstack("cache", "list")[1]


def test_teammates_run_into_one_folder_inspect_it_and_blend_it():
    folder = ROOT / "data/diabetes"
    assert kstack("run", folder, "--team", "team", "--author", "ana", "--folds", 3)[0] == 0
    anas = min(Path("team").iterdir())
    code, output = kstack(
        "run",
        folder,
        "--team",
        "team",
        "--author",
        "bob",
        "--seed",
        1,
        "--folds",
        anas,
        "--cache",
        "bob",
    )
    assert (code, "ana/lightgbm" in output, "mixed folds" in output) == (0, True, False)
    output = kstack("run", folder, "--team", "team", "--author", "cy", "--seed", 2, "--folds", 2)[1]
    assert "mixed folds" in output

    code, output = kstack("inspect", "team")
    folds = {line.split()[1]: line.split()[-2:] for line in output.splitlines()[1:]}
    assert (code, folds) == (0, {"ana": ["A", "(3)"], "bob": ["A", "(3)"], "cy": ["B", "(2)"]})

    files = [file for file in Path("team").iterdir() if not file.name.startswith("cy")]
    code, output = kstack(
        "blend",
        *files,
        "--train",
        folder / "train.csv",
        "--target",
        "progression",
        "--out",
        "blend.csv",
    )
    assert (code, "folds" in output.split("level")[-1]) == (0, False)
    assert kstack("check", "blend.csv", "--sample", folder / "sample_submission.csv")[0] == 0

    anas.write_bytes(anas.read_bytes()[:99])
    code, output = kstack("inspect", "team")
    assert (code, "cut short" in output, "bob-forest" in output) == (1, True, True)


@needs_shared
@pytest.mark.parametrize("metric", ["auc", "f1"])
def test_blend_on_a_competitors_own_files(metric):
    folder = SHARED / "oof_mallorn"
    sample = folder / "sample_submission.csv"
    code, output = kstack(
        "blend",
        folder,
        "--train",
        folder / "train_log.csv",
        "--target",
        "target",
        "--metric",
        metric,
        "--sample",
        sample,
    )
    assert code == 0
    assert kstack("check", "submission.csv", "--sample", sample)[0] == 0
    scores = {
        words[0]: round(float(words[2]), 3)
        for words in map(str.split, output.splitlines())
        if words[1:2] == ["1"]
    }
    if metric == "auc":
        assert scores == {"lgbm": 0.904, "catboost": 0.882, "xgb": 0.866}
    else:
        assert 0.01 < pd.read_csv("submission.csv")["prediction"].mean() < 0.15
