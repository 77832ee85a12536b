"""kstack's own prediction files: promises 3, 4 and 5."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import RepeatedKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from kstack import Average, BestWeights, KstackError, Linear, Model
from tests.helpers import booster, numeric, quiet_stack, run_script, sources


def tables(task="binary", n=120):
    X, y, X_test = numeric("binary" if task == "several" else task, n)
    if task == "several":
        X = X.assign(z=(X["c"] + X["d"] > 0).astype(int))
    y = np.array(["no", "yes", "maybe"])[y] if task in ("binary", "multiclass") else y
    # Training and test ids overlap.
    return X.assign(id=np.arange(n) * 3, y=y), X_test.assign(id=range(30))


def stack_for(task="binary", shuffle=None, n=120, edit=None, **options):
    train, test = tables(task, n)
    if shuffle is not None:
        train, test = (table.sample(frac=1, random_state=shuffle) for table in (train, test))
    target = (["z", "y"] if shuffle else ["y", "z"]) if task == "several" else "y"
    return quiet_stack(
        edit(train) if edit else train, test, **{"target": target, "id": "id", **options}
    )


def exported(task="binary", model=None, folder="team", mode=None, author="ana", **options):
    model = model or (Ridge() if task == "regression" else LogisticRegression())
    stack = stack_for(task, author=author, **options).add_level({"m": model}).run(mode)
    return stack, stack.export(folder)[0]


def by_id(stack, name):
    dataset, member = stack.dataset, stack[name]
    halves = ((member.oof, dataset.ids), (member.test, dataset.test_ids))
    frames = [pd.DataFrame(values, ids, dataset.columns or None) for values, ids in halves]
    return pd.concat(frame.sort_index().sort_index(axis=1) for frame in frames)


def rewrite(path, rows=None, header=None, columns=None, to=None):
    table = pq.read_table(path)
    metadata = json.loads(table.schema.metadata[b"kstack"]) | (header or {})
    table = table if rows is None else table.take(rows)
    table = columns(table) if columns else table
    pq.write_table(table.replace_schema_metadata({"kstack": json.dumps(metadata)}), to or path)
    return to or path


def test_a_file_stands_alone_and_holds_no_seed_and_no_label():
    model = make_pipeline(ExtraTreesClassifier(5, random_state=987654))
    stack, path = exported("multiclass", model, seed=987654, cv=3)
    frame, header = pd.read_parquet(path), json.loads(pq.read_schema(path).metadata[b"kstack"])
    predictions = ["prediction_maybe", "prediction_no", "prediction_yes"]
    assert list(frame) == ["id", "part", "fold", *predictions, "split_0", "split_1", "split_2"]
    oof, test = frame[frame["part"] == "oof"], frame[frame["part"] == "test"]
    assert list(oof["id"]) == [str(k) for k in range(0, 360, 3)]
    assert_allclose(oof[predictions], stack["m"].oof, rtol=1e-6)
    assert_allclose(test[predictions], stack["m"].test, rtol=1e-6)
    for k, (train, valid) in enumerate(stack.folds):
        assert list(np.flatnonzero(frame[f"split_{k}"] == 1)) == list(train)
        assert (
            list(np.flatnonzero(frame[f"split_{k}"] == 2))
            == list(np.flatnonzero(frame["fold"] == k))
            == list(valid)
        )
    assert (header["format"], header["author"], header["metric"]) == (1, "ana", "logloss")
    assert header["estimator"]["parameters"]["steps"][0][1]["parameters"]["n_estimators"] == 5
    assert b"987654" not in path.read_bytes()
    pairs = tables("multiclass")[0].astype({"id": str}).sort_values("id")
    text = "".join(f"{value}\n" for value in (*pairs["id"], *pairs["y"]))
    assert header["labels_digest"] == hashlib.sha256(text.encode()).hexdigest()


SPLITS = {
    "k-fold": {},
    "repeats": {"cv": RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)},
    "groups": {"groups": np.arange(120) % 11},
    "forward": {"cv": TimeSeriesSplit(4)},
    "fold column": {"cv": np.arange(120) % 4 - 1},
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "several"])
def test_adopted_folds_give_the_teammates_own_numbers_in_any_row_order(task, split):
    theirs, path = exported(task, **SPLITS[split])
    model = Ridge() if task == "regression" else LogisticRegression()
    mine = stack_for(task, shuffle=1, seed=7, cv=path).add_predictions(path).add("own", model)
    mine.add_level([Average()]).run()
    for name in ("ana/m", "own"):
        assert_allclose(by_id(mine, name), by_id(theirs, "m"), atol=1e-5)
    assert mine["ana/m"].score == pytest.approx(theirs["m"].score, abs=1e-6)
    assert mine.final.caveats == ()
    assert sources(mine)["ana/m"] == "imported"


def test_adopted_forward_folds_keep_their_time_order():
    model = Model(booster("lightgbm", "regression", 40), early_stopping=3)
    theirs, path = exported("regression", model, cv=TimeSeriesSplit(3))
    mine = stack_for("regression", shuffle=1, cv=path).add_level({"m": model}).run()
    assert_allclose(by_id(mine, "m"), by_id(theirs, "m"), rtol=1e-4)
    assert set(mine.run("blending").dataset.ids[mine.folds[0][1]]) == set(range(324, 360, 3))


@given(
    mine=st.integers(0, 99),
    theirs=st.integers(0, 99),
    classes=st.permutations(["no", "yes", "maybe"]),
    mode=st.sampled_from(["stacking", "blending"]),
)
def test_any_shuffle_of_rows_or_classes_gives_the_same_stack(mine, theirs, classes, mode):
    if not Path("team").exists():
        exported("multiclass", n=200)
        exported("multiclass", LogisticRegression(C=0.01), n=200, author="bob", seed=1)
    files = sorted(Path("team").iterdir())

    def blend(files, shuffle):
        stack = stack_for("multiclass", shuffle, n=200, cv=files[0]).add_predictions(files)
        return stack.add_level({"w": BestWeights(), "l": Linear(1)}).run(
            mode, holdout=0.4 if mode == "blending" else None
        )

    rows = np.random.RandomState(theirs).permutation(230)
    shuffled = [
        rewrite(file, rows, {"columns": classes, "classes": classes}, to=Path(file.name))
        for file in files
    ]
    first, second = blend(files, None), blend(shuffled, mine)
    for name in ("w", "l"):
        assert_allclose(by_id(second, name), by_id(first, name), atol=1e-4)


def test_the_positive_class_is_matched_by_label():
    theirs, path = exported()

    def flip(table):
        return table.set_column(3, "prediction", pa.array(1 - table["prediction"].to_numpy()))

    rewrite(path, header={"classes": ["yes", "no"]}, columns=flip)
    assert_allclose(stack_for().add_predictions(path)["ana/m"].test, theirs["m"].test, atol=1e-6)


def test_awkward_ids_and_names_survive(tmp_path):
    ids = ["007", "7", "0013_01", "1e5", "9223372036854775809", *map(str, range(10, 125))]
    name, author = "../a[1]: b/c", "../../x"
    theirs = stack_for(edit=lambda t: t.assign(id=ids), author=author).add_level(
        {name: LogisticRegression()}
    )
    [path] = theirs.run().export("team")
    assert [file.relative_to(tmp_path) for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert path.parent == Path("team")
    mine = stack_for(edit=lambda t: t.assign(id=ids)[::-1]).add_predictions("team/*.parquet")
    assert_allclose(mine[f"{author}/{name}"].oof[::-1], theirs[name].oof, atol=1e-6)


def test_different_predictions_never_overwrite_each_other():
    paths = [exported(model=LogisticRegression(C=C))[1] for C in (1, 0.01, 1)]
    assert paths[0] == paths[2] != paths[1]
    names = sorted(stack_for().add_predictions("team").add_predictions("team"))
    assert names == ["ana/m", f"ana/m@{paths[1].stem[-8:]}"]


def test_other_folds_are_accepted_and_marked_all_the_way_up():
    exported(seed=1)
    stack = stack_for(seed=2).add_level({"own": LogisticRegression(C=0.01)}).add_predictions("team")
    stack.add_level({"two": Average()}).add_level({"three": Average()})
    notes = stack.add_level({"clean": Average()}, inputs=["own"]).run().leaderboard()["note"]
    assert set(notes.index[notes.str.contains("mixed folds")]) == {"ana/m", "two", "three"}
    [path] = stack.export("upper", models=["three"])
    assert stack_for(seed=2).add_predictions(path).final.caveats == ("mixed folds",)


def test_the_same_folds_under_other_numbers_are_not_mixed():
    exported(cv=np.arange(120) % 3)
    assert stack_for(cv=2 - np.arange(120) % 3).add_predictions("team")["ana/m"].caveats == ()


def test_blending_runs_line_up_unasked_and_a_stacking_file_can_join():
    exported(n=400, mode="blending", seed=1, shuffle=1)
    exported(model=LogisticRegression(C=0.01), n=400, author="bob")
    stack = stack_for(n=400, seed=2, shuffle=2).add_level([LinearSVC()]).add_predictions("team")
    with pytest.raises(KstackError, match=r"blending run: use run\(mode='blending', holdout=0.1\)"):
        stack.run()
    board = stack.add_level([BestWeights()]).run("blending").leaderboard()
    assert set(board["rows"]) == {40}
    assert (stack["ana/m"].caveats, stack["bob/m"].caveats) == ((), ("mixed folds",))


def test_a_row_reversed_copy_is_left_out(capsys):
    _, path = exported()
    rewrite(path, np.arange(150)[::-1], {"author": "bob"}, to="team/copy.parquet")
    assert list(stack_for().add_predictions("team")) == ["ana/m"]
    assert "copy.parquet: it is a duplicate of 'ana/m'" in capsys.readouterr().err


def test_a_folders_copies_of_live_members_and_its_upper_levels_are_skipped(capsys):
    stack, _ = exported()
    stack.add_level({"top": Linear()}).run().export("team", models=["top"])
    assert list(stack.add_predictions("team")) == ["m", "top"]
    fresh = stack_for().add_level({"renamed": LogisticRegression()}).add_predictions("team").run()
    assert list(fresh) == ["renamed"]
    output = capsys.readouterr().err
    assert "made on a higher level" in output
    assert "duplicate of 'm'" in output
    assert "duplicate of 'renamed'" in output


def test_a_cell_run_twice_keeps_the_levels_imports():
    exported()
    stack = stack_for().add_level({"own": LinearSVC()}).add_predictions("team")
    assert list(stack.add_level({"own": LinearSVC(C=2)})) == ["own", "ana/m"]
    assert [path.name.split("-")[1] for path in stack.run().export("mine")] == ["own"]


def test_the_files_own_score_is_never_trusted():
    theirs, path = exported()
    rewrite(path, header={"score": 0.999})
    assert stack_for().add_predictions(path)["ana/m"].score == pytest.approx(theirs["m"].score)


def test_a_file_that_lacks_rows_is_refused_unless_they_are_dropped_or_filled():
    _, path = exported("regression", edit=lambda t: t.drop([5, 9]))
    with pytest.raises(KstackError, match=r"2 of the 120 training rows \(ids 15, 27\)"):
        stack_for("regression").add_predictions(path)
    with pytest.raises(KstackError, match="no fold for them"):
        stack_for("regression", cv=path)
    for missing, rows in (("drop", 118), ("fill", 120)):
        stack = stack_for("regression").add_level([Ridge(9)]).add_predictions(path, missing=missing)
        assert stack.add_level([Linear()]).run().leaderboard().loc["linear", "rows"] == rows


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_byte(path):
    column = pq.read_metadata(path).row_group(0).column(3)
    data = bytearray(path.read_bytes())
    data[column.data_page_offset + column.total_compressed_size - 20] ^= 1
    path.write_bytes(data)


def with_infinity(table):
    return table.set_column(
        3, "prediction", pa.array([np.inf, *table["prediction"].to_pylist()[1:]])
    )


FAULTS = {
    "damaged or cut short": truncate,
    "checksum": flip_a_byte,
    "in format 2.*Upgrade kstack": lambda path: rewrite(path, header={"format": 2}),
    "no valid 'level'": lambda path: rewrite(path, header={"level": "one"}),
    "no column 'prediction'": lambda path: rewrite(path, columns=lambda t: t.drop(["prediction"])),
    r"repeats 1 training id \(0\)": lambda path: rewrite(path, [0, *range(150)]),
    "1 of the 30 test rows": lambda path: rewrite(path, list(range(149))),
    "no test predictions": lambda path: rewrite(path, list(range(120))),
    "1 infinite": lambda path: rewrite(path, columns=with_infinity),
    "other labels": lambda path: shutil.move(
        exported(edit=lambda t: t.assign(y=np.roll(t["y"], 1)), folder="x")[1], path
    ),
    "predicts 0, 1": lambda path: rewrite(path, header={"classes": ["0", "1"]}),
    "regression task": lambda path: shutil.move(exported("regression", folder="x")[1], path),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_file_is_named_with_its_fault(message):
    _, path = exported()
    FAULTS[message](path)
    with pytest.raises(KstackError, match=f"{path.name}.*{message}"):
        stack_for().add_predictions(path)


def test_all_the_bad_files_of_a_folder_are_listed_and_nothing_is_added():
    _, good = exported()
    for k, fault in enumerate(FAULTS.values()):
        fault(Path(shutil.copy(good, f"team/bad{k}.parquet")))
    stack = stack_for()
    with pytest.raises(KstackError, match=f"{len(FAULTS)} files cannot be imported") as caught:
        stack.add_predictions("team")
    assert all(f"bad{k}.parquet" in str(caught.value) for k in range(len(FAULTS)))
    assert list(stack) == []


TEAMMATE = """
import sys
from pathlib import Path
import pandas as pd
from sklearn.linear_model import LogisticRegression
from kstack import BestWeights, Model, Stack

