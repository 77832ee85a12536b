"""A fit is outdated by a change to a file or a variable that the user's code read for it."""

import functools
import glob
import json
import os
import shutil
import sqlite3
import tempfile
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import product
from os import environ
from os.path import isfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from catboost import Pool
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyarrow.parquet import read_table
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from kstack import KstackError, Model, load
from kstack.engine.cache import Cache
from kstack.engine.reads import ReadChecker
from kstack.engine.tracing import Trace
from tests.helpers import BOOSTERS, ROOT, booster, numeric, quiet_stack, run_script, sources

X, y, X_test = numeric("regression")


class Scaled(BaseEstimator):
    """Predicts its first column, times what ``read`` returned in its fit, plus ``shift``."""

    def __init__(self, read, shift=0.0):
        self.read, self.shift = read, shift

    def fit(self, X, y):
        self.scale_ = float(self.read())
        return self

    def predict(self, X):
        return np.asarray(X)[:, 0] * self.scale_ + self.shift


class ScaledLate(Scaled):
    def predict(self, X):
        return np.asarray(X)[:, 0] * float(self.read())


def stack_for(read, kind=Scaled, **options):
    options = {"target": y, "cache": "cache", "cv": 3, **options}
    return quiet_stack(X, X_test, **options).add_level({"m": kind(read)})


def from_text():
    return Path("scale.txt").read_text()


def from_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(np.loadtxt, "scale.txt").result()


