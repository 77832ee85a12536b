"""`Stack.add_predictions`: read, audit and name everything, or else import nothing."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from kstack._typing import FilePath
from kstack.data.folds import PackedFolds
from kstack.engine.levels import free_name
from kstack.engine.results import Results
from kstack.exceptions import KstackError
from kstack.io.alignment import StackRows
from kstack.io.audit import Auditor
from kstack.io.prediction_file import folds_from, read_member
from kstack.io.sources import FoundFiles, Source, absolute_paths, find_sources, is_path, model_name
from kstack.io.third_party import RawPredictions, read_frames, to_members
from kstack.io.versions import with_stable_names
from kstack.members.imported import Imported, Missing
from kstack.messages import count, notice, some, suggest
from kstack.scoring.predictions import Predictions, find_copy


@dataclass(frozen=True, eq=False, kw_only=True)
class Importer:
    """One call of `Stack.add_predictions`, which describes the options."""

    #: What the stack has already.
    results: Results
    test: RawPredictions | None
    name: str | None
    id: Hashable | None
    column: Hashable | Sequence[Hashable] | None
    kind: str | None
    cv: object
    missing: Missing
    check: bool
    level: int

    def import_members(
        self, source: RawPredictions | Sequence[FilePath] | FoundFiles
    ) -> dict[str, Imported]:
        """The new members, by name. Copies of what the stack has are left out."""
        if self.missing not in get_args(Missing):
            raise KstackError(
                f"There is no missing={self.missing!r}. {suggest(self.missing, get_args(Missing))}"
            )
        if isinstance(source, FoundFiles):
            members = self._read_files(source)
        elif is_path(source):
            members = self._read_files(find_sources(source))
        elif self.name:
            folds = self._given_folds()
            members = self._read_third_party(source, self.test, self.name, repr(self.name), folds)
        else:
            raise KstackError("Predictions in an array or a frame need a name: pass name=.")
        # Files on the same folds share one copy of them.
        shared = {member.folds: member.folds for member in members}
        members = [replace(member, folds=shared[member.folds]) for member in members]
        return self._by_name(members if self.name else with_stable_names(members))

    @cached_property
    def _stack_rows(self) -> StackRows:
        return StackRows(self.results.dataset)

    @cached_property
    def _auditor(self) -> Auditor:
        return Auditor(self._stack_rows, check=self.check)

    def _given_folds(self) -> PackedFolds | None:
        if self.cv is None:
            return None
        return folds_from(self.cv, self.results.dataset, self.results.definition.seed).packed

    def _read_files(self, found: FoundFiles) -> list[Imported]:
        """Read every file, or raise one error that lists all the bad ones."""
        if len(found.sources) > 1 and (self.name or self.test is not None):
            raise KstackError(
                f"name= and test= are for one file, and {found.given} has {len(found.sources)}."
            )
        folds, errors = self._given_folds(), list(found.errors)
        members: list[Imported] = []
        higher = []
        for source in found.sources:
            if source.from_glob and source.header and source.header["level"] > self.level:
                higher.append(source.path.name)
                continue
            try:
                members += self._read_file(source, folds)
            except KstackError as error:
                errors.append(str(error))
        if len(errors) == 1:
            raise KstackError(errors[0])
        if errors:
            lines = "".join(f"\n- {error}" for error in errors)
            raise KstackError(
                f"{count(len(errors), 'file')} cannot be imported, so none was:{lines}"
            )
        for text in found.notices:
            notice(text)
        if higher:
            notice(f"Skipping {some(higher)}: made on a higher level.")
        return members

    def _read_file(self, source: Source, folds: PackedFolds | None) -> list[Imported]:
        path = source.path
        if source.header is None:
            test = source.test if self.test is None else self.test
            name = self.name or model_name(path.name) or path.absolute().parent.name
            members = self._read_third_party(path, test, name, str(path), folds)
        else:
            member, test_by_id = read_member(path, source.header, self._stack_rows, self.check)
            member = replace(
                member,
                name=self.name or member.name,
                folds=member.folds or folds,
                files=tuple(absolute_paths([path])),
            )
            members = [self._audit(member, oof_by_id=True, test_by_id=test_by_id)]
        return [replace(member, from_file=True, from_glob=source.from_glob) for member in members]

    def _read_third_party(
        self,
        source: RawPredictions,
        test: RawPredictions | None,
        name: str,
        origin: str,
        folds: PackedFolds | None,
    ) -> list[Imported]:
        oof_frame, test_frame = read_frames(source, test, origin, self._stack_rows, self.id)
        members = to_members(
            oof_frame,
            test_frame,
            self.results.dataset,
            name=name,
            column=self.column,
            kind=self.kind,
            check=self.check,
        )
        files = tuple(absolute_paths([source, test]))
        return [
            self._audit(
                replace(member, folds=folds or member.folds, files=files),
                oof_by_id=oof_frame.by_id,
                test_by_id=test_frame is None or test_frame.by_id,
            )
            for member in members
        ]

    def _audit(self, member: Imported, *, oof_by_id: bool, test_by_id: bool) -> Imported:
        member = replace(member, missing=self.missing)
        member = self._auditor.audit(member, oof_by_id=oof_by_id, test_by_id=test_by_id)
        # Only the run, which sets the holdout, can tell whether a holdout's file covers enough.
        if self.level == 1 and not member.is_from_holdout:
            member.require_rows(self.results.definition.first_folds, self.results.dataset)
        return member

    def _by_name(self, members: Sequence[Imported]) -> dict[str, Imported]:
        """Leave out duplicates, and name the rest: each is new, or updates an earlier import."""
        existing = self.results.definition.levels.without(*self.results.duplicates).members
        imports = {
            name: member for name, member in existing.items() if isinstance(member, Imported)
        }
        # A file that was imported before, or a name that is given again, is an update.
        by_origin = {member.origin: name for name, member in imports.items()}
        updated = {member.name if self.name else by_origin.get(member.origin) for member in members}
        held: dict[str, Predictions | Imported] = {**self.results.predictions, **imports}
        arrays = {
            name: (member.oof, member.test) for name, member in held.items() if name not in updated
        }
        added: dict[str, Imported] = {}
        # Of two copies, the first version is the one to keep.
        for member in sorted(members, key=lambda member: member.is_revision):
            if original := find_copy(member.oof, member.test, arrays):
                notice(f"Leaving out {member.origin}: it is a duplicate of {original!r}.")
                continue
            name = member.name
            if not self.name:
                if member.header and name in existing:
                    name = member.versioned_name
                name = by_origin.get(member.origin) or free_name(name, {*existing, *added})
            elif name in existing and name not in imports:
                raise KstackError(
                    f"The stack already fits a member called {name!r}. Choose another name."
                )
            added[name] = replace(member, name=name)
            arrays[name] = member.oof, member.test
        return added
