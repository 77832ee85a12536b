"""Reading a stack that kstack 0.1.0 saved: a pickle of that release's own objects.

They are turned into the record of today's format.
"""

import pickle
from collections.abc import Mapping
from functools import cache
from typing import IO, Any

from kstack._tags import TAGS
from kstack.scoring.metrics import Metric, Scoring, find_metric

_BY_FIRST_LOCATION = {tag.first_location: tag for tag in TAGS if tag.first_location}
#: The classes that only held the stack together. Their attributes go into the record.
_CONTAINERS = (
    *("exchange.saved:Saved", "exchange.sample:Sample", "engine.run:Plan"),
    *("engine.layout:Layout", "engine.layout:Level", "engine.layout:Search"),
    *("engine.assemble:Models", "problem.problem:Problem", "problem.predictions:Predictions"),
)


class _Container:
    """Stands in for any of `_CONTAINERS`."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        location = f"{module.removeprefix('kstack.')}:{name}"
        if module.startswith("kstack.") and location in _CONTAINERS:
            return _Container
        if not module.startswith("kstack.") or location not in _BY_FIRST_LOCATION:
            return super().find_class(module, name)
        tag = _BY_FIRST_LOCATION[location]
        found = tag.resolve()
        return _migrating(found, tag.name) if tag.renamed or found is Scoring else found


@cache
def _migrating(cls: type, tag_name: str) -> type:
    """A subclass whose instances become those of ``cls`` once they are given their old state."""
    renamed = next(tag.renamed for tag in TAGS if tag.name == tag_name)

    def set_state(self: object, state: Mapping[str, Any]) -> None:
        if type(self).__base__ is cls:  # Otherwise it is of the user's own subclass.
            object.__setattr__(self, "__class__", cls)
        if cls is Scoring:
            state = vars(_scoring(state))
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    return type(cls.__name__, (cls,), {"__setstate__": set_state})


def _scoring(state: Mapping[str, Any]) -> Scoring:
    """Build a metric afresh, since its formula was saved as bytecode of perhaps another Python."""
    metric, formula = state["name"], state["formula"]
    if state["labelled"]:
        func = formula.__closure__[0].cell_contents
        metric = Metric(func, greater_is_better=state["greater_is_better"], needs=state["needs"])
    return find_metric(metric, weighted="weights" in formula.__code__.co_varnames)


def read_record(file: IO[bytes]) -> dict[str, Any]:
    """The record for the pickle that follows a header of format 1."""
    saved = _Unpickler(file).load()
    plan = saved.plan
    levels = (plan.asked or plan.layout).levels
    finished = {name for level in plan.layout.levels for name in level.members}
    files = [str(saved.sample.path)] if saved.sample and saved.sample.path else []
    tuned = set()
    for level in levels:
        for name, searches in level.searches.items():
            tuned |= {name for search in searches if search.won}
            tuned |= {trial for search in searches for trial in search.trials}
    return {
        "stack": _pick(saved, "author verbose") | {"files": files},
        "results": {
            "skipped": [name for level in levels for name in level.members if name not in finished]
        },
        "definition": _pick(plan, "cv seed mode holdout") | {"tuned": frozenset(tuned)},
        "dataset": _pick(
            plan.problem, "X X_test targets metric ids test_ids groups group_names weights reserved"
        ),
        "levels": [
            _pick(level, "members inputs passthrough cv") | {"nested": False} for level in levels
        ],
        "predictions": [_predictions(member) for member in saved.results.values()],
        "models": {
            name: [_ensemble(models) for models in member.models]
            for name, member in saved.results.items()
            if member.models is not None
        },
        "sample": saved.sample and _pick(saved.sample, "table name"),
    }


def _predictions(old: Any) -> dict[str, Any]:
    names = "name oof test kind folds source threshold weights seconds notes caveats by_split"
    return _pick(old, names) | {"fitted_decision": vars(old).get("decision")}


def _ensemble(old: Any) -> dict[str, Any]:
    renamed = {"thread_safe": old.suit_threads, "spec": old.recipe, "reads": {}}
    return _pick(old, "models log code") | renamed


def _pick(old: object, names: str) -> dict[str, Any]:
    return {name: getattr(old, name) for name in names.split()}
