"""Run every benchmark that docs/benchmarks.md reports, one after another. It takes about two hours.

    python benchmarks/all.py [--peers PYTHON]

PYTHON is that of an environment with kstack, autogluon.tabular[lightgbm,catboost,xgboost] and
hillclimbers. Without it, the runs that need those are left out.
"""

import argparse
import subprocess
import sys
from pathlib import Path

OWN = [
    *(
        "stacking.py",
        "teams.py",
        "tuning.py race",
        "tuning.py options --seeds 2",
        "tuning.py second --seeds 2",
        "estimators.py",
        "own_code.py speed",
        "own_code.py nesting",
        "own_code.py pseudo --seeds 5",
    ),
    *("recipe.py", "size.py", "kills.py", "features.py", "scheduling.py"),
]
WITH_PEERS = [
    "recipe.py --autogluon",
    "combiners.py weights",
    "combiners.py real",
    "combiners.py stack",
    "combiners.py linear --tasks binary",
    "combiners.py linear --tasks multiclass --rows 50000 --members 40",
    "combiners.py memory --rows 750000 --members 350",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers")
    peers = parser.parse_args().peers
    runs = [(sys.executable, line) for line in OWN] + [
        (peers, line) for line in WITH_PEERS if peers
    ]
    for python, line in runs:
        print(f"\n## {line}\n", flush=True)
        script, *arguments = line.split()
        subprocess.run([python, Path(__file__).with_name(script), *arguments], check=True)
