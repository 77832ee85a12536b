"""Promise 2 when things go wrong: a damaged database, a full disk, a crowd and a kill."""

import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import Ridge

from kstack import KstackError
from kstack.engine.cache import ReadOnlyStore, Store
from tests.helpers import numeric, quiet_stack, run_script, sources

X, y, X_test = numeric("regression")
#: With this many test rows, each fit has a file of its own.
LARGE = pd.concat([X_test] * 200)
DATABASE = Path("cache/cache.db")


def run(cache, test=LARGE, n_members=1):
    stack = quiet_stack(X, test, target=y, cache=cache)
    return stack.add_level({f"m{k}": Ridge(k) for k in range(n_members)}).run()


def overwrite(start, stop):
    content = bytearray(DATABASE.read_bytes())
    content[start:stop] = b"\xa5" * len(content[start:stop])
    DATABASE.write_bytes(content)


def damage_the_table():
    with closing(sqlite3.connect(DATABASE)) as database:
        [page] = database.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'Cache'"
        ).fetchone()
    overwrite((page - 1) * 4096, page * 4096)


DAMAGE = {
    "cut short": lambda: DATABASE.write_bytes(DATABASE.read_bytes()[:10_000]),
    "emptied": lambda: DATABASE.write_bytes(b""),
    "garbage": lambda: overwrite(0, None),
    "one page": damage_the_table,
    "deleted": DATABASE.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_database_says_how_to_keep_its_fits_and_that_works(damage, capsys):
    expected = run("cache")["m0"].test
    DAMAGE[damage]()
    with pytest.raises(KstackError, match=r"is damaged.*cache=\['.*cache', 'old'\]"):
        run("cache")
    Path("cache").rename("old")
    for cache in (["cache", "old"], "cache"):
        member = run(cache)["m0"]
        assert member.source == "cached"
        assert_array_equal(member.test, expected)
    assert capsys.readouterr().err.count("old is damaged") == 1


@pytest.mark.parametrize("damage", ["end", "middle"])
def test_small_values_outlive_damage_elsewhere_in_the_database(damage):
    values = {f"k{k}": bytes([k]) * 3000 for k in range(60)}
    with closing(Store(Path("cache"))) as store:
        for key, value in values.items():
            store.set(key, value)
    if damage == "end":
        DATABASE.write_bytes(DATABASE.read_bytes()[: -3 * 4096])
    else:
        overwrite(30 * 4096, 33 * 4096)
    with closing(ReadOnlyStore(Path("cache"))) as store:
        found = [store.get(key) == value for key, value in values.items()]
    assert sum(found) == 57  # Each value takes a page.


@contextmanager
def no_file_larger_than(size):
    resource = pytest.importorskip("resource")
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", [0, 20_000, 40_000, 150_000, 400_000])
@pytest.mark.parametrize("test", [X_test, pd.concat([LARGE] * 10)], ids=["rows", "files"])
def test_a_full_disk_stops_a_run_and_keeps_what_was_finished(size, test):
    run("cache", test)
    files = set(Path("cache").glob("*.val"))
    with pytest.raises(KstackError, match="Free some space"), no_file_larger_than(size):
        run("cache", test, 12)
    assert set(Path("cache").glob("*.val")) == files
    stack = run("cache", test, 12 if test is X_test else 1)
    assert sources(stack)["m0"] == "cached"
    assert_array_equal(stack["m0"].test, run(None, test)["m0"].test)


def test_a_full_disk_leaves_the_earlier_export_and_submission_whole(tmp_path):
    def contents():
        return {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    stack = run(None)
    writes = [
        lambda: stack.export("team"),
        *(lambda n=n: stack.write_submission(n) for n in ("s.csv", "s.csv.gz", "s.parquet")),
    ]
    for write in writes:
        write()
        before = contents()
        with (
            pytest.raises(KstackError, match=r"Cannot write.*too large"),
            no_file_larger_than(2000),
        ):
            write()
        assert contents() == before


def test_four_processes_start_on_one_fresh_cache_at_once():
    done = run_script("""
        import multiprocessing
        from contextlib import closing
        from pathlib import Path

        def work(number, barrier):
            from kstack.engine.cache import Store

            for folder in range(10):
                barrier.wait(60)
                with closing(Store(Path(str(folder)))) as store:
                    for key in ("shared", f"own{number}"):
                        store.set(key, key.encode() * 10_000)
                        assert store.get(key) == key.encode() * 10_000

        if __name__ == "__main__":
            barrier = multiprocessing.Barrier(4)
            crowd = [multiprocessing.Process(target=work, args=(k, barrier)) for k in range(4)]
            for step in ("start", "join"):
                for process in crowd:
                    getattr(process, step)()
    """)
    assert done.stderr == ""
    for folder in map(Path, "0123456789"):
        with closing(Store(folder)) as store:
            assert len(store.keys("")) == len(list(folder.glob("*.val"))) == 5


@pytest.mark.parametrize("how", ["team", "team/*", "team/**", "team/**/*.parquet", "rglob"])
def test_what_a_killed_writer_left_is_never_taken_for_a_file(how, capsys):
    [path] = run(None, X_test).export("team")
    Path("team/.writing-abc").mkdir()
    Path("team/.writing-abc", path.name).write_bytes(path.read_bytes()[:500])
    source = list(Path("team").rglob("*.parquet")) if how == "rglob" else how
    assert len(quiet_stack(X, X_test, target=y).add_predictions(source).leaderboard()) == 1
    assert not capsys.readouterr().err
