"""The definition of a stack: its levels, their members and what each sees. No run changes it."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

from kstack._typing import Estimator
from kstack.combiners.base import Combiner
from kstack.data.dataset import Dataset
from kstack.data.folds import Folds, holdout_folds, make_folds
from kstack.engine.copying import copy_member
from kstack.exceptions import KstackError
from kstack.members.base import LevelData, Member, Prepared
from kstack.members.combiner import CombinerMember
from kstack.members.imported import Imported
from kstack.members.introspection import describe, function_name, is_function, keywords, last_step
from kstack.members.model import Model
from kstack.messages import count, some, suggest

AnyMember: TypeAlias = Model | Combiner | Imported
#: What a user passes for one member, and for a level.
MemberLike: TypeAlias = Model | Combiner | Estimator | Callable[..., object]
LevelLike: TypeAlias = (
    MemberLike | Mapping[str, MemberLike] | Sequence[MemberLike | tuple[str, MemberLike]]
)
Mode: TypeAlias = Literal["stacking", "blending"]


@dataclass(frozen=True)
class Level:
    """One level. Without ``inputs``, it sees all the members of the level below."""

    members: Mapping[str, AnyMember]
    inputs: tuple[str, ...] | None = None
    passthrough: bool = False
    #: Its own folds, or how many to make.
    cv: Folds | int | None = None
    #: None leaves it to `Definition.needs_nesting`.
    nested: bool | None = None
    all_targets: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.nested, bool | None):
            raise KstackError(f"nested={self.nested!r} must be True, False or None.")

    @property
    def to_fit(self) -> dict[str, Model | Combiner]:
        """The members that the stack fits."""
        return {name: one for name, one in self.members.items() if not isinstance(one, Imported)}

    @property
    def imports(self) -> dict[str, Imported]:
        return {name: one for name, one in self.members.items() if isinstance(one, Imported)}


@dataclass(frozen=True)
class Levels:
    """The levels, numbered from 1. A change returns new levels, or fails harmlessly."""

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

    @cached_property
    def members(self) -> dict[str, AnyMember]:
        """All the members, from level 1 up."""
        return {name: member for _, level in self for name, member in level.members.items()}

    def member(self, name: str) -> AnyMember:
        return self[self.number_of(name)].members[name]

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

    def teachers_of(self, name: str) -> Sequence[str]:
        member = self.member(name)
        return member.teachers if isinstance(member, Model) else ()

    def with_students(self, names: Collection[str]) -> set[str]:
        """Some members, and all that learn their pseudo-labels, directly or not."""
        found = set(names)
        while students := {
            name for name in self.members.keys() - found if found & set(self.teachers_of(name))
        }:
            found |= students
        return found

    def stages(self, number: int) -> list[list[str]]:
        """The names that a level fits, in groups: each student comes after its teachers."""
        waiting, stages = list(self[number].to_fit), []
        for name in waiting:
            for teacher in self.teachers_of(name):
                self._check_teacher(name, teacher)
        while names := set(waiting):
            stage = [name for name in waiting if names.isdisjoint(self.teachers_of(name))]
            if not stage:
                raise KstackError(
                    f"The pseudo_labels= of {some(waiting)} go round in a circle. Name a teacher "
                    "that is fitted without them."
                )
            stages.append(stage)
            later = names.difference(stage)
            waiting = [name for name in waiting if name in later]
        return stages

    def _check_teacher(self, student: str, teacher: str) -> None:
        start = f"pseudo_labels= of {student!r} names {teacher!r}"
        if teacher not in self.members:
            raise KstackError(f"{start}, which is no member. {suggest(teacher, self.members)}")
        if isinstance(self.members[teacher], Imported):
            raise KstackError(
                f"{start}, an import. Its test predictions are a mean over all folds, so they "
                "carry every label. Name a member that the stack fits."
            )
        if self.numbers[teacher] > self.numbers[student]:
            raise KstackError(
                f"{start}, which is on a higher level. Put the student on a level above that one, "
                "with passthrough=True."
            )

    def with_level(self, number: int, level: Level) -> "Levels":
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
        return Levels((*self.levels[: number - 1], level, *self.levels[number:]))

    def with_level_keeping_imports(self, number: int, level: Level) -> "Levels":
        """As `with_level`, but the level keeps its imports."""
        imports = self[number].imports if number != len(self) + 1 else {}
        if clash := imports.keys() & level.members.keys():
            raise KstackError(f"Level {number} has imported {some(clash)}. Choose other names.")
        return self.with_level(number, replace(level, members={**level.members, **imports}))

    def with_members(self, number: int, members: Mapping[str, AnyMember]) -> "Levels":
        """Add members to a level, or replace those with the same names."""
        level = Level({}) if number == len(self) + 1 else self[number]
        return self.with_level(number, replace(level, members={**level.members, **members}))

    def without(self, *names: str) -> "Levels":
        """Drop members, also from any inputs, and any level that this leaves empty at the top."""
        if not names:
            return self
        for name in names:
            self.number_of(name)
        levels = [
            replace(
                level,
                members={name: one for name, one in level.members.items() if name not in names},
                inputs=level.inputs and tuple(name for name in level.inputs if name not in names),
            )
            for level in self.levels
        ]
        while levels and not levels[-1].members:
            levels.pop()
        return Levels(tuple(levels))


@dataclass(frozen=True)
class Definition:
    """All that decides what a stack predicts."""

    dataset: Dataset
    cv: Folds
    seed: int
    levels: Levels = field(default_factory=Levels)
    mode: Mode = "stacking"
    holdout: float = 0.1
    #: The members that tuning selected, which has flattered their scores.
    tuned: frozenset[str] = frozenset()

    def with_mode(self, mode: Mode | None, holdout: float | None) -> "Definition":
        """The definition with whichever of the two are given."""
        if mode not in (None, *get_args(Mode)):
            raise KstackError(f"There is no mode {mode!r}. {suggest(mode, get_args(Mode))}")
        mode = mode or self.mode
        if holdout is not None and mode != "blending":
            raise KstackError("A holdout is for blending. Set mode='blending' (--mode blending).")
        return replace(self, mode=mode, holdout=self.holdout if holdout is None else holdout)

    def needs_nesting(self, number: int) -> bool:
        """Whether a level has a member that could decode labels from the predictions below."""
        return number in self._levels_that_need_nesting

    def is_nested(self, number: int) -> bool:
        nested = self.levels[number].nested
        return number > 1 and (self.needs_nesting(number) if nested is None else nested)

    @cached_property
    def _levels_that_need_nesting(self) -> set[int]:
        numbers = self.levels.numbers
        return {
            number
            for number, level in self.levels
            for member in level.to_fit.values()
            if number > 1
            and interface_of(member).needs_nesting(numbers, level.passthrough, self.dataset)
        }

    @cached_property
    def first_folds(self) -> Folds:
        """The splits of level 1."""
        cv = self.levels[1].cv if self.levels else None
        folds = make_folds(cv, self.dataset, self.seed) if isinstance(cv, int) else cv or self.cv
        if self.mode == "blending":
            return holdout_folds(folds, self.dataset, self.holdout)
        return folds


def interface_of(member: Model | Combiner) -> Member:
    """A member as the engine uses it. A combiner also works alone, so it is wrapped."""
    return CombinerMember(member) if isinstance(member, Combiner) else member


def prepare_member(name: str, member: Model | Combiner, level: LevelData) -> Sequence[Prepared]:
    """`Member.prepare`, with the member's name in any error."""
    try:
        return interface_of(member).prepare(level)
    except KstackError as error:
        raise KstackError(f"Member {name!r} cannot run. {error}") from error


