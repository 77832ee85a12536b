"""What each call of `Stack.tune` did, so that running its cell again starts from the same place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kstack.engine.levels import AnyMember, Levels, free_name


@dataclass(frozen=True)
class Search:
    """What one call of `Stack.tune` did to a member."""

    #: A digest of the search space.
    space: str
    before: AnyMember
    replaced: bool
    #: The names of the further trials that it added as members.
    trials: tuple[str, ...]


@dataclass(frozen=True)
class TuningHistory:
    """The searches that each member has been through, in order."""

    searches: Mapping[str, Sequence[Search]] = field(default_factory=dict)

    @property
    def trials(self) -> set[str]:
        """The members that tuning added."""
        return {
            name
            for searches in self.searches.values()
            for search in searches
            for name in search.trials
        }

    @property
    def tuned(self) -> frozenset[str]:
        """The members that tuning selected."""
        replaced = (
            name for name, searches in self.searches.items() if any(s.replaced for s in searches)
        )
        return frozenset(replaced) | self.trials

    def without(self, names: Collection[str]) -> "TuningHistory":
        """The history less that of some members."""
        return TuningHistory(
            {name: searches for name, searches in self.searches.items() if name not in names}
        )

    def undo(
        self, levels: Levels, name: str, space: str | None = None
    ) -> tuple[Levels, "TuningHistory"]:
        """Go back to before a member's search of ``space``, or to before all of its searches."""
        searches = self.searches.get(name, ())
        spaces = [search.space for search in searches]
        if not searches or (space is not None and space not in spaces):
            return levels, self
        start = 0 if space is None else spaces.index(space)
        if name in levels.members:
            levels = levels.with_members(levels.number_of(name), {name: searches[start].before})
        added = {trial for search in searches[start:] for trial in search.trials}
        # Any inputs= that names a trial stays, since the same search adds that trial again.
        kept = (
            replace(level, members={n: m for n, m in level.members.items() if n not in added})
            for _, level in levels
        )
        return Levels(tuple(kept)), TuningHistory({**self.searches, name: searches[:start]})

    def apply(
        self,
        levels: Levels,
        name: str,
        space: str,
        winner: AnyMember | None,
        trials: Mapping[str, AnyMember],
    ) -> tuple[Levels, "TuningHistory"]:
        """Put in a member's best setting, if it was beaten, and some further trials."""
        before = levels.member(name)
        added = {free_name(wish, levels.members): member for wish, member in trials.items()}
        search = Search(space, before, winner is not None, tuple(added))
        levels = levels.with_members(levels.number_of(name), {name: winner or before, **added})
        searches = {**self.searches, name: (*self.searches.get(name, ()), search)}
        return levels, TuningHistory(searches)
