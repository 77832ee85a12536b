"""Promise 5: a cache folder from someone else runs no code and reaches nothing outside itself."""

import pickle
import sqlite3
from contextlib import closing
from pathlib import Path

import diskcache
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from kstack import KstackError
from kstack.engine.cache import Cache, DamagedError, Store
from tests.helpers import fit_one, numeric, quiet_stack, sources

X, y, _ = numeric("regression")


def run():
    return fit_one(Ridge(), X, y, cache="cache")


def sql(statement, *values):
    with closing(sqlite3.connect("cache/cache.db")) as database, database:
        return database.execute(statement, values).fetchall()


def prune_all():
    with Cache(Path("cache")) as cache:
        return cache.prune((), outdated=False, dry_run=False)


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("tripped"),)


def test_nothing_is_stored_as_a_pickle():
    run()
    assert set(sql("SELECT raw, typeof(key), mode FROM Cache")) == {
        (1, "text", diskcache.core.MODE_RAW)
    }


def test_pickled_values_and_keys_are_never_loaded():
    run()
    payload = pickle.dumps(Tripwire())
    sql("UPDATE Cache SET mode = 4, value = ? WHERE key != 'format'", payload)
    sql("INSERT INTO Cache (key, raw, mode, value) VALUES (?, 0, 4, ?)", payload, payload)
    assert run().source == "fitted"
    assert len(prune_all()) == 5
    assert not Path("tripped").exists()
    list(diskcache.Cache("cache"))  # The folder really is armed.
    assert Path("tripped").exists()


@pytest.mark.parametrize("name", ["../outside", "absolute", "0" * 32 + ".val"])
@pytest.mark.parametrize("act", [run, prune_all])
def test_file_names_cannot_lead_out_of_the_folder(name, act):
    run()
    outside = Path("outside").absolute()
    outside.write_text("mine")
    Path("cache", "0" * 32 + ".val").symlink_to(outside)
    name = str(outside) if name == "absolute" else name
    sql("UPDATE Cache SET mode = 2, filename = ? WHERE key LIKE 'fit/%'", name)
    act()
    assert outside.read_text() == "mine"


@pytest.mark.parametrize("setting", ["_directory", "disk_other", "sqlite_temp_store_directory"])
def test_unknown_settings_are_refused(setting, tmp_path):
    run()
    sql("INSERT INTO Settings VALUES (?, '.')", setting)
    with pytest.raises(KstackError, match="is damaged"):
        run()
    assert [file.name for file in tmp_path.iterdir()] == ["cache"]


def test_nothing_is_evicted_even_if_the_folder_asks_for_it():
    diskcache.Cache("cache", size_limit=1000, cull_limit=100).close()
    store = Store(Path("cache"))
    for k in range(30):
        store.set(f"k{k}", bytes(50_000))
    assert len(store.keys("k")) == 30
    store.close()


def test_a_later_format_and_a_broken_database_are_explained():
    run()
    sql("UPDATE Cache SET value = ? WHERE key = 'format'", b"2")
    with pytest.raises(KstackError, match=r"format '2'.*Upgrade kstack"):
        run()
    Path("cache/cache.db").write_bytes(b"not a database" * 100)
    with pytest.raises(KstackError, match=r"is damaged.*Move it aside"):
        run()


def test_a_cache_that_cannot_be_made_is_explained():
    Path("cache").write_text("a file")
    with pytest.raises(KstackError, match="Cannot use the cache"):
        run()


@given(position=st.integers(0, 10**6), flip=st.integers(1, 255))
def test_any_changed_byte_is_noticed(position, flip):
    run()
    [(key, value)] = sql("SELECT key, value FROM Cache WHERE key LIKE 'fit/%' LIMIT 1")
    changed = bytearray(value)
    changed[position % len(value)] ^= flip
    sql("UPDATE Cache SET value = ? WHERE key = ?", bytes(changed), key)
    with Cache(Path("cache")) as cache, pytest.raises(DamagedError):
        cache.load(key.removeprefix("fit/"))


def test_a_run_carries_on_from_another_folder_and_leaves_it_untouched():
    def run_with(cache, *members):
        stack = quiet_stack(X, np.tile(X, (50, 1)), target=y, cache=cache)
        return sources(stack.add_level(members).run())

    def contents():
        files = [Path("old"), *Path("old").iterdir()]
        return {
            file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in files
        }

    run_with("old", Ridge())
    Path("old").chmod(0o555)
    before = contents()
    assert run_with(["new", "old"], Ridge(), Ridge(2)) == {"ridge": "cached", "ridge_2": "fitted"}
    assert contents() == before
    assert set(run_with("new", Ridge(), Ridge(2)).values()) == {"cached"}
    with pytest.raises(KstackError, match=r"no kstack cache in .*odl"):
        run_with(["new", "odl"], Ridge())


def test_a_doctored_folder_that_is_only_read_is_passed_over(capsys):
    run()
    sql("UPDATE Cache SET mode = 4, value = ? WHERE key != 'format'", pickle.dumps(Tripwire()))
    assert fit_one(Ridge(), X, y, cache=["mine", "cache"]).source == "fitted"
    assert "5 damaged fits" in capsys.readouterr().err
    assert not Path("tripped").exists()
