"""One member in one run: its units, and the keys that they are cached under."""

import secrets
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from kstack.engine.assemble import Harvest
from kstack.engine.fingerprint import UnreadableError
from kstack.engine.keys import Identity, digest
from kstack.engine.parcel import Parcel
from kstack.engine.session import Session
from kstack.engine.unit import Unit
from kstack.problem.folds import Folds
from kstack.problem.job import Fit, Job
from kstack.problem.numerics import raised_versions
from kstack.problem.types import Rows


class MemberPlan:
    """The units of one member. For each seed: first those of its folds, and then any refits."""

    def __init__(self, name: str, jobs: Sequence[Job], folds: Folds, session: Session) -> None:
        self.name, self._jobs, self._folds = name, jobs, folds
        self._seed, self._keep, self._began = session.seed, session.keep_models, session.began
        self._run_reads = session.reads
        #: Why the member cannot be cached, if it cannot.
        self.unreadable: str | None = None
        try:
            identities = [Identity.of(job, session.digests) for job in jobs]
            self._aspects = [identity.aspects for identity in identities]
            self._parcel = Parcel(jobs[0].recipe, identities[0].recipe)
        except UnreadableError as error:
            self.unreadable = str(error)
            self._aspects = [{"unique": secrets.token_hex()} for _ in jobs]
            self._parcel = Parcel(jobs[0].recipe, None)
        self._splits = [[session.digests(rows) for rows in split] for split in folds.splits]
        #: By target, then split.
        self._numerics = [
            [raised_versions(job.kinds(*split)) for split in folds.splits] for job in jobs
        ]
        self._seeds = [self._seeds_of(repeat) for repeat in range(jobs[0].n_seeds)]
        #: By seed, then target, then split.
        self._units = [
            [list(self._fold_units(target, repeat)) for target in range(len(jobs))]
            for repeat in range(len(self._seeds))
        ]
        #: By seed, then target.
        self._refits: list[list[Unit]] = [[] for _ in self._seeds]

    @property
    def n_seeds(self) -> int:
        return len(self._units)

    @property
    def may_read(self) -> bool:
        """Whether it names a file, or the user's code in it seems to read one or a variable."""
        mark = self._parcel.mark
        return bool(self._parcel.files) or (mark is not None and mark.may_read)

    @property
    def named_reads(self) -> list[str]:
        """The reads of the files that its parameters name."""
        return [f"file:{path}" for path in self._parcel.files]

    @property
    def refits(self) -> bool:
        return self._jobs[0].refit

    @property
    def units(self) -> list[Unit]:
        """Every unit that has been planned so far."""
        folds = [unit for repeat in range(self.n_seeds) for unit in self.fold_units(repeat)]
        return folds + [unit for own in self._refits for unit in own]

    def fold_units(self, repeat: int) -> list[Unit]:
        return [unit for target in self._units[repeat] for unit in target]

    def plan_refits(self, repeat: int, fits: Mapping[str, Fit] | None) -> list[Unit]:
        """One seed's fits on all rows. ``fits`` has the best rounds of its folds, if any count."""
        rows, self._refits[repeat] = self._folds.rows, []
        for job, units in zip(self._jobs if self.refits else (), self._units[repeat], strict=False):
            found = [] if fits is None else [fits[unit.key].details for unit in units]
            key = digest("refit", [unit.key for unit in units], found)
            unit = self._unit(key, job, None, rows, rows[:0], repeat, keep=self._keep)
            self._refits[repeat].append(replace(unit, folds=found))
        return self._refits[repeat]

    def cut_to(self, n_seeds: int) -> None:
        """Go without the later seeds."""
        del self._units[n_seeds:], self._refits[n_seeds:]

    def harvests(self, fits: Mapping[str, Fit], splits: Sequence[int] = ()) -> list[Harvest]:
        """The finished fits of each target, on some of the splits or else on all."""
        return [
            Harvest(
                job,
                [
                    [fits[seed[target][fold].key] for seed in self._units]
                    for fold in splits or range(len(self._splits))
                ],
                [fits[own[target].key] for own in self._refits if own],
            )
            for target, job in enumerate(self._jobs)
        ]

    def record(self) -> dict[str, Any]:
        """What to remember of this run, to explain the next refit and to prune by."""
        return {
            **self._aspects[0],
            "data": digest([aspects["data"] for aspects in self._aspects if "data" in aspects]),
            "folds": digest(self._splits),
            "seeds": self._seeds,
            "numerics": dict(ChainMap(*chain.from_iterable(self._numerics))),
            "keys": [unit.key for unit in self.units],
        }

    def _seeds_of(self, repeat: int) -> list[Any]:
        if self._seed is None:
            return []
        # The user's own code may draw from the global generators, which the stack's seed sets.
        own = self._seed + repeat if self._parcel.draws_globally else None
        return [*self._jobs[0].seeds(self._seed, repeat), own]

    def _fold_units(self, target: int, repeat: int) -> Iterator[Unit]:
        job = self._jobs[target]
        keep = self._keep and not job.refit
        for fold, (train, valid) in enumerate(self._folds.splits):
            key = digest(self._aspects[target], self._seeds[repeat], self._splits[fold])
            if numerics := self._numerics[target][fold]:
                key = digest(key, numerics)
            yield self._unit(key, job, fold, train, valid, repeat, keep=keep)

    def _unit(
        self,
        key: str,
        job: Job,
        fold: int | None,
        train: Rows,
        valid: Rows,
        repeat: int,
        *,
        keep: bool,
    ) -> Unit:
        return Unit(
            key=key,
            member=self.name,
            job=job,
            parcel=self._parcel,
            fold=fold,
            train=train,
            valid=valid,
            seed=self._seed,
            repeat=repeat,
            keep=keep,
            run_began=self._began,
            run_reads=self._run_reads,
        )