def from_a_database():
    with closing(sqlite3.connect("scale.db")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def from_a_file_that_it_rewrites():
    Path("scale.txt").write_text(text := from_text())
    return text


@functools.lru_cache
def from_a_memoized_function():
    return from_text()


READERS = {
    "open": from_text,
    "an absolute path": lambda: Path("scale.txt").absolute().read_text(),
    "pandas": lambda: pd.read_csv("scale.txt", header=None).iloc[0, 0],
    "parquet": lambda: pd.read_parquet("scale.parquet").iloc[0, 0],
    "pyarrow": lambda: read_table("scale.parquet")["scale"][0].as_py(),
    "partitions": lambda: len(pd.read_parquet("parts")),
    "feather": lambda: pd.read_feather("scale.feather").iloc[0, 0],
    "a listing": lambda: len(list(Path("folder").glob("*.txt"))),
    "listdir": lambda: len(os.listdir("folder")),  # noqa: PTH208
    "a size": lambda: Path("size.txt").stat().st_size,
    "a thread": from_a_thread,
    "sqlite": from_a_database,
    "rewritten": from_a_file_that_it_rewrites,
    "lru_cache": from_a_memoized_function,
    "os.environ": lambda: os.environ["SCALE"],
    "os.getenv": lambda: os.getenv("SCALE"),
    "environ": lambda: environ.get("SCALE"),
    "all variables": lambda: dict(os.environ)["SCALE"],
    "a path in a variable": lambda: Path(os.environ["SCALE_FILE"]).read_text(),
}


@pytest.fixture
def set_scale(monkeypatch):
    def set_scale(scale):
        Path("scale.txt").write_text(str(scale))
        Path("size.txt").write_text("x" * scale)
        for folder in ("folder", "parts"):
            Path(folder).mkdir(exist_ok=True)
        table = pd.DataFrame({"scale": [scale]})
        table.to_parquet("scale.parquet")
        table.to_parquet(f"parts/{scale}.parquet")
        table.to_feather("scale.feather")
        Path("folder", f"{scale}.txt").touch()
        with closing(sqlite3.connect("scale.db")) as database:
            database.execute(f"PRAGMA user_version = {scale}")
        monkeypatch.setenv("SCALE", str(scale))
        monkeypatch.setenv("SCALE_FILE", "scale.txt")

    set_scale(1)
    return set_scale


@pytest.mark.parametrize(
    ("reader", "n_jobs"),
    [
        *((reader, 1) for reader in READERS),
        *((reader, 2) for reader in ("open", "lru_cache", "os.getenv", "environ", "all variables")),
    ],
)
def test_a_change_refits_the_member_that_read_it_and_no_other(reader, n_jobs, set_scale):
    def run():
        return stack_for(READERS[reader], n_jobs=n_jobs).add("other", Ridge()).run()

    assert_allclose(run()["m"].oof, X["a"])
    assert sources(run()) == {"m": "cached", "other": "cached"}
    set_scale(2)
    for source in ("fitted", "cached"):
        stack = run()
        assert sources(stack) == {"m": source, "other": "cached"}
        assert_allclose(stack["m"].oof, 2 * X["a"])


def test_the_run_names_what_changed(set_scale, capsys):
    stack = stack_for(from_text, verbose=True).add("n", Scaled(READERS["os.getenv"])).run()
    set_scale(2)
    stack.run()
    output = capsys.readouterr().out
    assert "Fitting 'm' again: the file 'scale.txt' changed." in output
    assert "Fitting 'n' again: the environment variable 'SCALE' changed." in output


def optional_scale():
    with suppress(FileNotFoundError):
        return from_text()
    return os.getenv("OPTIONAL_SCALE", "1")


def test_what_was_missing_counts_once_it_is_there(monkeypatch):
    stack = stack_for(optional_scale).run()
    monkeypatch.setenv("OPTIONAL_SCALE", "2")
    assert_allclose(stack.run()["m"].oof, 2 * X["a"])
    Path("scale.txt").write_text("3")
    assert_allclose(stack.run()["m"].oof, 3 * X["a"])


def test_later_folds_depend_on_what_the_first_one_read_and_held(set_scale):
    def reader():
        held = {}
        return lambda: held.get("scale") or held.setdefault("scale", from_text())

    stack_for(reader()).run()
    set_scale(2)
    assert_allclose(stack_for(reader()).run()["m"].oof, 2 * X["a"])


SHARED_CONFIG = """
    import json
    import numpy as np
    from sklearn.base import BaseEstimator
    from kstack import KstackError, Stack

    _CONFIG = None

    def config():
        global _CONFIG
        if _CONFIG is None:
            _CONFIG = json.load(open("config.json"))
        return _CONFIG

    def imported_config():
        import helper
        return helper.config()

    class Member(BaseEstimator):
        def __init__(self, read, shift):
            self.read, self.shift = read, shift
        def fit(self, X, y):
            self.value_ = self.read()["value"] + self.shift
            return self
        def predict(self, X):
            return np.full(len(X), float(self.value_))

    if __name__ == "__main__":
        X = np.arange(20.0)[:, None]
        stack = Stack(X, target=np.sqrt(X[:, 0]), cv=2, n_jobs=%d, verbose=False)
        shifts = {"fails": %r, "a": 10, "b": 20, "c": 30}
        stack.add_level({name: Member(%s, shift) for name, shift in shifts.items()})
        stack.add("apart", Member(lambda: {"value": 0}, 0))
        try:
            stack.run()
        except KstackError:
            pass
        print([(int(stack[name].oof.mean()), stack[name].source) for name in [*"abc", "apart"]])
"""


@pytest.mark.parametrize(
    ("n_jobs", "first_shift", "read"),
    [(1, 0, "config"), (1, None, "config"), (2, 0, "config"), (2, 0, "imported_config")],
)
def test_members_depend_on_a_config_that_another_one_loaded_for_them(n_jobs, first_shift, read):
    script = SHARED_CONFIG % (n_jobs, first_shift, read)
    Path("helper.py").write_text(textwrap.dedent(script))

    def run(value):
        Path("config.json").write_text(json.dumps({"value": value}))
        done = run_script(script, env={**os.environ, "PYTHONPATH": str(ROOT)})
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    run(1)
    assert run(2) == str([(12, "fitted"), (22, "fitted"), (32, "fitted"), (0, "cached")])


def save_a_start(library, shift):
    model = booster(library, "regression")
    if library == "catboost":
        model.set_params(verbose=0, allow_writing_files=False)
    model.fit(X, y + shift)
    getattr(model, "booster_", model).save_model("start.json")


def assert_as_a_plain_fit(member, estimator, fit_params):
    train, valid = member.folds.splits[0]
    fitted = clone(estimator).fit(X.iloc[train], y[train], **fit_params)
    assert_allclose(member.oof[valid], fitted.predict(X.iloc[valid]), rtol=1e-5)


@pytest.mark.parametrize(
    ("library", "path_type", "n_jobs"),
    [*product(BOOSTERS, [str], [1, 2]), ("lightgbm", Path, 1), ("catboost", Path, 1)],
)
def test_a_warm_start_follows_its_file(library, path_type, n_jobs):
    estimator = booster(library, "regression", random_state=0)
    start = {"xgb_model" if library == "xgboost" else "init_model": path_type("start.json")}
    stack = quiet_stack(X, target=y, cv=2, cache="cache", n_jobs=n_jobs)
    stack.add("m", Model(estimator, fit_params=start))
    for shift in (0, 50):
        save_a_start(library, shift)
        assert_as_a_plain_fit(stack.run()["m"], estimator, start)
        assert stack.run()["m"].source == "cached"


@pytest.mark.parametrize("step", [None, lambda X: X], ids=["library code", "own code"])
def test_a_file_in_a_parameter_counts_from_when_it_appears(step):
    estimator = booster("lightgbm", "regression", forcedbins_filename="bins.json", max_bin=5)
    stack = quiet_stack(X, target=y, cv=2, cache="cache")
    stack.add("m", make_pipeline(FunctionTransformer(step), estimator)).run()
    for bounds in ([-1.5, 1.5], [-1.0, 1.0]):
        Path("bins.json").write_text(json.dumps([{"feature": 0, "bin_upper_bound": bounds}]))
        assert_as_a_plain_fit(stack.run()["m"], estimator, {})


def test_catboosts_input_borders_count_and_its_output_does_not():
    estimator = booster("catboost", "regression", input_borders="borders.tsv", random_state=0)
    estimator.set_params(output_borders=str(Path("used.tsv").absolute()), train_dir="logs")
    stack = quiet_stack(X, target=y, cv=2, cache="cache").add("m", estimator)
    for n_borders in (1, 5):
        pool = Pool(X, y)
        pool.quantize(border_count=n_borders)
        pool.save_quantization_borders("borders.tsv")
        assert_as_a_plain_fit(stack.run()["m"], estimator, {})
        Path("used.tsv").write_text("")
        assert stack.run()["m"].source == "cached"


LISTINGS = {
    "glob": lambda: glob.glob("*.txt"),  # noqa: PTH207
    "root_dir": lambda: glob.glob("*.txt", root_dir=Path.cwd()),  # noqa: PTH207
    "recursive": lambda: glob.glob("**/*.txt", recursive=True),  # noqa: PTH207
    "Path.glob": lambda: list(Path().glob("*.txt")),
    "Path.rglob": lambda: list(Path().rglob("*.txt")),
    "iterdir": lambda: [path for path in Path().iterdir() if path.suffix == ".txt"],
}


@pytest.mark.parametrize("listing", LISTINGS.values(), ids=LISTINGS)
def test_a_listing_counts_even_if_the_fit_logs_to_that_folder(listing):
    def count_and_log():
        found = listing()
        with Path("fit.log").open("a") as log:
            log.write(".")
        return len(found)

    stack = stack_for(count_and_log)
    for n_files in (1, 2):
        Path(f"{n_files}.txt").touch()
        assert_allclose(stack.run()["m"].oof, n_files * X["a"])
        assert stack.run()["m"].source == "cached"


@pytest.mark.parametrize("name", [name for name in LISTINGS if name != "iterdir"])
def test_a_glob_depends_on_its_matches_alone(name):
    listing = LISTINGS[name]
    Path("1.txt").touch()
    stack = stack_for(lambda: len(listing()), ScaledLate).run(keep_models=True)
    stack.write_submission("submission.csv")
    assert_allclose(stack.predict(X_test), X_test["a"])
    assert stack.run(keep_models=True)["m"].source == "cached"
    Path("2.txt").touch()
    with pytest.raises(KstackError, match=r"the list of files '.*\*\.txt', which has changed"):
        stack.predict(X_test)


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_a_recursive_glob_follows_links_and_ends_at_a_loop():
    for folder in ("data [v1]", "elsewhere"):
        Path(folder).mkdir()
    Path("data [v1]/link").symlink_to("../elsewhere")
    with Trace() as trace:
        glob.glob("**/*.txt", root_dir="data [v1]", recursive=True)  # noqa: PTH207
    for name in "ab":
        Path("elsewhere", name).symlink_to(".")
    assert not ReadChecker().first_change(trace.reads)
    Path("elsewhere/new.txt").touch()
    assert ReadChecker().first_change(trace.reads)


def saves_and_loads():
    if not Path("scale.npy").exists():
        np.save("scale.npy", 1)
    return np.load("scale.npy")


def loads_or_saves():
    with suppress(FileNotFoundError):
        return np.load("scale.npy")
    np.save("scale.npy", 1)
    return 1


@pytest.mark.parametrize(
    ("read", "n_splits"), [(saves_and_loads, 1), (saves_and_loads, 2), (loads_or_saves, 2)]
)
def test_a_file_that_a_fit_made_counts_when_it_is_rebuilt(read, n_splits):
    halves = np.arange(60), np.arange(60, 120)
    stack = stack_for(read, cv=[halves, halves[::-1]][:n_splits]).run()
    assert stack.run()["m"].source == "cached"
    np.save("scale.npy", 2)
    assert_allclose(stack.run()["m"].oof[60:], 2 * X["a"][60:])


def test_a_database_counts_with_its_write_ahead_log():
    with closing(sqlite3.connect("scale.db", isolation_level=None)) as writer:
        writer.execute("PRAGMA journal_mode = WAL")
        for scale in (1, 2):
            writer.execute(f"PRAGMA user_version = {scale}")
            assert_allclose(stack_for(from_a_database).run()["m"].oof, scale * X["a"])
            assert stack_for(from_a_database).run()["m"].source == "cached"
    stack_for(from_a_database).run()
    assert stack_for(from_a_database).run()["m"].source == "cached"


CHECKS = {
    "os.path.exists": lambda: os.path.exists("flag"),  # noqa: PTH110
    "isfile": lambda: isfile("flag"),  # noqa: PTH113
    "os.access": lambda: os.access("flag", os.R_OK),
    "Path.exists": lambda: Path("flag").exists(),
    "Path.is_file": lambda: Path("flag").absolute().is_file(),
}


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_whether_a_file_exists_counts_and_its_content_does_not(check):
    stack = stack_for(lambda: 2 if check() else 1).run()
    Path("flag").touch()
    assert_allclose(stack.run()["m"].oof, 2 * X["a"])
    Path("flag").write_text("unread")
    assert stack.run()["m"].source == "cached"
    Path("flag").unlink()
    assert_allclose(stack.run()["m"].oof, X["a"])


def test_whether_a_folder_exists_counts():
    stack = stack_for(lambda: 2 if Path("extra").is_dir() else 1).run()
    Path("extra").mkdir()
    assert_allclose(stack.run()["m"].oof, 2 * X["a"])


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_traced_code_can_still_copy_links():
    Path("link").symlink_to("target")
    with Trace():
        shutil.copy2("link", "copy", follow_symlinks=False)
    assert Path("copy").readlink() == Path("target")


def test_a_copy_of_the_project_hits_until_its_own_file_is_edited(monkeypatch, tmp_path):
    def run():
        stack = stack_for(from_text).add("n", Scaled(READERS["an absolute path"]))
        return stack.run()

    Path("first").mkdir()
    monkeypatch.chdir("first")
    Path("scale.txt").write_text("1")
    run()
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "second"))
    assert set(sources(run()).values()) == {"cached"}
    Path("scale.txt").write_text("2")
    for name in "mn":
        assert_allclose(run()[name].oof, 2 * X["a"])


