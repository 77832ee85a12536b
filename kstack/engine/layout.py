"""The levels of a stack: which members there are, and what each level sees."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, TypeAlias

from kstack.combiners.base import Combiner
from kstack.messages import KstackError, count, some, suggest
from kstack.models.anatomy import last_step
from kstack.models.model import Model
from kstack.problem.folds import Folds
from kstack.problem.imported import Imported

Member: TypeAlias = Model | Combiner | Imported


@dataclass(frozen=True)
class Level:
    """One level. Without ``inputs``, it sees all the members of the level below."""

    members: Mapping[str, Member]
    inputs: tuple[str, ...] | None = None
    passthrough: bool = False
    #: Its own folds, or how many to make.
    cv: Folds | int | None = None
    #: For each member that tuning selected, the one that was tuned: itself, or another.
    tuned: Mapping[str, str] = field(default_factory=dict)
    #: For a member that was tuned: each space that was searched, and what it was before that.
    history: Mapping[str, Mapping[str, Member]] = field(default_factory=dict)

    @property
    def given(self) -> set[str]:
        """The names of the stack's own members, less the trials that tuning added."""
        return {name for name in self.own if self.tuned.get(name, name) == name}

    def forgetting(self, names: Collection[str]) -> "Level":
        """The level with no record of how some members were tuned."""
        return replace(
            self,
            tuned={name: of for name, of in self.tuned.items() if name not in names},
            history={name: own for name, own in self.history.items() if name not in names},
        )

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

    @property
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

    def place_for(self, members: Mapping[str, Member]) -> int:
        """The level with exactly these names, as when a cell is run twice; or else a new one."""
        same = (number for number, level in self if level.given == set(members))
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
        level = Level({}) if number == len(self) + 1 else self[number].forgetting(members)
        return self.with_level(number, replace(level, members={**level.members, **members}))

    def before_tuning(self, name: str, space: str) -> "Layout":
        """The layout with a search of this space undone, so that a cell run twice repeats it."""
        number = self.number_of(name)
        level, history = self[number], self[number].history.get(name, {})
        if space not in history:
            return self
        earlier = dict(takewhile(lambda step: step[0] != space, history.items()))
        trials = [own for own, of in level.tuned.items() if of == name != own]
        level = self.without(*trials)[number].forgetting([name])
        changed = any(member is not history[space] for member in earlier.values())
        level = replace(
            level,
            members={**level.members, name: history[space]},
            tuned={**level.tuned, **({name: name} if changed else {})},
            history={**level.history, name: earlier},
        )
        return self.without(*trials).with_level(number, level)

    def with_tuned(
        self, name: str, space: str, winner: Member | None, trials: Mapping[str, Member]
    ) -> "Layout":
        """The layout with a member's best setting, if it was beaten, and some further trials."""
        number = self.number_of(name)
        level, new = self[number], {name: winner} if winner else {}
        for wish, member in trials.items():
            new[_free(wish, self.numbers)] = member
        history = {**level.history.get(name, {}), space: level.members[name]}
        level = replace(
            level,
            members={**level.members, **new},
            tuned={**level.tuned, **dict.fromkeys(new, name)},
            history={**level.history, name: history},
        )
        return self.with_level(number, level)

    def without(self, *names: str) -> "Layout":
        """Drop members, also from any inputs, and any level that this leaves empty at the top."""
        for name in names:
            self.number_of(name)
        levels = [
            replace(
                level.forgetting(names),
                members={own: member for own, member in level.members.items() if own not in names},
                inputs=level.inputs and tuple(own for own in level.inputs if own not in names),
            )
            for level in self.levels
        ]
        while levels and not levels[-1].members:
            levels.pop()
        return Layout(tuple(levels))


def as_member(name: str, model: Any) -> Member:
    """What was passed for one member."""
    if not isinstance(name, str) or not name:
        raise KstackError(f"A member's name must be text, and {name!r} is not.")
    if isinstance(model, Model) and isinstance(model.estimator, Combiner):
        raise KstackError(f"{name!r} is a combiner inside a Model. Pass the combiner as it is.")
    return model if isinstance(model, Model | Combiner) else Model(model)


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


def _free_name(model: Any, taken: Mapping[str, Member]) -> str:
    estimator = last_step(model.estimator if isinstance(model, Model) else model)
    base = re.sub(r"(?<=.)(Classifier|Regressor)$", "", type(estimator).__name__)
    return _free(base.lower(), taken)


def _free(base: str, taken: Collection[str]) -> str:
    names = (base if k == 1 else f"{base}_{k}" for k in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
