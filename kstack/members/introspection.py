"""Looking inside an estimator: its parameters and steps, its seeds, threads, GPUs and cost."""

import copy
import dis
import inspect
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from math import fsum, log2, sqrt
from numbers import Integral
from threading import Condition
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags

from kstack._compat import ESTIMATOR_TYPE, SKLEARN_SETTINGS
from kstack.members.boosters import Booster
from kstack.scoring.metrics import takes_weights

BOOSTERS = ("xgboost", "lightgbm", "catboost")
_SEED = re.compile("seed|random_state")
#: The parameters in which an estimator that is not a booster takes its seed, and its device.
_SEED_NAMES = ("random_state", "seed", "random_seed")
_DEVICE_NAMES = ("device", "device_name", "accelerator")

# Classes, as `imported_classes` takes them.
_FORESTS = (
    "sklearn.ensemble.RandomForestClassifier",
    "sklearn.ensemble.RandomForestRegressor",
    "sklearn.ensemble.ExtraTreesClassifier",
    "sklearn.ensemble.ExtraTreesRegressor",
    "sklearn.ensemble.RandomTreesEmbedding",
)
_HISTOGRAM_BOOSTING = (
    "sklearn.ensemble.HistGradientBoostingClassifier",
    "sklearn.ensemble.HistGradientBoostingRegressor",
)
_TREES = (
    *_FORESTS,
    *_HISTOGRAM_BOOSTING,
    "sklearn.ensemble.GradientBoostingClassifier",
    "sklearn.ensemble.GradientBoostingRegressor",
    "sklearn.tree.*",
)
#: Their ``n_jobs`` is a number of threads.
_THREADED = (*_FORESTS, "sklearn.neighbors.*")
#: These spend their time outside the GIL and keep no global state. Not among them: libsvm and
#: liblinear, which share one random generator, and estimators that loop in Python.
_THREAD_SAFE = (
    *_THREADED,
    *_HISTOGRAM_BOOSTING,
    "sklearn.compose.*",
    "sklearn.dummy.DummyClassifier",
    "sklearn.dummy.DummyRegressor",
    "sklearn.impute.MissingIndicator",
    "sklearn.impute.SimpleImputer",
    "sklearn.linear_model.*",
    "sklearn.naive_bayes.*",
    "sklearn.pipeline.*",
    "sklearn.preprocessing.*",
    "sklearn.tree.*",
)
_KERNEL_MACHINES = ("sklearn.svm.*", "sklearn.kernel_ridge.KernelRidge")


# Parameters and copies.


def clone(value: Any) -> Any:
    """An unfitted copy of an estimator, or a deep copy of any other value.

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
    cloned = type(value)(**params)
    if _inherits_get_params(value) and any(getattr(cloned, k) is not v for k, v in params.items()):
        # Its constructor transforms its arguments, and would now have done so twice.
        return copy.deepcopy(value)
    for name in SKLEARN_SETTINGS:
        if hasattr(value, name):
            setattr(cloned, name, copy.deepcopy(getattr(value, name)))
    return cloned


def parameters(value: BaseEstimator) -> dict[str, Any] | None:
    """The arguments that would build ``value`` again, or None if ``get_params`` lacks some."""
    if isinstance(value, type) or not hasattr(value, "get_params"):
        return None
    if _inherits_get_params(value) and type(value).__init__ is not object.__init__:
        for argument in inspect.signature(value.__init__).parameters.values():
            if argument.kind is argument.VAR_KEYWORD or not hasattr(value, argument.name):
                return None
    return dict(value.get_params(deep=False))


def describe(value: object) -> Any:
    """An estimator's class and parameters as plain JSON values, without seeds or data."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, list | tuple) and len(value) <= 100:
        return [describe(item) for item in value]
    if isinstance(value, dict):
        given = {str(name): item for name, item in value.items() if item is not None}
        return {name: describe(item) for name, item in given.items() if not _SEED.search(name)}
    if (params := parameters(value)) is not None:
        return {"class": type(value).__name__, "parameters": describe(params)}
    if _is_estimator_or_splitter(value):
        return {"class": type(value).__name__}
    return getattr(value, "__name__", type(value).__name__)


def _inherits_get_params(value: object) -> bool:
    return getattr(type(value), "get_params", None) is BaseEstimator.get_params


def _clones_itself(value: object) -> bool:
    method = getattr(type(value), "__sklearn_clone__", None)
    return method is not None and method is not BaseEstimator.__sklearn_clone__


# Functions.


def is_function(value: object) -> bool:
    """Whether a member is training code to call, and not an estimator."""
    return callable(value) and not hasattr(value, "fit") and not isinstance(value, type)