def keeps_a_log():
    log = Path("log.txt")
    if not log.exists():
        log.touch()
    log.write_text(log.read_text() + "x")
    return 1


def reads_back_a_checkpoint():
    with pa.OSFile("checkpoint", "wb") as file:  # Python does not see this write.
        file.write(os.urandom(8))
    return Path("checkpoint").exists() and len(Path("checkpoint").read_bytes())


def uses_a_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "a.npy"), os.getpid())
        assert list(Path(folder).glob("*.npy"))
        return np.load(next(Path(folder).iterdir())) * 0


def calls_libraries():
    warnings.formatwarning("This reads the source.", UserWarning, __file__, 1)
    pd.Timestamp(0, tz="Europe/Oslo")
    RandomForestRegressor(2, n_jobs=-1).fit(np.eye(3), range(3))
    os.environ["SET_BY_THE_FIT"] = os.urandom(4).hex()
    return len(os.environ.pop("SET_BY_THE_FIT") + os.getenv("OMP_NUM_THREADS", "")[:0])


@pytest.mark.parametrize(
    ("read", "n_jobs"),
    [
        (keeps_a_log, 1),
        *product([reads_back_a_checkpoint, uses_a_temporary_folder, calls_libraries], [1, 2]),
    ],
)
def test_a_fits_own_output_and_libraries_files_refit_nothing(read, n_jobs):
    assert stack_for(read, n_jobs=n_jobs).run()["m"].source == "fitted"
    assert stack_for(read).run()["m"].source == "cached"
    with Cache(Path("cache")) as cache:
        noted = {name for key in cache.last_run("m")["keys"] for name in cache.load(key).reads}
    assert noted <= {"isdir:checkpoint"}  # pyarrow asks that before it writes.


