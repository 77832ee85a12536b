"""The cores, memory and GPUs of this machine."""

import os
import shutil
import subprocess
import sys
from functools import lru_cache
from typing import Any

import psutil
from joblib import cpu_count, effective_n_jobs
from threadpoolctl import ThreadpoolController

from kstack.messages import KstackError


def count_cores(n_jobs: int | None) -> int:
    """How many cores ``n_jobs`` means. As in scikit-learn, -1 is all of them and None is one."""
    if n_jobs == 0:
        raise KstackError("n_jobs=0 leaves no core to work on. Use -1 for all of them.")
    n_jobs = n_jobs or 1
    return n_jobs if n_jobs > 0 else max(1, int(cpu_count()) + 1 + n_jobs)


def count_workers(n_jobs: int | None) -> int:
    """How many fits scikit-learn would run at once, under any ``joblib.parallel_config``."""
    return int(effective_n_jobs(n_jobs))


def count_threads() -> int:
    """How many threads BLAS and OpenMP may use now, which is fewer inside another's worker."""
    return max((int(pool["num_threads"]) for pool in thread_pools().info()), default=1)


def thread_pools() -> Any:
    """The controller of the BLAS and OpenMP libraries that are loaded."""
    return _controller(len(sys.modules))


@lru_cache(maxsize=1)
def _controller(n_modules: int) -> Any:
    # Finding the thread pools takes milliseconds, and only an import can add one.
    return ThreadpoolController()


def total_memory() -> int:
    """This machine's memory and swap, in bytes."""
    try:
        swap = psutil.swap_memory().total
    except (RuntimeError, OSError):  # As on Windows with its performance counters switched off.
        swap = 0
    return int(psutil.virtual_memory().total + swap)


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as ``CUDA_VISIBLE_DEVICES`` names them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    # Asking a CUDA library would take memory on a device for as long as this process lives.
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return [] if answer.returncode else answer.stdout.split()