def function_name(function: object) -> str:
    function = _without_partials(function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def keywords(function: Callable[..., object]) -> dict[str, Any]:
    """The value of each argument that a function can be called without."""
    arguments = inspect.signature(function).parameters.values()
    defaults = {one.name: one.default for one in arguments if one.default is not one.empty}
    return defaults | (
        function.keywords if isinstance(function, partial) else public_attributes(function)
    )


def public_attributes(function: object) -> dict[str, Any]:
    """The public attributes of an object that is called like a function."""
    attributes = {} if inspect.isroutine(function) else getattr(function, "__dict__", {})
    return {name: value for name, value in attributes.items() if not name.startswith("_")}


def uses_first_argument(function: object) -> bool:
    """False for a plain function whose code never mentions its first argument."""
    while isinstance(function, partial) and not function.args:
        function = function.func
    if not inspect.isfunction(function) or not function.__code__.co_argcount:
        return True
    name = function.__code__.co_varnames[0]
    # From Python 3.13, one instruction may load two variables.
    mentioned = (one.argval for one in dis.get_instructions(function))
    return any(name in (one if isinstance(one, tuple) else [one]) for one in mentioned)


def is_generator(function: object) -> bool:
    """Whether a function yields, also behind a partial, a decorator or an object's ``__call__``."""
    function = _without_partials(function)
    candidates = function, inspect.unwrap(function), type(function).__call__  # type: ignore[arg-type]
    return any(map(inspect.isgeneratorfunction, candidates))


def _without_partials(function: object) -> object:
    while isinstance(function, partial):
        function = function.func
    return function


# Steps and nested estimators.


def iter_estimators(value: object) -> Iterator[BaseEstimator]:
    """An estimator and every estimator or splitter inside it, except those that are frozen."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from iter_estimators(item)
    elif _is_estimator_or_splitter(value) and not _is_frozen(value):
        yield value
        # A booster holds no other estimator, and takes a millisecond to list its parameters.
        params = {} if package_of(value) in BOOSTERS else parameters(value)
        yield from iter_estimators(getattr(value, "__dict__", {}) if params is None else params)


def iter_boosters(estimator: object) -> Iterator[tuple[Booster, BaseEstimator]]:
    """The adapter and the estimator, for each booster among `iter_estimators`."""
    for part in iter_estimators(estimator):
        if booster := booster_for(part):
            yield booster, part


def last_step(estimator: BaseEstimator) -> BaseEstimator:
    """The estimator that predicts, however many pipelines deep."""
    return last_step(estimator.steps[-1][1]) if is_pipeline(estimator) else estimator


def is_pipeline(estimator: object) -> bool:
    """Whether this is a pipeline that only chains its steps. A user's subclass may do more."""
    return isinstance(estimator, Pipeline) and package_of(estimator) in ("sklearn", "imblearn")


def takes_raw_table(estimator: object) -> bool:
    """Whether a pipeline, perhaps inside a wrapper, does the estimator's preprocessing."""
    return any(isinstance(part, Pipeline) for part in iter_estimators(estimator))


def _is_estimator_or_splitter(value: object) -> bool:
    return not isinstance(value, type) and (hasattr(value, "fit") or hasattr(value, "get_n_splits"))


def _is_frozen(estimator: BaseEstimator) -> bool:
    return _clones_itself(estimator) and estimator.__sklearn_clone__() is estimator


# Classes and tags.


def imported_classes(paths: Iterable[str]) -> tuple[type, ...]:
    """The classes at some public paths, where ``module.*`` stands for all that a module exports.

    This imports nothing. A module that has not been imported is left out, since there can be no
    instance of its classes.
    """
    found = []
    for path in paths:
        module_name, _, name = path.rpartition(".")
        if module := sys.modules.get(module_name):
            names = getattr(module, "__all__", ()) if name == "*" else [name]
            found += [getattr(module, name, None) for name in names]
    return tuple(cls for cls in found if isinstance(cls, type))


def booster_for(estimator: object) -> Booster | None:
    """The adapter for an object from one of the three libraries, or of a subclass of theirs."""
    for package in _packages_of_bases(estimator):
        if package in BOOSTERS:
            adapter: Booster = import_module(f"kstack.members.boosters.{package}").ADAPTER
            return adapter
    return None


def package_of(value: object) -> str:
    """The top-level package that defines a value's class."""
    return type(value).__module__.partition(".")[0]


def has_trees(estimator: object) -> bool:
    """Whether the estimator is, or holds, one of scikit-learn's tree models."""
    return any(_is_exactly(part, _TREES) for part in iter_estimators(estimator))


def estimator_type(estimator: object) -> str | None:
    """Whether it is a "classifier" or a "regressor", if the estimator declares that."""
    tags = _tags(estimator)
    if tags and tags.estimator_type:
        return str(tags.estimator_type)
    return getattr(estimator, ESTIMATOR_TYPE, None)


def is_ranker(estimator: object) -> bool:
    """Whether it is one of the boosters' rankers."""
    booster = booster_for(estimator)
    return booster is not None and isinstance(estimator, booster.ranker)


def is_skorch(estimator: object) -> bool:
    return "skorch" in _packages_of_bases(estimator)


def accepts_weights(estimator: BaseEstimator) -> bool:
    """Whether a last step's ``fit`` takes sample weights."""
    # A wrapper passes them on as sample_weight=, which a pipeline inside it refuses, and skorch
    # passes them to its module.
    return takes_weights(estimator.fit) and not (takes_raw_table(estimator) or is_skorch(estimator))


def may_learn_from_labels(step: object) -> bool:
    """Whether a pipeline's step may use ``y``. Only scikit-learn's own say that they do not."""
    tags = _tags(step)
    return package_of(step) != "sklearn" or tags is None or bool(tags.target_tags.required)


def transforms_target(estimator: object) -> bool:
    wrappers = imported_classes(["sklearn.compose.TransformedTargetRegressor"])
    return any(isinstance(part, wrappers) for part in iter_estimators(estimator))


def needs_positive_target(estimator: object) -> bool:
    """Whether a last step learns counts or amounts, on a logarithmic scale."""
    if booster := booster_for(estimator):
        return booster.link(estimator) == "log"
    tags = _tags(estimator)
    is_declared = tags is not None and tags.target_tags.positive_only
    return is_declared or getattr(estimator, "loss", None) in ("poisson", "gamma")


def supports_several_targets(estimator: object) -> bool:
    """False for an estimator that is known to fit only one target at a time."""
    tags = _tags(estimator)
    if package_of(estimator) != "sklearn" or tags is None:
        return "lightgbm" not in _packages_of_bases(estimator)
    multi_label = tags.classifier_tags is not None and tags.classifier_tags.multi_label
    return bool(tags.target_tags.multi_output or multi_label)


def allows_nan(estimator: object) -> bool:
    """Whether the estimator declares that it accepts NaN."""
    tags = _tags(estimator)
    return bool(tags and tags.input_tags.allow_nan)


def _is_exactly(value: object, paths: Iterable[str]) -> bool:
    """Like ``isinstance``, but false for a user's subclass, whose code may do anything."""
    return type(value) in imported_classes(paths)


def _packages_of_bases(value: object) -> list[str]:
    return [cls.__module__.partition(".")[0] for cls in type(value).__mro__]


def _tags(estimator: object) -> Tags | None:
    try:
        return get_tags(estimator) if hasattr(estimator, "__sklearn_tags__") else None
    except AttributeError:  # A mixin without BaseEstimator, or a wrapper around a plain object.
        return None


# Seeds.


def configure(estimator: object, seed: int, repeat: int, threads: int) -> None:
    """Seed a clone, silence it, and limit it to its share of the cores."""
    for part, name, value in plan_seeds(estimator, seed, repeat):
        if booster_for(part):
            part.set_params(**{name: value})
        else:
            setattr(part, name, value)
    for part in iter_estimators(estimator):
        if booster := booster_for(part):
            booster.configure(part, threads)
        elif hasattr(part, "n_jobs") and _is_exactly(part, _THREADED):
            part.n_jobs = threads
        elif isinstance(getattr(part, "n_jobs", None), Integral):
            # A wrapper's workers would multiply with the threads of what it wraps.
            is_wrapper = len(list(iter_estimators(part))) > 1
            part.n_jobs = 1 if is_wrapper else threads


def plan_seeds(estimator: object, seed: int, repeat: int) -> list[tuple[BaseEstimator, str, int]]:
    """Each (estimator, parameter, value) to set for repeat ``repeat`` of ``Model(seeds=)``."""
    plan = []
    for part in iter_estimators(estimator):
        if booster := booster_for(part):
            name, given = booster.setting(part, booster.seed_names)
        elif name := _seed_name(part):
            given = getattr(part, name)
        else:
            continue
        # A string is scikit-learn's mark of a deprecated parameter that was left unset.
        if given is None or isinstance(given, str) or repeat:
            first_seed = int(given) if isinstance(given, Integral) else seed
            plan.append((part, name, first_seed + repeat))
        if booster and repeat:
            others = booster.other_seeds(part)
            plan += [(part, other, value + repeat) for other, value in others.items()]
    return plan


def _seed_name(estimator: object) -> str:
    """The parameter that takes its seed, or an empty string."""
    # Splitters, and TargetEncoder through its splitter, refuse a seed when they do not shuffle.
    if getattr(estimator, "shuffle", True) is False and not hasattr(estimator, "predict"):
        return ""
    for name in _SEED_NAMES:
        if hasattr(estimator, name) and not callable(getattr(estimator, name)):
            return name
    return ""


# Threads.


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


#: LightGBM has one thread count for the whole process, and crashes if it changes during a call.
_GLOBAL_THREADS = SharedLock()


def depends_on_threads(estimator: object) -> bool:
    """Whether another thread count would give other predictions."""
    return any(booster.depends_on_threads(part) for booster, part in iter_boosters(estimator))


def gains_from_threads(estimator: object) -> bool:
    """Whether one fit is faster on several cores."""
    parts = iter_estimators(estimator)
    threaded = any(booster_for(part) or _is_exactly(part, _THREADED) for part in parts)
    return threaded and not depends_on_threads(estimator)


def suits_threads(estimator: object) -> bool:
    """Whether several copies can be fitted side by side in one process."""
    return all(map(_is_thread_safe, iter_estimators(estimator)))


def global_threads(estimator: object) -> set[int]:
    """The thread counts that an estimator's boosters set for the whole process."""
    counts = (booster.global_threads(part) for booster, part in iter_boosters(estimator))
    return {count for count in counts if count is not None}


def holding_global_threads(
    estimator: object, threads: int | None = None
) -> AbstractContextManager[None]:
    """A context in which no other thread changes the process's thread count.

    The count is the estimator's, or the ``threads`` that it is about to be configured with.
    """
    counts = global_threads(estimator)
    if counts and threads:
        counts = {threads}
    # Any other estimator is not run beside others, and may itself run a stack.
    if len(counts) == 1 and suits_threads(estimator):
        return _GLOBAL_THREADS.hold(counts.pop())
    return nullcontext()


def _is_thread_safe(part: object) -> bool:
    package = package_of(part)
    is_sklearn_splitter = package == "sklearn" and hasattr(part, "get_n_splits")
    if package in (*BOOSTERS, "kstack") or is_sklearn_splitter:
        return True
    return _is_exactly(part, _THREAD_SAFE) and getattr(part, "solver", None) != "liblinear"


# GPUs and cost.


def gpus_of(estimator: object, *, automatic: bool = True) -> list[int] | None:
    """The GPUs that an estimator names; an empty list if any will do; None if it uses the CPU.

    With ``automatic``, an estimator that takes a GPU whenever there is one counts as using one.
    """
    parts: Iterable[object] = iter_estimators(estimator)
    if callable(estimator) and is_function(estimator):
        parts = [SimpleNamespace(**keywords(estimator))]
    by_part = (_gpus_of_part(part, automatic) for part in parts)
    named = [gpus for gpus in by_part if gpus is not None]
    return sorted({gpu for gpus in named for gpu in gpus}) if named else None


def guess_seconds(estimator: object, n_rows: int, n_columns: int, n_outputs: int) -> float:
    """The order of magnitude of one fit on one core. Only the schedule depends on it."""
    parts = iter_estimators(estimator)
    return fsum(_seconds_of_part(part, n_rows, n_columns, n_outputs) for part in parts)


def _gpus_of_part(part: object, automatic: bool) -> list[int] | None:
    if booster := booster_for(part):
        return booster.gpus(part)
    if "cuml" in _packages_of_bases(part):
        return []
    for name in _DEVICE_NAMES:
        device = str(getattr(part, name, "")).lower()
        if re.search(r"\b(cuda|gpu)\b", device):
            return [int(number) for number in re.findall(r"\d+", device)]
        if automatic and device in ("auto", "none"):
            return []
    return None


def _seconds_of_part(part: object, n_rows: int, n_columns: int, n_outputs: int) -> float:
    n_cells = n_rows * n_columns
    if booster := booster_for(part):
        return booster.rounds(part) * n_outputs * (1e-3 + 2e-9 * n_cells)
    if isinstance(n_trees := getattr(part, "n_estimators", None), Integral):
        n_samples: float = n_rows
        max_samples = getattr(part, "max_samples", None)
        if isinstance(max_samples, int):
            n_samples = max_samples
        elif isinstance(max_samples, float):
            n_samples = n_rows * max_samples
        return int(n_trees) * (1e-3 + 2e-8 * n_samples * log2(n_rows) * sqrt(n_columns))
    if hasattr(part, "kernel") and isinstance(part, imported_classes(_KERNEL_MACHINES)):
        return 1e-9 * n_rows**2 * (n_columns + 20)
    if isinstance(part, imported_classes(["sklearn.gaussian_process.*"])):
        return 1e-9 * n_rows**3
    if isinstance(part, imported_classes(["sklearn.neural_network.*"])):
        return 1e-4 * n_rows
    return 1e-7 * n_cells