def test_a_study_begins_afresh_when_its_file_changes(set_scale):
    def tune():
        stack = stack_for(from_text, target=2 * X["a"].to_numpy())
        return stack.tune("m", n_trials=3, space=lambda t: {"shift": t.suggest_float("s", 1, 2)})

    first = tune()
    set_scale(2)
    second = tune()
    assert first.best_value == pytest.approx(np.sqrt(np.mean(X["a"] ** 2)))
    assert second.best_value == pytest.approx(0)
    assert tune().trials == second.trials


def test_kept_models_and_refits_follow_the_file(set_scale):
    stack = stack_for(from_text).add("m", Model(Scaled(from_text), refit=True))
    stack.run(keep_models=True)
    set_scale(2)
    assert_allclose(stack.predict(X_test), X_test["a"])  # Only the fit read it.
    assert_allclose(stack.run(keep_models=True).predict(X_test), 2 * X_test["a"])


def test_models_do_not_predict_with_another_file_than_they_were_fitted_with(set_scale, capsys):
    stack = stack_for(from_text, ScaledLate).run(keep_models=True)
    assert_allclose(stack.predict(X_test), X_test["a"])
    stack.save("saved")
    set_scale(2)
    with pytest.raises(KstackError, match=r"'m' reads the file 'scale\.txt', which has changed"):
        stack.predict(X_test)
    load("saved").predict(X_test)
    assert "'scale.txt', which has changed" in capsys.readouterr().err


