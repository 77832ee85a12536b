"""The levels of a stack: which members there are, and what each level sees."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from kstack.combiners.base import Combiner
from kstack.engine.copying import copy_member
from kstack.messages import KstackError, count, some, suggest
from kstack.models.anatomy import describe, last_step
from kstack.models.model import Model
from kstack.problem.folds import Folds
from kstack.problem.imported import Imported

Member: TypeAlias = Model | Combiner | Imported


@dataclass(frozen=True)
class Search:
    """What one call of `Stack.tune` did to a member."""

    #: A digest of the space.
    space: str
    before: Member
    won: bool
    #: The members that it added.
    trials: tuple[str, ...]


@dataclass(frozen=True)
class Level:
    """One level. Without ``inputs``, it sees all the members of the level below."""

    members: Mapping[str, Member]
    inputs: tuple[str, ...] | None = None
    passthrough: bool = False
    #: Its own folds, or how many to make.
    cv: Folds | int | None = None
    #: The searches that each member has been through, in order.
    searches: Mapping[str, Sequence[Search]] = field(default_factory=dict)
    #: The class and parameters that each member had at the last run.
    fitted_as: Mapping[str, Any] | None = None

    @property
    def trials(self) -> set[str]:
        """The members that tuning added."""
        return {name for own in self.searches.values() for one in own for name in one.trials}

    @property
    def tuned(self) -> set[str]:
        """The members that tuning selected."""
        won = {name for name, own in self.searches.items() if any(one.won for one in own)}
        return won | self.trials

    def undoing(self, name: str, start: int = 0) -> "Level":
        """The level as it was before a member's searches, from the one numbered ``start`` on."""
        searches = self.searches.get(name, ())
        if not (undone := searches[start:]):
            return self
        added = {trial for one in undone for trial in one.trials}
        members = {own: member for own, member in self.members.items() if own not in added}
        members |= {name: undone[0].before} if name in members else {}
        return replace(self, members=members, searches={**self.searches, name: searches[:start]})

    @property
    def own(self) -> dict[str, Model | Combiner]:
        """The members that the stack fits."""
        return {name: one for name, one in self.members.items() if not isinstance(one, Imported)}

    @property
    def imports(self) -> dict[str, Imported]:
        return {name: one for name, one in self.members.items() if isinstance(one, Imported)}