def prepare_splits(
    name: str, member: Model | Combiner, data: LevelData
) -> list[Sequence[Prepared]]:
    """A member prepared for each split, where the splits are given data of their own."""
    return [prepare_member(name, member, view) for view in data.by_split]


def describe_member(member: AnyMember) -> object:
    """A member's class and parameters, as plain JSON values."""
    if isinstance(member, Combiner):
        # Its class alone, as in 0.1.0, since this is hashed into the name of an exported file.
        return {"class": type(member).__name__}
    if isinstance(member, Model) and is_function(member.estimator):
        function = member.estimator
        return {"class": function_name(function), "parameters": describe(keywords(function))}
    return describe(member.estimator if isinstance(member, Model) else member)


def as_member(name: str, model: MemberLike) -> Model | Combiner:
    """A copy of what was passed for one member."""
    if not isinstance(name, str) or not name:
        raise KstackError(f"A member's name must be text, and {name!r} is not.")
    if isinstance(model, Model) and isinstance(model.estimator, Combiner):
        raise KstackError(f"{name!r} is a combiner inside a Model. Pass the combiner as it is.")
    return copy_member(model if isinstance(model, Model | Combiner) else Model(model))


def as_members(models: Any) -> dict[str, Model | Combiner]:
    """What was passed for a level. The members of a list are named after their classes."""
    if isinstance(models, Mapping):
        models = list(models.items())
    elif not isinstance(models, list | tuple):
        models = [models]
    if not models:
        raise KstackError("A level needs at least one member.")
    members: dict[str, Model | Combiner] = {}
    for item in models:
        name, model = item if isinstance(item, tuple) else (_default_name(item, members), item)
        if name in members:
            raise KstackError(f"Two members are called {name!r}. Rename one.")
        members[name] = as_member(name, model)
    return members


def _default_name(model: MemberLike, taken: Mapping[str, Model | Combiner]) -> str:
    estimator = last_step(model.estimator if isinstance(model, Model) else model)
    if is_function(estimator):
        return free_name(function_name(estimator), taken)
    base = re.sub(r"(?<=.)(Classifier|Regressor)$", "", type(estimator).__name__)
    return free_name(base.lower(), taken)


def free_name(base: str, taken: Collection[str]) -> str:
    """``base``, with a number if that is taken."""
    names = (base if k == 1 else f"{base}_{k}" for k in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