def test_the_cache_holds_no_value_of_a_variable(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-secret")
    Path("hunter2-secret.txt").write_text("1")
    stack = stack_for(lambda: Path(os.environ["TOKEN"] + ".txt").absolute().read_text()).run()
    stack.tune("m", n_trials=2, space=lambda t: {"shift": t.suggest_float("s", 1, 2)})
    stored = b"".join(file.read_bytes() for file in Path("cache").rglob("*") if file.is_file())
    assert b"variable:TOKEN" in stored
    assert b"hunter2" not in stored
    Path("hunter2-secret.txt").write_text("2")
    assert stack.run()["m"].source == "fitted"


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
@pytest.mark.parametrize(
    "reads",
    [{"file:pipe": "0:0"}, {"file:a\0b": "0:0"}, {"variable:\0": "0"}, {"other:": ""}, ["file:a"]],
    ids=json.dumps,
)
def test_odd_reads_in_a_copied_cache_are_a_miss(reads, set_scale):
    os.mkfifo("pipe")  # Opening it would wait for ever.
    stack_for(from_text, cache="theirs").run()
    with Cache(Path("theirs")) as cache:
        for key in cache.last_run("m")["keys"]:
            cache.save(key, replace(cache.load(key), reads=reads), "m")
    assert stack_for(from_text, cache=["mine", "theirs"]).run()["m"].source == "fitted"


contents = st.dictionaries(st.sampled_from("abc"), st.binary(max_size=2))


@given(before=contents, after=contents, names=st.sets(st.sampled_from("abc")))
def test_reads_change_exactly_when_a_file_that_was_opened_does(before, after, names):
    def write(files):
        for name in "abc":
            Path(name).unlink(missing_ok=True)
        for name, content in files.items():
            Path(name).write_bytes(content)
            os.utime(name, (0, 0))

    write(before)
    with Trace() as trace:
        for name in names:
            with suppress(FileNotFoundError):
                Path(name).read_bytes()
    write(after)
    changed = any(before.get(name) != after.get(name) for name in names)
    assert bool(ReadChecker().first_change(trace.reads)) == changed