@dataclass(frozen=True)
class Layout:
    """The levels, numbered from 1. A change returns a new layout, or fails harmlessly."""

    levels: tuple[Level, ...] = ()

    def __iter__(self) -> Iterator[tuple[int, Level]]:
        return enumerate(self.levels, 1)

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, number: int) -> Level:
        if number not in range(1, len(self) + 1):
            raise KstackError(
                f"There is no level {number!r}: the stack has {count(len(self), 'level')}, "
                "numbered from 1. Add one with add_level()."
            )
        return self.levels[number - 1]

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The level of each member."""
        return {name: number for number, level in self for name in level.members}

    def number_of(self, name: str) -> int:
        if name not in self.numbers:
            hint = suggest(name, self.numbers) if self.numbers else "Call add_level() first."
            raise KstackError(f"The stack has no member {name!r}. {hint}")
        return self.numbers[name]

    def member(self, name: str) -> Member:
        return self[self.number_of(name)].members[name]

    def as_fitted(self) -> "Layout":
        """The layout with its members' parameters noted, since the user may go on to edit them."""
        levels = (
            replace(level, fitted_as={name: _describe(one) for name, one in level.own.items()})
            for level in self.levels
        )
        return Layout(tuple(levels))

    def description(self, name: str) -> Any:
        """The class and parameters that a member's results come from, as plain JSON values."""
        fitted_as = self[self.number_of(name)].fitted_as or {}
        return fitted_as[name] if name in fitted_as else _describe(self.member(name))

    def place_for(self, members: Mapping[str, Member]) -> int:
        """The level with exactly these names, as when a cell is run twice; or else a new one."""
        same = (number for number, level in self if set(level.own) - level.trials == set(members))
        return next(same, len(self) + 1)

    def seen_by(self, number: int) -> Sequence[str]:
        """The names of the members that a level learns from."""
        inputs = self[number].inputs
        if inputs is None:
            return list(self[number - 1].members) if number > 1 else []
        lower = [name for name, level in self.numbers.items() if level < number]
        for name in inputs:
            if name not in lower:
                hint = suggest(name, lower) if lower else "Level 1 sees only the features."
                raise KstackError(
                    f"inputs= of level {number} names {name!r}, which is on no lower level. {hint}"
                )
        return inputs

    def with_level(self, number: int, level: Level) -> "Layout":
        """Replace a level, or add the next one."""
        if number != len(self) + 1:
            self[number]
        taken = {n: at for n, at in self.numbers.items() if n in level.members and at != number}
        if taken:
            at = min(taken.values())
            raise KstackError(
                f"Level {at} already has {some([n for n in taken if taken[n] == at])}. To replace "
                f"members there, pass level={at}; otherwise choose other names."
            )
        return Layout((*self.levels[: number - 1], level, *self.levels[number:]))

    def with_own(self, number: int, level: Level) -> "Layout":
        """As `with_level`, but the level keeps its imports."""
        imports = self[number].imports if number != len(self) + 1 else {}
        if clash := imports.keys() & level.members.keys():
            raise KstackError(f"Level {number} has imported {some(clash)}. Choose other names.")
        return self.with_level(number, replace(level, members={**level.members, **imports}))

    def with_members(self, number: int, members: Mapping[str, Member]) -> "Layout":
        """Add members to a level, or replace those with the same names."""
        level = Level({}) if number == len(self) + 1 else self[number]
        for name in members:
            level = level.undoing(name)
        return self.with_level(number, replace(level, members={**level.members, **members}))

    def before_tuning(self, name: str, space: str) -> "Layout":
        """The layout with a search of this space undone, so that a cell run twice repeats it."""
        number = self.number_of(name)
        spaces = [one.space for one in self[number].searches.get(name, ())]
        start = spaces.index(space) if space in spaces else len(spaces)
        return self.with_level(number, self[number].undoing(name, start))

    def with_tuned(
        self, name: str, space: str, winner: Member | None, trials: Mapping[str, Member]
    ) -> "Layout":
        """The layout with a member's best setting, if it was beaten, and some further trials."""
        number = self.number_of(name)
        level = self[number]
        added = {_free(wish, self.numbers): member for wish, member in trials.items()}
        search = Search(space, level.members[name], winner is not None, tuple(added))
        members = {**level.members, name: winner or level.members[name], **added}
        searches = {**level.searches, name: (*level.searches.get(name, ()), search)}
        return self.with_level(number, replace(level, members=members, searches=searches))

    def without(self, *names: str) -> "Layout":
        """Drop members, also from any inputs, and any level that this leaves empty at the top."""
        for name in names:
            self.number_of(name)
        levels = [
            replace(
                level,
                members={own: member for own, member in level.members.items() if own not in names},
                inputs=level.inputs and tuple(own for own in level.inputs if own not in names),
            )
            for level in self.levels
        ]
        while levels and not levels[-1].members:
            levels.pop()
        return Layout(tuple(levels))


def as_member(name: str, model: Any) -> Member:
    """A copy of what was passed for one member."""
    if not isinstance(name, str) or not name:
        raise KstackError(f"A member's name must be text, and {name!r} is not.")
    if isinstance(model, Model) and isinstance(model.estimator, Combiner):
        raise KstackError(f"{name!r} is a combiner inside a Model. Pass the combiner as it is.")
    return copy_member(model if isinstance(model, Model | Combiner) else Model(model))


def as_members(models: Any) -> dict[str, Member]:
    """What was passed for a level. The members of a list are named after their classes."""
    if isinstance(models, Mapping):
        models = list(models.items())
    elif not isinstance(models, list | tuple):
        models = [models]
    if not models:
        raise KstackError("A level needs at least one member.")
    members: dict[str, Member] = {}
    for item in models:
        name, model = item if isinstance(item, tuple) else (_free_name(item, members), item)
        if name in members:
            raise KstackError(f"Two members are called {name!r}. Rename one.")
        members[name] = as_member(name, model)
    return members


def _describe(member: Member) -> Any:
    return describe(member.estimator if isinstance(member, Model) else member)


def _free_name(model: Any, taken: Mapping[str, Member]) -> str:
    estimator = last_step(model.estimator if isinstance(model, Model) else model)
    base = re.sub(r"(?<=.)(Classifier|Regressor)$", "", type(estimator).__name__)
    return _free(base.lower(), taken)


def _free(base: str, taken: Collection[str]) -> str:
    names = (base if k == 1 else f"{base}_{k}" for k in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
