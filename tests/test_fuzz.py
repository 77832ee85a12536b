"""Whatever a prediction file or a cache holds, only a `KstackError` or a cache miss comes out."""

import json
import shutil
import sqlite3
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge

from kstack import Average, KstackError, Model
from kstack.cli import main
from tests.helpers import booster, numeric, quiet_stack

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")

TASKS = ["binary", "multiclass", "regression"]
WORDS = ["", "0", "1", "2", "oof", "test", "\ud800", "\0", "<f4", "<f8", *TASKS]
WORDS += ["probability", "margin", "rank", "label", "value"]
NUMBERS = [0, 1, -1, 2, 0.5, 20, 1e30, -1e300, 2**63, 10**400, np.nan, np.inf]
JSON = st.recursive(
    st.sampled_from([None, True, *WORDS, *NUMBERS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=4,
)
PLACE = st.integers(0, 2**16)
BYTE_EDITS = st.lists(st.tuples(PLACE, st.integers(0, 3), st.binary(max_size=3)), max_size=4)
TYPES = [pa.string(), pa.binary(), pa.int8(), pa.uint64(), pa.float32(), pa.bool_(), pa.date32()]
CELLS = [None, 0, 1, 3, -1, 1e30, -1e300, np.nan, np.inf, "", "x", "test", "7", b"\xff", [1]]


def stack_for(task, **options):
    X, y, X_test = numeric(task, 60)
    train, test = X.assign(id=range(60), y=y), X_test.assign(id=range(30))
    return quiet_stack(train, test, **{"target": "y", "id": "id", "cv": 2, **options})


def run(cache):
    trees = Model(booster("lightgbm", rounds=3), early_stopping=1, refit=True)
    stack = stack_for("binary", cache=cache).add_level({"m": LogisticRegression(), "t": trees})
    return stack.add_level({"top": Average()}).run()


def make_originals(folder):
    for task in TASKS:
        model = Ridge() if task == "regression" else LogisticRegression()
        stack = stack_for(task).add_level({"m": model}).run()
        stack.export(folder)[0].rename(folder / f"{task}.parquet")
        oof = stack["m"].oof
        pd.DataFrame(oof).assign(id=range(60), fold=[0, 1] * 30).to_csv(folder / f"{task}.csv")
        np.savetxt(folder / f"{task}.txt", oof)
        np.save(folder / f"{task}.npy", oof)
        np.savez_compressed(folder / f"{task}.npz", oof=oof, test=stack["m"].test)
        pd.DataFrame(oof).to_csv(folder / f"{task}.csv.zip")
        pd.DataFrame(oof).to_csv(folder / f"{task}.csv.xz")
        pd.DataFrame(oof).add_prefix("p").assign(id=range(60)).to_parquet(folder / f"{task}.pq")
        np.save(folder / f"{task}-half.npy", stack["m"].test)
    np.save(folder / "final.npy", run(folder / "cache").final.test)
    return folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return make_originals(tmp_path_factory.mktemp("originals"))


def kstack(*arguments):
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code in (0, 1)


def edited(content, edits):
    content = bytearray(content)
    for place, length, new in edits:
        place %= len(content) + 1
        content[place : place + length] = new
    return bytes(content)


def mutated(draw, value):
    """A JSON value with one part of it replaced or removed."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 9)) == 9:
        return draw(JSON)
    value = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 4)) == 4:
        del value[key]
    else:
        value[key] = mutated(draw, value[key])
    return value


def mutated_table(draw, table):
    k = draw(PLACE) % table.num_columns
    name, values = table.column_names[k], table.column(k).to_pylist()
    how = draw(st.sampled_from(["cell", "fill", "cast", "rows", "drop", "copy", "rename"]))
    if how == "rows":
        return table.take(np.arange(table.num_rows)[draw(st.slices(table.num_rows))])
    if how == "drop":
        return table.remove_column(k)
    if how in ("copy", "rename"):
        other = draw(st.sampled_from([*table.column_names, "split_", "prediction"]))
        rest = table if how == "copy" else table.remove_column(k)
        return rest.append_column(other, table.column(k))
    if how == "fill":
        values = [draw(st.sampled_from(CELLS))] * len(values)
    elif how == "cell" and values:
        values[draw(PLACE) % len(values)] = draw(st.sampled_from(CELLS))
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(values)
        column = column.cast(draw(st.sampled_from(TYPES)), safe=False) if how == "cast" else column
        table = table.set_column(k, name, column)
    return table


def use_file(path, task, check=True, **options):
    kstack("inspect", path)
    with suppress(KstackError):
        stack_for(task, cv=Path(path))
    with suppress(KstackError):
        stack = stack_for(task).add_predictions(path, check=check, **options)
        stack.add_level([Average()]).run().leaderboard()
        stack.export("again", models=list(stack)[:1])
        assert np.isfinite(stack.final.test).all()


@given(
    task=st.sampled_from(TASKS),
    ending=st.sampled_from(["parquet", "pq", "csv", "txt", "npy", "npz", "csv.zip", "csv.xz"]),
    edits=BYTE_EDITS,
)
def test_changed_bytes_in_a_prediction_file(originals, task, ending, edits):
    Path(f"oof.{ending}").write_bytes(edited((originals / f"{task}.{ending}").read_bytes(), edits))
    use_file(f"oof.{ending}", task, test=originals / f"{task}-half.npy")


@given(task=st.sampled_from(TASKS), check=st.booleans(), data=st.data())
def test_valid_parquet_with_changed_metadata_or_columns(originals, task, check, data):
    table = pq.read_table(originals / f"{task}.parquet")
    header = json.loads(table.schema.metadata[b"kstack"])
    for in_header in data.draw(st.lists(st.booleans(), min_size=1, max_size=3)):
        if in_header:
            header = mutated(data.draw, header)
        else:
            table = mutated_table(data.draw, table)
    foreign = data.draw(st.integers(0, 4)) == 4
    metadata = None if foreign else {"kstack": json.dumps(header)}
    pq.write_table(table.replace_schema_metadata(metadata), "oof.parquet")
    use_file("oof.parquet", task, check)


def test_lists_in_the_cells_of_someone_elses_file():
    pd.DataFrame({"id": range(60), "p": [[0.5, 0.5]] * 60}).to_parquet("oof.parquet")
    with pytest.raises(KstackError, match="need a column of numbers"):
        stack_for("binary").add_predictions("oof.parquet")


def copy_cache(originals):
    for name in ("cache", "mine"):
        shutil.rmtree(name, ignore_errors=True)
    shutil.copytree(originals / "cache", "cache")


def use_cache(borrowed):
    """The test predictions of a run on the cache, if there is no error."""
    kstack("cache", "list", "--cache", "cache")
    kstack("cache", "prune", "m", "--dry-run", "--cache", "cache")
    test = None
    with suppress(KstackError):
        stack = run(["mine", "cache"] if borrowed else "cache")
        stack.leaderboard()
        test = stack.final.test
    kstack("cache", "prune", "--all", "--cache", "cache")
    return test


@settings(max_examples=15)
@given(borrowed=st.booleans(), data=st.data())
def test_a_changed_entry_with_a_valid_checksum(originals, borrowed, data):
    copy_cache(originals)
    with closing(sqlite3.connect("cache/cache.db")) as database, database:
        rows = database.execute("SELECT key, value FROM Cache WHERE key != 'format'").fetchall()
        key, value = rows[data.draw(PLACE) % len(rows)]
        text, _, payload = value[32:].partition(b"\n")
        if data.draw(st.integers(0, 3)) == 3:
            body = edited(value[32:], data.draw(BYTE_EDITS))
        else:
            body = json.dumps(mutated(data.draw, json.loads(text))).encode() + b"\n" + payload
        value = sha256(key.encode() + body).digest() + body
        database.execute("UPDATE Cache SET value = ? WHERE key = ?", (value, key))
    use_cache(borrowed)


@settings(max_examples=15)
@given(borrowed=st.booleans(), seed=PLACE, n_bytes=st.sampled_from([3, 30, 300]))
def test_changed_bytes_in_the_database_never_change_a_number(originals, borrowed, seed, n_bytes):
    copy_cache(originals)
    with closing(sqlite3.connect("cache/cache.db")) as database, database:
        database.execute("DELETE FROM Cache WHERE key = 'format'")  # It might become a later one.
    rng, content = np.random.RandomState(seed), np.fromfile("cache/cache.db", np.uint8)
    content[rng.choice(np.flatnonzero(content), n_bytes)] = rng.randint(0, 256, n_bytes)
    content.tofile("cache/cache.db")
    test = use_cache(borrowed)
    if borrowed or test is not None:
        assert_array_equal(test, np.load(originals / "final.npy"))