seed, column = {seed}, "{column}"
train, test = (pd.read_csv(f"../{{name}}.csv") for name in ("train", "test"))
train, test = (table.sample(frac=1, random_state=seed) for table in (train, test))
cv = min(Path("../team").glob("*.parquet"), default=5)
stack = Stack(train, test, target="y", id="id", seed=seed, cv=cv, author=column, n_jobs=1)
stack.add_level({{"model": Model(LogisticRegression(), features=[column])}}).run().export("../team")
stack.add_predictions("../team").add_level([BestWeights()]).run().leaderboard().to_csv("board.csv")
stack.write_submission(sample="../sample.csv")
"""


def test_three_processes_with_their_own_folders_seeds_and_row_orders(monkeypatch, tmp_path):
    train, test = tables(n=600)
    for name, table in {"train": train, "test": test, "sample": test[["id"]].assign(y=0)}.items():
        table.to_csv(f"{name}.csv", index=False)
    for seed, column in enumerate("abc"):
        (tmp_path / column).mkdir()
        monkeypatch.chdir(tmp_path / column)
        done = run_script(TEAMMATE.format(seed=seed, column=column))
        assert done.returncode == 0, done.stderr
    board = pd.read_csv("board.csv", index_col="name").fillna("")
    assert set(board.index) == {"a/model", "b/model", "model", "bestweights"}
    assert not board["note"].str.contains("folds").any()

    alone = stack_for(n=600, cv=min(Path("../team").iterdir()))
    alone.add_level({column: Model(LogisticRegression(), features=[column]) for column in "abc"})
    assert board.loc["bestweights", "score"] == pytest.approx(
        alone.add_level([BestWeights()]).run().final.score, abs=1e-4
    )
    assert_allclose(pd.read_csv("submission.csv")["y"], alone.final.test, atol=1e-4)
