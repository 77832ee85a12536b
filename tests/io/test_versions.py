"""Several exports of one member, and what travels with an export."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression, Ridge

from kstack import Average, KstackError, presets
from kstack.presets import unattended
from tests.helpers import quiet_stack
from tests.io.test_teams import exported, rewrite, stack_for, tables


def meanings(*sources):
    """The first test prediction of each imported name."""
    stack = stack_for("regression")
    for source in sources:
        stack.add_predictions(source)
    return {name: pytest.approx(stack[name].test[0]) for name in stack}


def export_ridge(alpha, **options):
    stack, path = exported("regression", Ridge(alpha), **options)
    return path, stack["m"].test[0]


def test_a_name_means_the_same_predictions_whatever_is_exported_later():
    expected, paths = {}, []
    for alpha in (1, 10, 100, 30):
        path, prediction = export_ridge(alpha)
        expected[f"ana/m@{path.stem[-8:]}" if paths else "ana/m"] = prediction
        paths.append(path)
        assert meanings("team") == expected
    export_ridge(1), export_ridge(100)  # A script is run again.
    assert meanings("team") == meanings(paths[::-1]) == meanings(*paths[::-1]) == expected

    Path("copy").mkdir()
    for number, path in enumerate(paths[::-1]):
        shutil.copyfile(path, f"copy/{number}.parquet")
    assert meanings("copy") == expected
    paths[0].unlink()
    del expected["ana/m"]
    assert meanings("team") == expected


def test_the_only_imported_version_answers_to_its_plain_name():
    export_ridge(1)
    path, prediction = export_ridge(100)
    stack = stack_for("regression").add_predictions(path)
    assert stack["ana/m"].test[0] == pytest.approx(prediction)
    assert stack.write_submission(model="ana/m")["y"][0] == pytest.approx(prediction)


def test_other_peoples_files_of_one_name_do_not_take_each_others():
    seen = {}
    for folder, alpha in (("c", 1), ("b", 100), ("a", 300)):
        member = stack_for("regression").add_level([Ridge(alpha)]).run().final
        Path(folder).mkdir()
        np.savez(f"{folder}/x.npz", oof=member.oof, test=member.test)
        for name, prediction in meanings("*/x.npz").items():
            assert prediction == seen.setdefault(name, prediction.expected)


ON_RELEASE = """
import pandas as pd
from sklearn.linear_model import Ridge
from kstack import Stack

def stack(**options):
    options |= {"target": "y", "id": "id", "cache": None, "verbose": False}
    return Stack("train.parquet", "test.parquet", **options)

print(sorted(stack().add_predictions("new")))
for folder, alpha in (("one", 1), ("two", 1), ("two", 100)):
    stack(author="ana", n_jobs=1).add_level({"m": Ridge(alpha)}).run().export(folder)
