"""Cache keys, and the fingerprints of estimators, code and tables that they are made of.

Fingerprints are equal for equal things, in any process.
The user's own code is hashed in full. An installed library's code goes by its name and version.
"""

import copyreg
import enum
import functools
import json
import logging
import os
import pickle
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy
from scipy import sparse

from kstack._compat import METHOD_WRAPPERS, MORE_PARAMETERS, REQUEST_METHOD
from kstack._tags import BY_LOCATION
from kstack._typing import Array, Rows
from kstack.engine import bytecode
from kstack.members.base import VERSIONS, Prepared

#: The globals of a module.
Namespace: TypeAlias = dict[str, Any]

#: A fixed part of every key in cache format 1. `VERSIONS` has the parts that change.
_FORMAT_1 = {"kstack's numerics": "2"}
#: scikit-learn's global settings that change what a pipeline computes.
_CONFIG = ("transform_output", "enable_metadata_routing", "sparse_interface")
#: Estimator parameters that change no prediction.
_INERT = frozenset(
    {"n_jobs", "nthread", "nthreads", "num_thread", "num_threads", "thread_count"}
    | {"verbose", "verbosity", "verbose_eval", "silent", "logging_level"}
)
_CATBOOST_INERT = _INERT | {"allow_writing_files", "train_dir"}
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
#: What Python puts in each module, and what no prediction depends on.
_MODULE_METADATA = frozenset(
    {"__name__", "__doc__", "__file__", "__cached__", "__path__", "__package__", "__spec__"}
    | {"__loader__", "__builtins__", "__annotations__", "__conditional_annotations__"}
)
#: The functions in which Python 3.14 keeps annotations.
_ANNOTATIONS = ("__annotate__", "__annotate_func__")
#: The classes whose methods the user's code calls on its data, without naming the class.
_TABLE_CLASSES = (
    *(pd.DataFrame, pd.Series, pd.Index, DataFrameGroupBy, SeriesGroupBy),
    *(sparse.csr_matrix, sparse.csr_array),
)
#: These look up any name in a formula among their caller's globals, as `pandas.eval` does.
_FORMULA_LIBRARIES = ("numexpr", "patsy", "formulaic", "duckdb")
#: The names of functions that read a file, a folder or a variable, apart from `open`.
_READERS = re.compile(
    r"environb?|getenvb?|expandvars|load_dotenv"
    r"|listdir|scandir|iterdir|walk|[ir]?glob|exists|is_?file|is_?dir|getsize|st_size"
    r"|read(lines?|_\w+)?|scan_\w+|(safe_)?load(txt|mat|_model|_npz|_svmlight_file|_workbook)?"
    r"|genfromtxt|fromfile|memmap|imread|mmread|from_pretrained|connect|create_engine"
    r"|(Excel|Parquet|Zip|Gzip)File|HDFStore"
)
#: Their version number is enough. Any other package may have been reinstalled under the same one.
_RELEASED = ("numpy", "pandas", "scipy", "sklearn", "xgboost", "lightgbm", "catboost", "pyarrow")
_PATHS = sysconfig.get_paths()
_PACKAGES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    _PATHS["purelib"],
    _PATHS["platlib"],
)


class UnreadableError(Exception):
    """Something has state that cannot be read, so no key can be sure to cover it."""


@dataclass(frozen=True)
class Fingerprint:
    """What a value is, in three parts, so that a change can be put down to one of them."""

    #: The values, and the names of the classes and functions.
    parameters: str
    #: The user's own code, with the helpers and globals that it uses. Empty if there is none.
    code: str
    libraries: dict[str, str]
    #: The user's modules that the code comes from.
    modules: frozenset[str]
    #: Whether that code names a function that reads a file or the environment.
    may_read: bool = False
    #: The functions in it that `functools.lru_cache` wraps.
    memoized: tuple[Any, ...] = field(default=(), compare=False)


