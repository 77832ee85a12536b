"""A saved stack: a header line, and then a pickle of one record. It is for its owner only.

The record holds plain values around the fitted models, and names kstack's classes by their tags.
docs/notebooks.md describes it.
"""

import json
import pickle
import platform
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias

import cloudpickle

from kstack._pickling import UNPICKLABLE
from kstack._tags import BY_LOCATION, TAGS
from kstack._typing import FilePath
from kstack.data.dataset import Dataset
from kstack.data.tables import example_rows
from kstack.data.writers import written_atomically
from kstack.engine.backends import pickling_by_value
from kstack.engine.fingerprint import UnreadableError, fingerprint
from kstack.engine.levels import Definition, Level, Levels
from kstack.engine.predict import refuse_edited_code
from kstack.engine.results import FoldEnsemble, Results
from kstack.exceptions import KstackError
from kstack.io.submission import Sample
from kstack.members.model import Model
from kstack.messages import notice
from kstack.scoring.metrics import Scoring
from kstack.scoring.predictions import Predictions
from kstack.version import __version__

FORMAT = 2
_MAGIC = b"kstack saved stack "
_LIBRARIES = ("numpy", "pandas", "sklearn", "xgboost", "lightgbm", "catboost")
_CODE = (type, FunctionType)
#: The attributes that the record holds for each kind of object.
_STACK = ("author", "verbose", "files")
_RESULTS = ("skipped", "duplicates", "parameters")
_DEFINITION = ("cv", "seed", "mode", "holdout", "tuned")
_DATASET = (
    *("X", "X_test", "targets", "metric", "ids", "test_ids", "groups", "group_names", "weights"),
    *("reserved", "types", "shift", "time", "id_parts", "test_keys", "has_pos_label"),
    *("meta", "meta_test", "target_weights"),
)
_LEVEL = ("members", "inputs", "passthrough", "cv", "nested", "all_targets")
_PREDICTIONS = (
    *("name", "oof", "test", "kind", "folds", "source", "threshold", "weights", "seconds"),
    *("notes", "caveats", "by_split", "fitted_decision", "weights_by_target", "n_seeds"),
)
_ENSEMBLE = ("models", "log", "thread_safe", "spec", "code", "reads")
_SAMPLE = ("table", "name")

Record: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class SavedStack:
    """All of a stack but its cache folders and its cores, which belong to a machine."""

    results: Results
    sample: Sample | None
    author: str | None
    verbose: bool
    #: The absolute paths of the files that it was read from.
    files: Sequence[str] = ()

    def with_test(self, test: object) -> "SavedStack":
        """The stack on other test rows, which no member has predicted yet."""
        dataset = self.results.dataset.with_test(test, "The test table", for_submission=True)
        predictions = {
            name: replace(member, test=None, dataset=dataset)
            for name, member in self.results.predictions.items()
        }
        definition = replace(self.results.definition, dataset=dataset)
        results = replace(self.results, definition=definition, predictions=predictions)
        sample = self.sample
        if sample and dataset.test_ids is not None:
            sample = replace(sample, table=sample.table.iloc[:0])  # Only its header still holds.
        return replace(self, results=results, sample=sample)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names kstack's code by its tags, and leaves out its bytecode, which suits only one Python."""

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, _CODE):
            return None
        tag = BY_LOCATION.get((value.__module__, value.__qualname__))
        return None if tag is None else tag.name

    def reducer_override(self, value: object) -> object:
        if isinstance(value, Scoring):
            return value.reduce_portably()
        return super().reducer_override(value)


@cache
def _resolve_tag(name: str) -> object:
    for tag in TAGS:
        if tag.name == name:
            return tag.resolve()
    raise pickle.UnpicklingError(f"it holds a {name}, which needs a later kstack")


class _Unpickler(pickle.Unpickler):
    persistent_load = staticmethod(_resolve_tag)


