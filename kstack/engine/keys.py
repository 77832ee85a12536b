"""Cache keys, and the reason that a member's keys have changed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import pandas as pd
import sklearn

from kstack.engine.fingerprint import Fingerprint, UnreadableError, fingerprint
from kstack.problem.job import Job
from kstack.problem.problem import Problem

#: A fixed part of every key in cache format 1. `numerics.VERSIONS` has the parts that change.
_FORMAT_1 = {"kstack's numerics": "2"}
#: scikit-learn's global settings that change what a pipeline computes.
_CONFIG = ("transform_output", "enable_metadata_routing", "sparse_interface")


def digest(*parts: Any) -> str:
    """A digest of values that JSON can hold."""
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Digests:
    """Digests of data that many units share. Each object is read once."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}

    def __call__(self, value: Any) -> str:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, fingerprint(value).parameters
        return self._seen[id(value)][1]


class Places(Digests):
    """Tells objects apart without reading them, which is enough for keys that are not stored."""

    def __call__(self, value: Any) -> str:
        return self._seen.setdefault(id(value), (value, str(id(value))))[1]


def table_digest(problem: Problem, digests: Digests) -> str:
    """What tells apart the tables that share a cache."""
    targets = [digests(target.y) for target in problem.targets]
    try:
        return digest(targets, digests(problem.X), digests(problem.X_test))
    except UnreadableError:
        return digest(targets)


@dataclass(frozen=True)
class Identity:
    """All that the fits of one job depend on, apart from their rows and their seed."""

    recipe: Fingerprint
    #: A digest for each aspect that can be named as the reason for a refit.
    aspects: dict[str, Any]

    @classmethod
    def of(cls, job: Job, digests: Digests) -> "Identity":
        recipe, target, config = fingerprint(job.recipe), job.target, sklearn.get_config()
        data = [digests(part) for part in (*job.data(), target.y, target.classes, job.weights)]
        if recipe.code:
            # The user's code can tell apart what a library cannot, such as the units of a date.
            frames = [part for part in job.data() if isinstance(part, pd.DataFrame)]
            data += [str(dtype) for frame in frames for dtype in frame.dtypes]
        return cls(
            recipe,
            {
                "parameters": digest(recipe.parameters, job.log, [config.get(k) for k in _CONFIG]),
                "code": recipe.code,
                "data": digest(data, target.task),
                "libraries": {**recipe.libraries, **_FORMAT_1},
            },
        )


def reasons(before: Mapping[str, Any], now: Mapping[str, Any], upper: bool) -> Sequence[str]:
    """What differs between two runs of a member, in words."""
    words = {
        "parameters": "its parameters",
        "code": "its code",
        "data": "the predictions or data that it sees" if upper else "its data",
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