def fingerprint(value: object) -> Fingerprint:
    """Read a value and everything that it refers to."""
    hasher = _Hasher()
    try:
        hasher.read(value)
        hasher.read_indirect()
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise UnreadableError(str(error)) from error
    return Fingerprint(
        hasher.values.hexdigest(),
        hasher.code.hexdigest() if hasher.modules else "",
        {name: version for name in sorted(hasher.libraries) if (version := version_of(name))},
        frozenset(hasher.modules),
        hasher.may_read,
        tuple(hasher.memoized),
    )


def digest(*parts: object) -> str:
    """A digest of values that JSON can hold."""
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Digests:
    """Digests of data that many tasks share. Each object is read once.

    ``by_identity`` tells objects apart without reading them, for keys that are never stored.
    """

    def __init__(self, *, by_identity: bool = False) -> None:
        self._by_identity = by_identity
        self._seen: dict[int, tuple[object, str]] = {}

    def __call__(self, value: object) -> str:
        if id(value) not in self._seen:
            found = str(id(value)) if self._by_identity else fingerprint(value).parameters
            self._seen[id(value)] = value, found
        return self._seen[id(value)][1]


def key_parts(
    member: Prepared, of_spec: Fingerprint, digests: Digests, sklearn_config: Mapping[str, object]
) -> dict[str, Any]:
    """All that a member's fits on one target depend on, apart from their rows and their seed."""
    target = member.target
    arrays = (*member.key_data(), target.y, target.classes, member.weights)
    data = [digests(array) for array in arrays]
    if target.labelled is not None:
        data.append(digests(target.labelled))
    if of_spec.code:
        # The user's code can tell apart what a library cannot, such as the units of a date.
        frames = [table for table in arrays if isinstance(table, pd.DataFrame)]
        data += [str(dtype) for frame in frames for dtype in frame.dtypes]
    config = [sklearn_config.get(name) for name in _CONFIG]
    return {
        "parameters": digest(of_spec.parameters, member.log, config),
        "code": of_spec.code,
        "data": digest(data, target.task),
        "libraries": {**of_spec.libraries, **_FORMAT_1},
    }


def fold_key(
    parts: Mapping[str, object],
    seeds: Sequence[int | None],
    split: Sequence[str],
    versions: Mapping[str, int],
) -> str:
    """The cache key of one fit, from its `key_parts`, its seeds and the digests of its rows."""
    key = digest(parts, seeds, split)
    return digest(key, versions) if versions else key


def versions_above_one(member: Prepared, train: Rows, valid: Rows) -> dict[str, int]:
    """The versions above 1. The others are left out of keys, so adding a kind changes no key."""
    return {
        kind: VERSIONS[kind] for kind in member.version_names(train, valid) if VERSIONS[kind] > 1
    }


def describe_changes(
    before: Mapping[str, Any], now: Mapping[str, Any], upper_level: bool
) -> list[str]:
    """Why a member must be fitted again: what differs between two summaries of its keys."""
    words = {
        "parameters": "its parameters",
        "code": "its code",
        "data": "the predictions or data that it sees" if upper_level else "its data",
        "folds": "its folds",
        "seeds": "its seeds",
    }
    found = [text for aspect, text in words.items() if before.get(aspect) != now[aspect]]
    old = before.get("numerics", {})
    if not found and old != now["numerics"]:
        found.append("the way that kstack fits it")
    old = before.get("libraries")
    if isinstance(old, dict):
        found += [
            f"the library version of {name} ({old[name]} to {version})"
            for name, version in now["libraries"].items()
            if old.get(name, version) != version
        ]
    return found


