"""Importing a folder of prediction files, against a plain pandas loop that joins them by id.

    python benchmarks/teams.py [--files 150] [--rows 600000] [--test-rows 250000]

Five authors write the files, each with a row order and folds of their own. Each timing is made
in a fresh process. docs/benchmarks.md has the figures.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from kstack import Stack


def make_stack(options, order=None, **more):
    rng, total = np.random.default_rng(0), options.rows + options.test_rows
    signal = rng.standard_normal(total, np.float32)
    table = pd.DataFrame(
        {"id": range(total), "signal": signal, "y": rng.random(total) < expit(signal)}
    )
    train, test = table[: options.rows], table[options.rows :]
    if order is not None:
        train, test = (part.sample(frac=1, random_state=order) for part in (train, test))
    return Stack(train, test, target="y", id="id", cache=None, verbose=False, **more)


def write(options):
    for author in range(5):
        stack, rng = (
            make_stack(options, author, seed=author, author=f"a{author}"),
            np.random.default_rng(author),
        )
        signals = [table["signal"].to_numpy() for table in stack.features(1)]
        for number in range(author, options.files, 5):
            oof, test = (expit(s + 0.3 * rng.standard_normal(len(s), np.float32)) for s in signals)
            stack.add_predictions(oof, test=test, name=f"m{number}", cv=stack.folds)
        stack.export(options.folder)


def with_kstack(stack, folder):
    return [stack[name].score for name in stack.add_predictions(folder)]


def with_pandas(stack, folder):
    ids = {"oof": stack.dataset.ids, "test": stack.dataset.test_ids}
    joined = []
    for path in sorted(Path(folder).iterdir()):
        frame = pd.read_parquet(path, columns=["id", "part", "prediction"])
        # Joining on integers is several times faster than on the text that the file holds.
        frame["id"] = frame["id"].astype("int64[pyarrow]").astype("int64")
        halves = (
            frame[frame["part"] == part].set_index("id")["prediction"].reindex(own)
            for part, own in ids.items()
        )
        joined.append([half.to_numpy() for half in halves])
    return joined


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(options):
    stack = make_stack(options)
    at_start, start = peak(), time.perf_counter()
    members = {"kstack": with_kstack, "pandas": with_pandas}[options.step](stack, options.folder)
    seconds = time.perf_counter() - start
    share = (peak() - at_start) / (len(members) * (options.rows + options.test_rows) * 4 / 1e6)
    print(
        f"{options.step:8}{len(members)} files in {seconds:5.1f} s; peak {at_start:.0f} MB + "
        f"{share:.2f}x the float32 size"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=150)
    parser.add_argument("--rows", type=int, default=600_000)
    parser.add_argument("--test-rows", type=int, default=250_000)
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        (write if options.step == "write" else measure)(options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            for step in ("write", "pandas", "kstack"):
                subprocess.run(
                    [sys.executable, *sys.argv, "--step", step, "--folder", folder], check=True
                )
