"""One member in one run: its units, and the keys that they are cached under."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kstack.engine.assemble import Harvest
from kstack.engine.fingerprint import UnreadableError
from kstack.engine.keys import Digests, Identity, digest
from kstack.engine.parcel import Parcel
from kstack.engine.unit import Unit
from kstack.problem.folds import Folds
from kstack.problem.job import Fit, Job


class MemberPlan:
    """The units of one member: first those of its folds, and then any refits."""

    def __init__(
        self, name: str, jobs: Sequence[Job], folds: Folds, seed: int, digests: Digests
    ) -> None:
        self.name, self._jobs, self._folds, self._seed = name, jobs, folds, seed
        #: Why the member cannot be cached, if it cannot.
        self.unreadable: str | None = None
        try:
            identities = [Identity.of(job, digests) for job in jobs]
            self._aspects = [identity.aspects for identity in identities]
            self._parcel = Parcel(jobs[0].recipe, identities[0].recipe)
        except UnreadableError as error:
            self.unreadable = str(error)
            self._aspects = [{"unique": secrets.token_hex()} for _ in jobs]
            self._parcel = Parcel(jobs[0].recipe, None)
        self._splits = [[digests(rows) for rows in split] for split in folds.splits]
        # The user's own code may draw from the global generators, which the stack's seed sets.
        self._seeds = [
            [*jobs[0].seeds(seed, repeat), seed + repeat if self._parcel.own_code else None]
            for repeat in range(jobs[0].n_seeds)
        ]
        #: By target, then seed, then split.
        self._units = [
            [list(self._fold_units(target, repeat)) for repeat in range(len(self._seeds))]
            for target in range(len(jobs))
        ]
        self._refits: list[list[Unit]] = [[] for _ in jobs]

    @property
    def units(self) -> list[Unit]:
        """Every unit that has been planned so far."""
        folds = [unit for target in self._units for seed in target for unit in seed]
        return folds + [unit for target in self._refits for unit in target]

    def plan_refits(self, fits: Mapping[str, Fit]) -> list[Unit]:
        """The fits on all rows, which need the best rounds of the finished folds."""
        for target, job in enumerate(self._jobs):
            for repeat, units in enumerate(self._units[target] if job.refit else ()):
                rows, found = self._folds.rows, [fits[unit.key].details for unit in units]
                key = digest("refit", [unit.key for unit in units], found)
                place = (None, rows, rows[:0], self._seed, repeat, found)
                self._refits[target].append(Unit(key, self.name, job, self._parcel, *place))
        return [unit for target in self._refits for unit in target]

    def harvests(self, fits: Mapping[str, Fit]) -> list[Harvest]:
        """The finished fits of each target."""
        return [
            Harvest(
                job,
                [[fits[unit.key] for unit in split] for split in zip(*units, strict=True)],
                [fits[unit.key] for unit in refits],
            )
            for job, units, refits in zip(self._jobs, self._units, self._refits, strict=True)
        ]

    def record(self) -> dict[str, Any]:
        """What to remember of this run, to explain the next refit and to prune by."""
        return {
            **self._aspects[0],
            "data": digest([aspects["data"] for aspects in self._aspects]),
            "folds": digest(self._splits),
            "seeds": self._seeds,
            "keys": [unit.key for unit in self.units],
        }

    def _fold_units(self, target: int, repeat: int) -> Iterator[Unit]:
        for fold, (train, valid) in enumerate(self._folds.splits):
            key = digest(self._aspects[target], self._seeds[repeat], self._splits[fold])
            job = self._jobs[target]
            yield Unit(key, self.name, job, self._parcel, fold, train, valid, self._seed, repeat)