"""


def test_files_go_to_and_from_the_release(release, capsys):
    for table, name in zip(tables("regression"), ("train", "test"), strict=True):
        table.to_parquet(f"{name}.parquet")
    first = export_ridge(1, folder="new")[1]
    tuned = stack_for("regression", author="ana").add_level({"m": Ridge(1e4)})
    tuned.tune("m", n_trials=4)
    tuned.run().export("new")
    assert release.run(ON_RELEASE) == "['ana/m', 'ana/m_2']\n"

    export_ridge(1, folder="one"), export_ridge(10, folder="one")
    assert len(list(Path("one").iterdir())) == 2
    assert meanings("one")["ana/m"] == first
    # The release does not record which version came first, so neither gets the plain name.
    assert set(meanings("two")) == {f"ana/m@{file.stem[-8:]}" for file in Path("two").iterdir()}
    assert "none is known to be the first" in capsys.readouterr().err


def test_the_tuned_mark_travels_to_what_is_built_on_it():
    theirs = stack_for("regression", author="ana").add_level({"m": Ridge(1e4), "plain": Ridge(50)})
    theirs.tune("m", n_trials=4)
    theirs.add_level({"top": Average()}).run().export("team")
    [top] = theirs.export("upper", models=["top"])
    mine = stack_for("regression").add_predictions("team").add_level({"both": Average()})
    mine.add_level({"clean": Average()}, inputs=["ana/plain"]).run().export("on", models=["ana/m"])
    notes = mine.leaderboard()["note"]
    assert set(notes.index[notes.str.contains("tuned:")]) == {"ana/m"}
    assert set(notes.index[notes.str.contains("built on tuned")]) == {"both"}
    for source, note in ((top, "built on tuned"), ("on", "tuned:")):
        assert note in stack_for("regression").add_predictions(source).leaderboard()["note"].iloc[0]


@pytest.fixture
def run_team(monkeypatch):
    """Does what `kstack run --team` does, with some of the recipe, and returns the imports."""
    whole, team = presets.base_level, Path("team").absolute()
    team.mkdir()

    def run(members=("forest",), leak=False, **options):
        def edit(table):
            return table.assign(leak=table.get("y", 10) + table["c"]) if leak else table

        monkeypatch.setattr(
            presets, "base_level", lambda stack, **_: {name: whole(stack)[name] for name in members}
        )
        train, test = map(edit, tables("regression"))
        stack = quiet_stack(train, test, target="y", id="id", cv=2, **options)
        own = unattended.run_recipe(stack, "stacking", None, team, None)
        stack.export(team)
        return {name.partition("@")[0] for name in stack if "/" in name and name not in own}

    return run


def test_a_team_run_leaves_out_your_earlier_runs(run_team, capsys):
    run_team(author="ana", seed=1)
    run_team(("forest", "linear"), leak=True, author="me")
    for path in Path("team").glob("me-forest*"):  # As the release writes it.
        rewrite(path, header=dict.fromkeys(["exported", "place", "features"]))
    assert run_team(author="me") == {"ana/forest"}
    assert "Leaving out 2 superseded files of your own" in capsys.readouterr().err
    assert run_team(author="me", seed=3) == {"ana/forest"}


def test_a_team_run_keeps_the_latest_of_what_your_own_scripts_export(run_team):
    predictions = [export_ridge(alpha, author="me")[1] for alpha in (1, 100, 1)]
    stack_for("regression", author="me").add_level({"forest": Ridge(300)}).run().export("team")
    for number, path in enumerate(sorted(Path("team").iterdir())):
        os.utime(path, (number, number))
    assert run_team(author="me") == {"me/m", "me/forest"}
    stack = stack_for("regression", author="me")
    unattended.run_recipe(stack, "stacking", None, Path("team"), None)
    assert stack["me/m"].test[0] == pytest.approx(predictions[-1])


def test_teammates_with_one_login_name_get_each_others_runs(run_team, monkeypatch, capsys):
    monkeypatch.setenv("LOGNAME", "root")
    run_team(seed=1)
    run_team(("linear",), seed=1, leak=True)
    Path("other").mkdir()
    monkeypatch.chdir("other")
    # The run on other features might as well be one's own, from an earlier container.
    assert run_team(seed=2) == {"root/forest"}
    assert "choose another name with --author" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["frame", "text", "array", "sparse"])
def test_an_export_without_ids_is_refused_against_a_reordered_test(form):
    train, test = (table.drop(columns="id") for table in tables("regression"))
    y = train.pop("y")
    convert = {
        "frame": lambda table: table,
        "text": lambda table: (table > 0).astype(str).replace({"True": "up"}),
        "array": pd.DataFrame.to_numpy,
        "sparse": lambda table: csr_matrix(table.to_numpy()),
    }[form]

    def stack(test):
        return quiet_stack(convert(train), convert(test), target=y)

    theirs = stack(test).add_level([Ridge()]).run()
    theirs.export("team")
    assert_allclose(stack(test).add_predictions("team").final.test, theirs.final.test, rtol=1e-6)
    for other in (test.sort_values("a"), test.iloc[[1, 0, *range(2, 30)]]):
        with pytest.raises(KstackError, match=r"test rows in another order.*id="):
            stack(other).add_predictions("team")


def test_an_export_without_ids_suits_a_teammate_with_other_features():
    train, test = (table.drop(columns="id") for table in tables("regression"))
    quiet_stack(train, test, target="y").add_level([Ridge()]).run().export("team")
    train, test = (
        table.assign(a=table["a"] ** 2, e=1).astype({"b": "float32"}) for table in (train, test)
    )
    assert len(list(quiet_stack(train, test, target="y").add_predictions("team"))) == 1
    with pytest.raises(KstackError, match="another order"):
        quiet_stack(train, test[::-1], target="y").add_predictions("team")


def test_a_file_with_no_digests_of_its_test_rows_is_checked_against_the_features():
    rng = np.random.RandomState(0)
    X = pd.DataFrame(rng.randn(600, 2), columns=["a", "b"])
    y = X["a"].to_numpy()[:400] + rng.randn(400) > 0
    theirs = quiet_stack(X[:400], X[400:], target=y).add_level([LogisticRegression()]).run()
    [path] = theirs.export("team")
    rewrite(path, header={"test_columns": None, "test_ids": None})
    quiet_stack(X[:400], X[400:], target=y).add_predictions(path)
    with pytest.raises(KstackError, match="rows are probably in another order"):
        quiet_stack(X[:400], X[400:].sort_values("a"), target=y).add_predictions(path)
