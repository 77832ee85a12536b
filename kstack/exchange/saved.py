"""A saved stack: a line that says what it is, and then a pickle. It is for its owner only."""

import json
import pickle
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from kstack.engine.apply import fill_tests, refuse_edited
from kstack.engine.fingerprint import UnreadableError, fingerprint
from kstack.engine.layout import Layout
from kstack.engine.parcel import UNPICKLABLE, by_value
from kstack.engine.run import Plan
from kstack.exchange.sample import Sample
from kstack.messages import KstackError, notice
from kstack.models.model import Model
from kstack.problem.files import written_atomically
from kstack.problem.metrics import Scoring
from kstack.problem.predictions import Predictions
from kstack.problem.tables import specimen
from kstack.problem.types import FilePath
from kstack.version import __version__

FORMAT = 1
_MAGIC = b"kstack saved stack "
_LIBRARIES = ("numpy", "pandas", "sklearn", "xgboost", "lightgbm", "catboost")


@dataclass(frozen=True)
class Saved:
    """All of a stack but its cache folders and its cores, which belong to a machine."""

    plan: Plan
    results: dict[str, Predictions]
    sample: Sample | None
    author: str | None
    verbose: bool
    #: The absolute paths of the files that it was read from.
    files: tuple[str, ...] = ()

    def with_test(self, test: Any, final: str, cores: int) -> "Saved":
        """The stack on other test rows, predicted by ``final`` and by what it needs."""
        problem = self.plan.problem.with_test(test, "The test table", for_submission=True)
        plan = replace(self.plan, problem=problem)
        results = {name: own.with_test(None, problem) for name, own in self.results.items()}
        results |= fill_tests(plan, results, [final], cores)
        sample = self.sample
        if sample and problem.test_ids is not None:
            sample = replace(sample, table=sample.table.iloc[:0])  # Only its header still holds.
        return replace(self, plan=plan, results=results, sample=sample)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out kstack's own bytecode, which would suit only one Python."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Scoring):
            return value.reduce_portably()
        return super().reducer_override(value)


def is_saved_stack(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def save(saved: Saved, path: FilePath) -> None:
    """Write all but the training features, which would be most of the file."""
    refuse_edited(saved.results)
    problem = replace(saved.plan.problem, X=specimen(saved.plan.problem.X), has_features=False)
    results = {name: own.with_test(own.test, problem) for name, own in saved.results.items()}
    # A Path that Python 3.13 pickled does not load on 3.12, nor one from Linux on Windows.
    sample = saved.sample and replace(saved.sample, path=None)
    saved = replace(
        saved, plan=replace(saved.plan, problem=problem), results=results, sample=sample
    )
    modules = _own_modules(saved.plan.whole, saved.plan.problem.metric)
    header = {"format": FORMAT, "kstack": __version__, "versions": _versions(bool(modules))}
    with written_atomically(path) as draft, draft.open("wb") as file, by_value(modules):
        file.write(_MAGIC + json.dumps(header).encode() + b"\n")
        try:
            _Pickler(file, protocol=5).dump(saved)
        except UNPICKLABLE as error:
            raise KstackError(
                f"A member holds something that cannot be saved ({error}). Leave that out of its "
                "state with __getstate__, or remove the member."
            ) from error


def read(path: FilePath) -> Saved:
    if not Path(path).expanduser().is_file():
        raise KstackError(f"There is no file {path} (working folder: {Path.cwd()}).")
    with Path(path).expanduser().open("rb") as file:
        then = _read_header(file.readline(10_000), path)
        if then.get("Python", _python()) != _python():
            raise KstackError(
                f"{path} holds your own classes or functions as Python {then['Python']} compiled "
                f"them, and this is Python {_python()}. Save and load it with the same Python."
            )
        try:
            saved: Saved = pickle.load(file)
        except (*UNPICKLABLE, pickle.UnpicklingError, EOFError, ImportError, ValueError) as error:
            raise KstackError(
                f"Cannot load {path} ({error}). Copy it again if it is cut short, and install "
                f"the libraries that it was saved with: {_listed(then)}."
            ) from error
    now = _versions(False)
    if changed := {name: old for name, old in then.items() if now.get(name, old) != old}:
        notice(f"{path} was saved with {_listed(changed)}. Other versions may predict otherwise.")
    return saved


def _read_header(line: bytes, path: FilePath) -> dict[str, str]:
    """The versions of the libraries that it was saved with."""
    header = None
    with suppress(ValueError):
        header = json.loads(line.removeprefix(_MAGIC)) if line.startswith(_MAGIC) else None
    if not isinstance(header, dict):
        raise KstackError(f"{path} is not a saved stack. Make one with stack.save(path).")
    if header.get("format") != FORMAT:
        raise KstackError(
            f"{path} has format {header.get('format')}, and this kstack reads format {FORMAT}. "
            "Upgrade kstack."
        )
    return dict(header["versions"])


def _own_modules(layout: Layout, metric: Any) -> set[str]:
    """The user's modules whose code the stack holds."""
    modules: set[str] = set()
    members = [one for _, level in layout for one in level.own.values()]
    for one in (metric, *members):
        with suppress(UnreadableError):
            parts = (one.estimator, one.fit_params) if isinstance(one, Model) else one
            modules |= fingerprint(parts).modules
    return modules


def _versions(with_python: bool) -> dict[str, str]:
    found = {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    return found | ({"Python": _python()} if with_python else {})


def _python() -> str:
    return ".".join(platform.python_version_tuple()[:2])


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
