"""Kill a whole job at random moments, and check what each kill leaves and what the next run gives.

    python benchmarks/kills.py [KILLS]

The kills are shared out among run, tune, export and submission. Each lands at a random moment of
its phase, and the job is then started again on the same folder until it ends.
"""

import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from kstack.engine.cache import Cache

JOB = """
import numpy as np, pandas as pd
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVR
from kstack import BestWeights, Model, Stack

X = np.random.RandomState(0).randn(24_000, 6)
y = X[:4000, 0] * X[:4000, 1] + X[:4000, 2]
stack = Stack(X[:4000], X[4000:], target=y, author="ana", verbose=False)
boost = Model(LGBMRegressor(n_estimators=20), seeds=2, refit=True)
stack.add_level({"boost": boost, "ridge": Ridge(1e4), "svm": LinearSVR(max_iter=20)})
stack.add_level([BestWeights()])
print("run", flush=True); stack.run()
print("tune", flush=True); study = stack.tune("ridge", n_trials=16); stack.run()
print("export", flush=True); stack.export("team")
print("submission", flush=True); stack.write_submission()
print([(t.params, t.state.name, t.value) for t in study.trials], flush=True)
"""
PHASES = ("run", "tune", "export", "submission")


def start(folder):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    return subprocess.Popen([sys.executable, "-c", JOB], cwd=folder, **options)


def finish(folder):
    """When each phase began, and the study."""
    with start(folder) as job:
        lines = [(line, time.perf_counter()) for line in job.stdout]
    assert job.returncode == 0
    return [moment for _, moment in lines], lines[-1][0]


def outputs(folder):
    files = [*folder.glob("team/*.parquet"), *folder.glob("submission.csv")]
    return {file.name: file.read_bytes() for file in files}


def stored(folder):
    with Cache(folder / ".kstack") as cache:
        return {entry.key: entry.seconds for entry in cache.entries()}


def main(kills):
    rng, landed = random.Random(0), Counter()
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        moments, study = finish(folder)
        expected = outputs(folder)
        assert len(pd.read_csv(folder / "submission.csv")) == 20_000
        while landed.total() < kills:
            shutil.rmtree(folder)
            folder.mkdir()
            kept = {}
            for number, phase in enumerate(PHASES):
                with start(folder) as job:
                    next(line for line in job.stdout if line.strip() == phase)
                    time.sleep(rng.random() * (moments[number + 1] - moments[number]))
                    job.kill()
                    later = job.stdout.read().splitlines()
                if len(later) < len(PHASES) - number:
                    landed[PHASES[number + len(later)]] += 1
                assert outputs(folder).items() <= expected.items(), "a file is not whole"
                assert kept.items() <= (kept := stored(folder)).items(), "a fit was lost or redone"
            assert finish(folder)[1] == study
            assert outputs(folder) == expected
            assert kept.items() <= stored(folder).items()
    print(f"Each run ended with the same files and study, after these kills: {dict(landed)}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
