"""Looking inside an estimator: its steps, its parameters, its seeds, threads and devices."""

import copy
import inspect
import re
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from math import log2
from numbers import Integral
from threading import Condition
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from kstack.members.boosters import Booster

BOOSTERS = ("xgboost", "lightgbm", "catboost")
#: Settings that live outside an estimator's parameters, and that a copy must keep.
_SETTINGS = ("_sklearn_output_config", "_metadata_request")
_SEED = re.compile("seed|random_state")


def clone(value: Any) -> Any:
    """An unfitted copy.

    ``sklearn.clone`` would do, but it fails on CatBoost with a list parameter and silently drops
    the ``**kwargs`` of a user's class.
    """
    if type(value) in (list, tuple):
        return type(value)(clone(item) for item in value)
    if type(value) is dict:
        return {key: clone(item) for key, item in value.items()}
    if _clones_itself(value):
        return value.__sklearn_clone__()
    params = parameters(value)
    if params is None:
        return copy.deepcopy(value)
    params = clone(params)
    made = type(value)(**params)
    if _inherits_get_params(value) and any(getattr(made, k) is not v for k, v in params.items()):
        # Its constructor reworks its arguments, and would now have done so twice.
        return copy.deepcopy(value)
    for name in _SETTINGS:
        if hasattr(value, name):
            setattr(made, name, copy.deepcopy(getattr(value, name)))
    return made


def parameters(value: Any) -> dict[str, Any] | None:
    """The arguments that would build ``value`` again, or None if it does not tell them all."""
    if isinstance(value, type) or not hasattr(value, "get_params"):
        return None
    if _inherits_get_params(value) and type(value).__init__ is not object.__init__:
        taken = inspect.signature(value.__init__).parameters.values()
        if any(one.kind is one.VAR_KEYWORD or not hasattr(value, one.name) for one in taken):
            return None
    return dict(value.get_params(deep=False))


def iter_estimators(value: Any) -> Iterator[Any]:
    """An estimator and every estimator or splitter inside it, less those that are frozen."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_estimators(item)
    elif _is_part(value) and not (_clones_itself(value) and value.__sklearn_clone__() is value):
        yield value
        # A booster holds no other estimator, and takes a millisecond to list its parameters.
        params = {} if package_of(value) in BOOSTERS else parameters(value)
        yield from iter_estimators(getattr(value, "__dict__", {}) if params is None else params)


def describe(value: Any) -> Any:
    """An estimator's class and parameters as plain JSON values, less its seeds and any data."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | None) or (isinstance(value, float) and np.isfinite(value)):
        return value
    if isinstance(value, list | tuple) and len(value) <= 100:
        return [describe(item) for item in value]
    if isinstance(value, dict):
        given = {str(name): item for name, item in value.items() if item is not None}
        return {name: describe(item) for name, item in given.items() if not _SEED.search(name)}
    if (params := parameters(value)) is not None:
        return {"class": type(value).__name__, "parameters": describe(params)}
    if _is_part(value):
        return {"class": type(value).__name__}
    return (
        str(value) if isinstance(value, float) else getattr(value, "__name__", type(value).__name__)
    )


def booster_for(estimator: Any) -> Booster | None:
    """The adapter for an estimator from one of the three libraries, or for a subclass of one."""
    for cls in type(estimator).__mro__:
        if (library := cls.__module__.partition(".")[0]) in BOOSTERS:
            adapter: Booster = import_module(f"kstack.members.boosters.{library}").ADAPTER
            return adapter
    return None


def package_of(value: Any) -> str:
    """The top-level package that defines a value's class."""
    return type(value).__module__.partition(".")[0]


def is_pipeline(estimator: Any) -> bool:
    """Whether this is a pipeline that does no more than chain its steps."""
    return isinstance(estimator, Pipeline) and package_of(estimator) in ("sklearn", "imblearn")


def last_step(estimator: Any) -> Any:
    """The estimator that predicts, however many pipelines deep."""
    return last_step(estimator.steps[-1][1]) if is_pipeline(estimator) else estimator


def estimator_type(estimator: Any) -> str | None:
    """Whether it is a "classifier" or a "regressor", where the estimator says."""
    tags = _tags(estimator)
    role: str | None = (tags and tags.estimator_type) or getattr(estimator, "_estimator_type", None)
    return role


def allows_nan(estimator: Any) -> bool:
    """Whether the estimator says that it accepts NaN."""
    tags = _tags(estimator)
    return bool(tags and tags.input_tags.allow_nan)


def _tags(estimator: Any) -> Any:
    try:
        return get_tags(estimator) if hasattr(estimator, "__sklearn_tags__") else None
    except AttributeError:  # A mixin without BaseEstimator, or a wrapper around a plain object.
        return None


def _is_part(value: Any) -> bool:
    return not isinstance(value, type) and (hasattr(value, "fit") or hasattr(value, "get_n_splits"))


def _inherits_get_params(value: Any) -> bool:
    return getattr(type(value), "get_params", None) is BaseEstimator.get_params


def _clones_itself(value: Any) -> bool:
    method = getattr(type(value), "__sklearn_clone__", None)
    return method is not None and method is not BaseEstimator.__sklearn_clone__


class SharedLock:
    """Any number of threads may hold it at once, as long as they all give the same key."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._key: Hashable = None
        self._holders = 0

    @contextmanager
    def hold(self, key: Hashable) -> Iterator[None]:
        """Wait until no thread holds the lock under another key, and hold it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._holders or self._key == key)
            self._key = key
            self._holders += 1
        try:
            yield
        finally:
            with self._changed:
                self._holders -= 1
                self._changed.notify_all()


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
    for part in iter_estimators(estimator):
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
    for part in iter_estimators(estimator):
        if booster := booster_for(part):
            booster.configure(part, threads)
        elif type(part).__module__.startswith(_THREADED) and hasattr(part, "n_jobs"):
            part.n_jobs = threads
        elif isinstance(getattr(part, "n_jobs", None), Integral):
            # A wrapper's workers would multiply with the threads of what it wraps.
            part.n_jobs = threads if len(list(iter_estimators(part))) == 1 else 1


def depends_on_threads(estimator: Any) -> bool:
    """Whether another thread count would give other predictions."""
    return any(
        booster.depends_on_threads(part)
        for part in iter_estimators(estimator)
        if (booster := booster_for(part))
    )


def gains_from_threads(estimator: Any) -> bool:
    """Whether one fit is faster on several cores."""
    threaded = (
        booster_for(p) or type(p).__module__.startswith(_THREADED)
        for p in iter_estimators(estimator)
    )
    return any(threaded) and not depends_on_threads(estimator)


def global_threads(estimator: Any) -> set[int]:
    """The thread counts that an estimator's parts set for the whole process."""
    counts = (
        booster.global_threads(part)
        for part in iter_estimators(estimator)
        if (booster := booster_for(part))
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
        for part in iter_estimators(estimator)
    )


def gpus_of(estimator: Any, *, automatic: bool = True) -> list[int] | None:
    """The GPUs that an estimator names; none if any will do; None if it is not set to a GPU.

    With ``automatic``, that includes an estimator that takes a GPU whenever there is one.
    """
    by_part = (
        booster.gpus(part) if (booster := booster_for(part)) else _gpus_of_part(part, automatic)
        for part in iter_estimators(estimator)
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
    for part in iter_estimators(estimator):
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
