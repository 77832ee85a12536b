"""Seeds, thread counts and costs of an estimator and all that is inside it."""

import re
from contextlib import AbstractContextManager, nullcontext
from math import log2
from numbers import Integral
from typing import Any

from kstack.models.anatomy import BOOSTERS, package_of, parts
from kstack.models.boosters import booster_for
from kstack.models.locks import SharedLock

_THREADED = ("sklearn.ensemble._forest", "sklearn.neighbors")
# These spend their time outside the GIL and keep no global state. Not among them: libsvm and
# liblinear, which share one random generator, and estimators that loop in Python.
_THREAD_SAFE = tuple(
    f"sklearn.{module}"
    for module in (
        *("compose", "dummy", "ensemble._forest", "ensemble._hist", "impute._base", "linear_model"),
        *(
            "model_selection._split",
            "naive_bayes",
            "neighbors",
            "pipeline",
            "preprocessing",
            "tree",
        ),
    )
)
#: Where an estimator that is not a booster names its device.
_DEVICE_NAMES = ("device", "device_name", "accelerator")
#: LightGBM has one thread count for the whole process, and crashes if it changes under a call.
_GLOBAL_THREADS = SharedLock()


def plan_seeds(estimator: Any, seed: int, repeat: int) -> list[tuple[Any, str, int]]:
    """Which parts to seed, under which name and with what, for one of a member's seeds."""
    plan = []
    for part in parts(estimator):
        if booster := booster_for(part):
            name, own = booster.setting(part, booster.seed_names)
        elif name := _seed_name(part):
            own = getattr(part, name)
        else:
            continue
        # A string is scikit-learn's mark of a deprecated parameter that was left unset.
        if own is None or isinstance(own, str) or repeat:
            plan.append((part, name, (int(own) if isinstance(own, Integral) else seed) + repeat))
        if booster and repeat:
            others = booster.other_seeds(part)
            plan += [(part, other, value + repeat) for other, value in others.items()]
    return plan


def _seed_name(part: Any) -> str:
    # Splitters, and TargetEncoder through its own, refuse a seed when they do not shuffle.
    if getattr(part, "shuffle", True) is False and not hasattr(part, "predict"):
        return ""
    return next(
        (
            name
            for name in ("random_state", "seed", "random_seed")
            if hasattr(part, name) and not callable(getattr(part, name))
        ),
        "",
    )


def configure(estimator: Any, seed: int, repeat: int, threads: int) -> None:
    """Seed a fresh copy, and keep it quiet and within its share of the cores."""
    for part, name, value in plan_seeds(estimator, seed, repeat):
        if booster_for(part):
            part.set_params(**{name: value})
        else:
            setattr(part, name, value)
    for part in parts(estimator):
        if booster := booster_for(part):
            booster.configure(part, threads)
        elif type(part).__module__.startswith(_THREADED) and hasattr(part, "n_jobs"):
            part.n_jobs = threads
        elif isinstance(getattr(part, "n_jobs", None), Integral):
            # A wrapper's workers would multiply with the threads of what it wraps.
            part.n_jobs = threads if len(list(parts(part))) == 1 else 1


def depends_on_threads(estimator: Any) -> bool:
    """Whether another thread count would give other predictions."""
    return any(
        booster.depends_on_threads(part)
        for part in parts(estimator)
        if (booster := booster_for(part))
    )


def gains_from_threads(estimator: Any) -> bool:
    """Whether one fit is faster on several cores."""
    threaded = (
        booster_for(p) or type(p).__module__.startswith(_THREADED) for p in parts(estimator)
    )
    return any(threaded) and not depends_on_threads(estimator)


def global_threads(estimator: Any) -> set[int]:
    """The thread counts that an estimator's parts set for the whole process."""
    counts = (
        booster.global_threads(part) for part in parts(estimator) if (booster := booster_for(part))
    )
    return {count for count in counts if count is not None}


def holding_global_threads(
    estimator: Any, threads: int | None = None
) -> AbstractContextManager[None]:
    """A context in which no other thread changes the process's thread count to another.

    The count is the estimator's own, or the ``threads`` that it is about to be configured with.
    """
    counts = global_threads(estimator)
    if counts and threads:
        counts = {threads}
    # Any other estimator is not run beside others, and may itself run a stack.
    if len(counts) == 1 and suits_threads(estimator):
        return _GLOBAL_THREADS.hold(counts.pop())
    return nullcontext()


def suits_threads(estimator: Any) -> bool:
    """Whether several copies can be fitted side by side in one process."""
    return all(
        package_of(part) in (*BOOSTERS, "kstack")
        or (
            type(part).__module__.startswith(_THREAD_SAFE)
            and getattr(part, "solver", None) != "liblinear"
        )
        for part in parts(estimator)
    )


def gpus_of(estimator: Any, *, automatic: bool = True) -> list[int] | None:
    """The GPUs that an estimator names; none if any will do; None if it is not set to a GPU.

    With ``automatic``, that includes an estimator that takes a GPU whenever there is one.
    """
    by_part = (
        booster.gpus(part) if (booster := booster_for(part)) else _gpus_of_part(part, automatic)
        for part in parts(estimator)
    )
    named = [gpus for gpus in by_part if gpus is not None]
    return sorted({gpu for gpus in named for gpu in gpus}) if named else None


def _gpus_of_part(part: Any, automatic: bool) -> list[int] | None:
    if any(cls.__module__.partition(".")[0] == "cuml" for cls in type(part).__mro__):
        return []
    for device in (getattr(part, name) for name in _DEVICE_NAMES if hasattr(part, name)):
        text = str(device).lower()
        if re.search(r"\b(cuda|gpu)\b", text):
            return [int(number) for number in re.findall(r"\d+", text)]
        if automatic and text in ("auto", "none"):
            return []
    return None


def guess_seconds(estimator: Any, n_rows: int, n_columns: int, n_outputs: int) -> float:
    """The order of magnitude of one fit on one core. Only the schedule depends on it."""
    cells, seconds = n_rows * n_columns, 0.0
    for part in parts(estimator):
        module = type(part).__module__
        if booster := booster_for(part):
            seconds += booster.rounds(part) * n_outputs * (1e-3 + 2e-9 * cells)
        elif isinstance(trees := getattr(part, "n_estimators", None), Integral):
            drawn = getattr(part, "max_samples", None)
            rows = (
                drawn
                if isinstance(drawn, int)
                else n_rows * (drawn if isinstance(drawn, float) else 1)
            )
            seconds += int(trees) * (1e-3 + 2e-8 * rows * log2(n_rows) * n_columns**0.5)
        elif module.startswith(("sklearn.svm", "sklearn.kernel_ridge")) and hasattr(part, "kernel"):
            seconds += 1e-9 * n_rows**2 * (n_columns + 20)
        elif module.startswith("sklearn.gaussian_process"):
            seconds += 1e-9 * n_rows**3
        elif module.startswith("sklearn.neural_network"):
            seconds += 1e-4 * n_rows
        else:
            seconds += 1e-7 * cells
    return seconds