def is_saved_stack(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def write_stack(stack: SavedStack, path: FilePath) -> None:
    """Write all but the training features, which would be most of the file."""
    refuse_edited_code(stack.results, stack.results.models)
    modules = _user_modules(stack.results.definition)
    header = {"format": FORMAT, "kstack": __version__, "versions": _versions(bool(modules))}
    with written_atomically(path) as draft, draft.open("wb") as file, pickling_by_value(modules):
        file.write(_MAGIC + json.dumps(header).encode() + b"\n")
        try:
            _Pickler(file, protocol=5).dump(_to_record(stack))
        except UNPICKLABLE as error:
            raise KstackError(
                f"A member holds something that cannot be saved ({error}). Leave that out of its "
                "state with __getstate__, or remove the member."
            ) from error


def read_stack(path: FilePath) -> SavedStack:
    """Read a saved stack of any format."""
    if not Path(path).expanduser().is_file():
        raise KstackError(f"There is no file {path} (working folder: {Path.cwd()}).")
    with Path(path).expanduser().open("rb") as file:
        version, then = _read_header(file.readline(10_000), path)
        if then.get("Python", _python()) != _python():
            raise KstackError(
                f"{path} holds your own classes or functions as Python {then['Python']} compiled "
                f"them, and this is Python {_python()}. Save and load it with the same Python."
            )
        try:
            if version == 1:
                from kstack.io.saved_format_1 import read_record

                record = read_record(file)
            else:
                record = _Unpickler(file).load()
        except (*UNPICKLABLE, pickle.UnpicklingError, EOFError, ImportError, ValueError) as error:
            raise KstackError(
                f"Cannot load {path} ({error}). Copy it again if it is cut short, and install "
                f"the libraries that it was saved with: {_listed(then)}."
            ) from error
    now = _versions(False)
    if changed := {name: old for name, old in then.items() if now.get(name, old) != old}:
        notice(f"{path} was saved with {_listed(changed)}. Other versions may predict otherwise.")
    return _from_record(record)


def _to_record(stack: SavedStack) -> Record:
    results, dataset = stack.results, stack.results.dataset
    predictions = {
        # Fitted now, so that a loaded stack predicts at once.
        name: replace(one, fitted_decision=one.decision) if name in results.models else one
        for name, one in results.predictions.items()
    }
    return {
        "stack": _attributes(stack, _STACK),
        "results": _attributes(results, _RESULTS),
        "definition": _attributes(results.definition, _DEFINITION),
        "dataset": _attributes(dataset, _DATASET) | {"X": example_rows(dataset.X)},
        "levels": [_attributes(level, _LEVEL) for _, level in results.definition.levels],
        "predictions": [_attributes(member, _PREDICTIONS) for member in predictions.values()],
        "models": {
            name: [_attributes(ensemble, _ENSEMBLE) for ensemble in ensembles]
            for name, ensembles in results.models.items()
        },
        "sample": stack.sample and _attributes(stack.sample, _SAMPLE),
    }


def _attributes(value: object, names: Sequence[str]) -> Record:
    return {name: getattr(value, name) for name in names}


def _from_record(record: Record) -> SavedStack:
    dataset = Dataset(**record["dataset"], has_features=False)
    levels = Levels(tuple(Level(**level) for level in record["levels"]))
    results = Results(
        Definition(dataset=dataset, levels=levels, **record["definition"]),
        predictions={
            member["name"]: Predictions(dataset=dataset, **member)
            for member in record["predictions"]
        },
        models={
            name: [FoldEnsemble(**ensemble) for ensemble in ensembles]
            for name, ensembles in record["models"].items()
        },
        **record["results"],
    )
    sample = record["sample"] and Sample(**record["sample"])
    return SavedStack(results, sample, **record["stack"])


def _read_header(line: bytes, path: FilePath) -> tuple[int, dict[str, str]]:
    """The format, and the versions of the libraries that it was saved with."""
    header = None
    with suppress(ValueError):
        header = json.loads(line.removeprefix(_MAGIC)) if line.startswith(_MAGIC) else None
    if not isinstance(header, dict):
        raise KstackError(f"{path} is not a saved stack. Make one with stack.save(path).")
    if header.get("format") not in (1, FORMAT):
        raise KstackError(
            f"{path} has format {header.get('format')}, and this kstack reads up to "
            f"format {FORMAT}. Upgrade kstack."
        )
    return header["format"], dict(header["versions"])


def _user_modules(definition: Definition) -> set[str]:
    """The user's modules whose code the stack holds."""
    modules: set[str] = set()
    members = [one for _, level in definition.levels for one in level.to_fit.values()]
    for one in (definition.dataset.metric, *members):
        with suppress(UnreadableError):
            parts = (one.estimator, one.fit_params, one.train_on) if isinstance(one, Model) else one
            modules |= fingerprint(parts).modules
    return modules


def _versions(with_python: bool) -> dict[str, str]:
    found = {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    return found | ({"Python": _python()} if with_python else {})


def _python() -> str:
    return ".".join(platform.python_version_tuple()[:2])


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