class _Hasher:
    def __init__(self) -> None:
        self.values, self.code = sha256(), sha256()
        self.sink = self.values
        self.libraries: set[str] = set()
        self.modules: set[str] = set()
        #: Objects that are being read, which only a cycle leads back to.
        self.open: dict[int, int] = {}
        #: Code that has been read, held so that its id is not reused.
        self.known: dict[int, tuple[int, Any]] = {}
        #: The names that have been read from each namespace, by its id. None stands for all.
        self.covered: set[tuple[int, str | None]] = set()
        #: What is reached indirectly: a namespace, and a name in it or None for all.
        self.indirect: list[tuple[Any, str | None]] = []
        #: The globals that formulas can use, each with the pattern of such a name.
        self.formula_scopes: list[tuple[Namespace, str]] = []
        #: All the text that has been read, since any of it may be a formula.
        self.strings: set[str] = set()
        #: Those that have been searched for the user's methods.
        self.library_classes: set[type] = set()
        self.memoized: list[Any] = []
        self.may_read = False

    def write(self, *words: object) -> None:
        self.sink.update(repr(words).encode())

    def read(self, value: object) -> None:
        if type(value) in _ATOMS:
            self.write(value)
            if type(value) is str:
                self.strings.add(value)
        elif id(value) in self.open:
            self.write("cycle", len(self.open) - self.open[id(value)])
        else:
            self.open[id(value)] = len(self.open)
            self._read_object(value)
            del self.open[id(value)]

    def read_indirect(self) -> None:
        """Read what the code reaches other than by naming it, unless that has been read already.

        It comes last, so that it adds nothing to the fingerprint of code that has no such reach.
        """
        with self._as_code():
            while pending := self._take_indirect():
                for owner, name in pending:
                    if self._is_covered(owner, name):
                        continue
                    if name is None:
                        self.modules.add(owner["__name__"])
                        self._read_module(owner, None)
                    else:
                        self.covered.add((id(owner), name))
                        namespace = vars(owner) if isinstance(owner, type) else owner
                        self._read_member(name, namespace[name], None)

    def _take_indirect(self) -> list[tuple[Any, str | None]]:
        pending, self.indirect = self.indirect, []
        for scope, pattern in self.formula_scopes:
            names = {name for text in self.strings for name in re.findall(pattern, text)}
            for name in sorted(names & scope.keys() - _MODULE_METADATA):
                if not isinstance(scope[name], ModuleType):
                    pending.append((scope, name))
                elif not self._note_library(scope[name].__name__):
                    pending.append((vars(scope[name]), None))
        return [(owner, name) for owner, name in pending if not self._is_covered(owner, name)]

    def _is_covered(self, owner: object, name: str | None) -> bool:
        return (id(owner), name) in self.covered or (id(owner), None) in self.covered

    def _read_object(self, value: Any) -> None:
        if type(value) in (list, tuple):
            self.write(type(value).__name__, len(value))
            for item in value:
                self.read(item)
        elif type(value) in (dict, MappingProxyType):
            # The order counts, since code may loop over it.
            self.write("dict")
            self.read(list(value.items()))
        elif isinstance(value, set | frozenset):
            self.write("set")
            self.read(sorted(value, key=lambda item: fingerprint(item).parameters))
        elif isinstance(value, np.generic):
            self.write(value.dtype.str, value.tobytes())
        elif type(value) in (np.ndarray, np.memmap):
            self._read_array(value)
        elif isinstance(value, pd.DataFrame):
            self.write("frame")
            self.read(
                [value.index, *(column.reset_index(drop=True) for _, column in value.items())]
            )
        elif isinstance(value, pd.Series):
            self.read(("series", value.name, value.index))
            self._read_column(value)
        elif isinstance(value, pd.RangeIndex):
            self.write("rows", value.start, value.stop, value.step)
        elif isinstance(value, pd.Index):
            self.read(("index", list(value.names)))
            self._read_column(pd.Series(value.to_flat_index()))
        elif sparse.issparse(value):
            rows = sparse.csr_matrix(value).sorted_indices()
            self.read((rows.shape, rows.data, rows.indices.astype(int), rows.indptr.astype(int)))
        elif isinstance(value, type | FunctionType | ModuleType):
            self._read_named(value)
        elif _is_dense_tensor(value):
            # Its pickle holds the address of its memory.
            self.read((type(value), str(value.dtype), tuple(value.shape), value.requires_grad))
            flat = value.detach().cpu().contiguous().reshape(-1)
            self._read_array(flat.view(sys.modules["torch"].uint8).numpy())
        elif isinstance(value, CodeType):
            # The names of its variables and instructions are no formulas.
            strings, self.strings = self.strings, set()
            self.read(bytecode.instructions(value))
            self.strings = strings
        else:
            self._read_instance(value)

    def _read_array(self, array: Array) -> None:
        self.write("array", str(array.dtype), array.shape)
        if array.dtype.hasobject or array.dtype.names or array.dtype.kind == "T":
            self.read(array.tolist())
            return
        if array.dtype.kind == "f" and (missing := np.isnan(array)).any():
            array = np.where(missing, np.nan, array)  # A NaN has many bit patterns.
        self.sink.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _read_column(self, column: pd.Series) -> None:
        if isinstance(column.dtype, pd.CategoricalDtype):
            self.read((column.cat.ordered, column.cat.categories, column.cat.codes.to_numpy()))
        elif column.dtype.kind in "mM":
            # Whole seconds and the rest, which do not depend on the unit that they are held in.
            zone = getattr(column.dtype, "tz", None)
            self.write(column.dtype.kind, str(zone))
            times = (column if zone is None else column.dt.tz_convert(None)).to_numpy()
            seconds = times.astype(f"{times.dtype.kind}8[s]")
            self.read((seconds, (times - seconds).astype("m8[ns]")))
        elif isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
            self._read_array(column.to_numpy())
        elif column.dtype.kind != "O" or pd.api.types.infer_dtype(column) in ("string", "boolean"):
            codes, values = pd.factorize(column)
            self.write(column.dtype.kind, values.tolist())
            self._read_array(codes)
        else:
            self.read(column.tolist())

    def _read_instance(self, value: object) -> None:
        cls = type(value)
        if isinstance(value, MethodType):
            self.read((value.__self__, value.__func__))
        elif isinstance(value, BuiltinFunctionType):
            self._note_library(value.__module__)
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            self.read((value.__module__, value.__qualname__, owner))
        elif isinstance(value, property):
            self.read((value.fget, value.fset))
        elif isinstance(value, functools.cached_property):
            self.read(value.func)
        elif isinstance(value, enum.Enum):
            self.read((cls, value.name, value.value))
        elif isinstance(value, logging.Logger) or any(
            value is one for one in (sys.stdout, sys.stderr)
        ):
            self.write("output")
        elif cls is type(os.environ):
            self.write("environment")  # The variables that a fit reads are noted with it.
        elif isinstance(value, staticmethod | classmethod):
            self.read((cls, value.__func__))
        elif isinstance(value, functools.partial):
            self.read((cls, value.func, value.args, value.keywords))
        elif callable(value) and library_of(cls.__module__) and hasattr(value, "__wrapped__"):
            self.read((cls, value.__wrapped__))  # As made by lru_cache or Numba.
            if hasattr(value, "cache_clear") and is_users_code(value):
                self.memoized.append(value)
        else:
            self._read_state(value)

    def _read_state(self, value: object) -> None:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            self._note_library(getattr(value, "__module__", None))
            self.read((type(value), reduced))
            return
        build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(state, dict):
            if hasattr(value, "get_params"):
                state = dict(state)
                for name in MORE_PARAMETERS:
                    if isinstance(state.get(name), dict):
                        state |= state.pop(name)
                inert = (
                    _CATBOOST_INERT if library_of(type(value).__module__) == "catboost" else _INERT
                )
                state = {name: item for name, item in state.items() if name not in inert}
            # A user's subclass has the attributes of its parent in kstack.
            tags = (BY_LOCATION.get((c.__module__, c.__qualname__)) for c in type(value).__mro__)
            if tag := next(filter(None, tags), None):
                first_names = {now: first for first, now in tag.renamed.items()}
                unset = [name for name in tag.added if _has_default(value, name)]
                state = {
                    first_names.get(name, name): item
                    for name, item in state.items()
                    if name not in unset
                }
            state = sorted(state.items(), key=lambda item: str(item[0]))
        self.read((type(value), build, arguments, state, list(items or ()), list(pairs or ())))

    def _note_library(self, module: str | None) -> bool:
        if library := library_of(module):
            self.libraries.add(library)
        return library is not None

    def _read_named(self, value: Any, attributes: Collection[str] | None = None) -> None:
        """Read a class, a function or a module: a library's by name, and the user's in full."""
        if isinstance(value, FunctionType):
            # A decorator copies __module__, so it does not tell whose code this is.
            module, name = value.__globals__.get("__name__", "__main__"), value.__code__.co_qualname
        elif isinstance(value, ModuleType):
            module = name = value.__name__
        else:
            module, name = value.__module__, value.__qualname__
        if self._note_library(module):
            self.write(*_stable_name(module, name))
            if isinstance(value, FunctionType) and not _is_importable(value):
                self._read_closure(value)  # A library made it for the user, as a decorator does.
            elif isinstance(value, type):
                self._note_patches(value)
            return
        self.write(name.rpartition(".")[2])
        self.modules.add(module)
        with self._as_code():
            if isinstance(value, ModuleType):
                self._read_module(vars(value), attributes)
            elif id(value) in self.known:
                self.write("known", self.known[id(value)][0])
            else:
                self.known[id(value)] = len(self.known), value
                (self._read_class if isinstance(value, type) else self._read_function)(value)

    @contextmanager
    def _as_code(self) -> Iterator[None]:
        before, self.sink = self.sink, self.code
        yield
        self.sink = before

    def _read_function(self, function: FunctionType) -> None:
        self.read(
            (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
        )
        self._read_closure(function)
        refs = bytecode.references(function)
        for name, value in sorted(refs.values.items()):
            if name not in _MODULE_METADATA:
                self.covered.add((id(function.__globals__), name))
                self._read_member(name, value, None if name in refs.whole else refs.attributes)
        self._note_indirect(refs, function.__globals__)
        self.may_read |= _may_read(function, refs)

    def _note_indirect(self, refs: bytecode.References, scope: Namespace) -> None:
        """Note the modules that a function passes on, and the patches and formulas that it uses."""
        for module in refs.open_modules:
            if not self._note_library(module.__name__):
                self.indirect.append((vars(module), None))
        used = list(refs.values.values())
        for module, name in refs.taken:
            used.append(value := vars(module).get(name))
            if library_of(module.__name__) is None:
                # The attributes that are taken from a submodule follow it in the list.
                is_value = name in vars(module) and not isinstance(value, ModuleType)
                if is_value and name not in _MODULE_METADATA:
                    self.indirect.append((vars(module), name))
            elif is_users_code(value):
                self.indirect.append((vars(module), name))
            elif isinstance(value, type):
                self._note_patches(value)
        for cls in _TABLE_CLASSES:
            self._note_patches(cls, refs.attributes | refs.strings)
        self.strings |= refs.strings
        if "from_formula" in refs.attributes or any(map(_evaluates_formulas, used)):
            self.formula_scopes.append((scope, r"\w+"))
        elif refs.attributes & {"eval", "query"}:
            # In f"a > @{name}", any other string may supply the name.
            computed = any(re.search(r"@($|[{%])", text) for text in refs.strings)
            self.formula_scopes.append((scope, r"\w+" if computed else r"@(\w+)"))

    def _note_patches(self, cls: type, names: Collection[str] | None = None) -> None:
        """Note the user's methods on a library's class: those in ``names``, or else all."""
        for base in cls.__mro__:
            if base in self.library_classes:
                continue
            if names is None:
                self.library_classes.add(base)
            namespace = vars(base)
            for name in sorted(namespace if names is None else namespace.keys() & names):
                if is_users_code(namespace[name]):
                    self.indirect.append((base, name))

    def _read_closure(self, function: FunctionType) -> None:
        self.read([_content(cell) for cell in function.__closure__ or ()])

    def _read_class(self, cls: type) -> None:
        self.read(cls.__bases__)
        # scikit-learn adds these by itself, and other ones to a class that was sent to a worker.
        for name, value in sorted(vars(cls).items()):
            if type(value).__name__ != REQUEST_METHOD and not _is_metadata(name, value):
                self._read_member(name, value, None)

    def _read_module(self, namespace: Namespace, attributes: Collection[str] | None) -> None:
        if attributes is None:
            self.covered.add((id(namespace), None))
        for name, value in sorted(namespace.items()):
            wanted = attributes is None or name in attributes or name == "__getattr__"
            if wanted and not _is_metadata(name, value):
                self.covered.add((id(namespace), name))
                self._read_member(name, value, attributes)

    def _read_member(self, name: str, value: object, attributes: Collection[str] | None) -> None:
        self.write(name)
        if isinstance(value, ModuleType) and id(value) not in self.open:
            # Of a module, only what the function names: the rest may be edited freely.
            self.open[id(value)] = len(self.open)
            self._read_named(value, attributes)
            del self.open[id(value)]
        else:
            self.read(value)


def _stable_name(module: str, name: str) -> list[str]:
    """A library's class or function by its own name, and one of kstack's by its tag."""
    if (tag := BY_LOCATION.get((module, name))) is None:
        return [module, name]
    return f"kstack.{tag.first_location}".split(":") if tag.first_location else [tag.name]


def _is_dense_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return value.layout is torch.strided and not torch.nn.parameter.is_lazy(value)


def _has_default(value: object, name: str) -> bool:
    attribute, default = getattr(value, name), getattr(type(value), name)
    return type(attribute) is type(default) and bool(attribute == default)


def _may_read(function: FunctionType, refs: bytecode.References) -> bool:
    """Whether a function names a reader, perhaps under an alias."""
    functions = FunctionType | BuiltinFunctionType
    called = {value.__name__ for value in refs.values.values() if isinstance(value, functions)}
    if any(map(_READERS.fullmatch, refs.attributes | called)):
        return True
    return "open" in refs.attributes and bytecode.opens_to_read(function)


def _is_metadata(name: str, value: object) -> bool:
    """Whether an entry of a class or a module is Python's own bookkeeping."""
    special = (name.startswith("__") and name.endswith("__")) or name.startswith("_abc_")
    return name in _ANNOTATIONS or (special and not callable(value))


def _evaluates_formulas(value: object) -> bool:
    if isinstance(value, MethodType):
        return value.__name__ == "from_formula"  # As are those of statsmodels.formula.api.
    if isinstance(value, ModuleType):
        module = value.__name__
    elif isinstance(value, FunctionType):
        module = value.__module__ or ""
    else:
        return False
    return value is pd.eval or module.partition(".")[0] in _FORMULA_LIBRARIES


def _is_importable(value: FunctionType) -> bool:
    found: Any = sys.modules.get(value.__module__) if library_of(value.__module__) else None
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None


def library_of(module_name: str | None) -> str | None:
    """The library that a module belongs to; None for a script, a notebook or the user's module."""
    top = (module_name or "builtins").partition(".")[0]
    if top.startswith("_cython_"):  # The type of a compiled function, which has no file.
        return "builtins"
    if top == "kstack" or top in sys.builtin_module_names:
        return top
    module = sys.modules.get(module_name or "") or sys.modules.get(top)
    location = getattr(module, "__file__", None) or next(
        iter(getattr(module, "__path__", ())), None
    )
    if top == "__main__" or location is None:
        return None
    return top if top in _RELEASED or is_installed(location) else None


def is_users_code(value: object) -> bool:
    """Whether an attribute of a library's class or module is code that the user has put there."""
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__")
    elif isinstance(value, type):
        module = value.__module__
    else:
        holder = METHOD_WRAPPERS.get(type(value).__name__)
        return holder is not None and is_users_code(getattr(value, holder, None))
    # Generated code, such as a named tuple's, belongs to no module.
    return module in sys.modules and library_of(module) is None


@cache
def is_installed(location: str) -> bool:
    """Whether a file is part of Python or of an installed library."""
    path = Path(location).resolve()
    roots = (*_PACKAGES, _PATHS["stdlib"], _PATHS["platstdlib"])
    return "site-packages" in path.parts or any(
        path.is_relative_to(Path(r).resolve()) for r in roots
    )


def version_of(library: str) -> str | None:
    """What tells one install of a library from another. None for Python's and kstack's own."""
    if library == "kstack" or library in sys.stdlib_module_names:
        return None
    module = sys.modules[library]
    version = str(getattr(module, "__version__", ""))
    return version if library in _RELEASED else f"{version}+{_contents(module)}"


@cache
def _contents(module: ModuleType) -> str:
    if hasattr(module, "__path__"):
        files = sorted(file for root in module.__path__ for file in Path(root).rglob("*.py"))
    else:
        files = [Path(module.__file__)] if module.__file__ else []
    digest = sha256()
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
