"""`Stack.add_predictions`: read, audit and name everything, or else import nothing."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import count as numbers
from typing import Any, get_args

from kstack.data.folds import PackedFolds
from kstack.engine.levels import Definition
from kstack.engine.results import Results
from kstack.exceptions import KstackError
from kstack.io.alignment import StackRows
from kstack.io.audit import Auditor
from kstack.io.prediction_file import folds_from, read_member
from kstack.io.sources import FoundFiles, Source, absolute_paths, find_sources, is_path, model_name
from kstack.io.third_party import read_frames, to_members
from kstack.io.versions import with_stable_names
from kstack.members.imported import Imported, Missing
from kstack.messages import count, notice, some, suggest
from kstack.scoring.predictions import Predictions, find_copy


@dataclass(frozen=True)
class Request:
    """The options of `Stack.add_predictions`."""

    test: Any
    name: str | None
    id: Hashable | None
    column: Any
    kind: str | None
    cv: Any
    missing: Missing
    check: bool
    level: int


def import_members(source: Any, request: Request, results: Results) -> dict[str, Imported]:
    """The new members, by name. Copies of the stack's ``results`` are left out.

    ``source`` is what the user gave, or files that have been found already.
    """
    if request.missing not in get_args(Missing):
        raise KstackError(
            f"There is no missing={request.missing!r}. "
            f"{suggest(request.missing, get_args(Missing))}"
        )
    if is_path(source):
        source = find_sources(source)
    files = isinstance(source, FoundFiles)
    if not files and not request.name:
        raise KstackError("Predictions in an array or a frame need a name: pass name=.")
    found = source if files else FoundFiles()
    if len(found.sources) > 1 and (request.name or request.test is not None):
        raise KstackError(
            f"name= and test= are for one file, and {found.given} has {len(found.sources)}."
        )
    upper = [
        s for s in found.sources if s.from_glob and s.header and s.header["level"] > request.level
    ]
    if upper:
        found.notices.append(
            f"Skipping {some([s.path.name for s in upper])}: made on a higher level."
        )
    sources = [one for one in found.sources if one not in upper] if files else [source]

    reader = _Reader(request, results.definition)
    members: list[Imported] = []
    for one in sources:
        try:
            members += reader.read(one)
        except KstackError as error:
            found.errors.append(str(error))
    if len(found.errors) == 1:
        raise KstackError(found.errors[0])
    if found.errors:
        lines = "".join(f"\n- {error}" for error in found.errors)
        raise KstackError(
            f"{count(len(found.errors), 'file')} cannot be imported, so none was:{lines}"
        )
    for text in found.notices:
        notice(text)
    members = members if request.name else with_stable_names(members)
    return _admit(members, request, results)


class _Reader:
    def __init__(self, request: Request, definition: Definition) -> None:
        self.request, self.definition, self.stack_rows = (
            request,
            definition,
            StackRows(definition.dataset),
        )
        self.auditor = Auditor(self.stack_rows, check=request.check)
        self.folds = (
            None
            if request.cv is None
            else folds_from(request.cv, definition.dataset, definition.seed).packed
        )
        self._seen_folds: dict[PackedFolds | None, PackedFolds | None] = {}

    def read(self, source: Any) -> list[Imported]:
        request, dataset = self.request, self.definition.dataset
        is_file = isinstance(source, Source)
        if is_file and source.header is not None:
            member, test_joined = read_member(
                source.path, source.header, self.stack_rows, request.check
            )
            test = None
            members, joined = [replace(member, name=request.name or member.name)], True
        else:
            test = source.test if is_file and request.test is None else request.test
            origin = str(source.path) if is_file else repr(request.name)
            sheets = read_frames(
                source.path if is_file else source, test, origin, self.stack_rows, request.id
            )
            name = (
                request.name or model_name(source.path.name) or source.path.absolute().parent.name
            )
            members = to_members(
                *sheets,
                dataset,
                name=name,
                column=request.column,
                kind=request.kind,
                check=request.check,
            )
            joined, test_joined = sheets[0].by_id, sheets[1] is None or sheets[1].by_id
        paths = [source.path if is_file else None, test]
        options: dict[str, Any] = {
            "missing": request.missing,
            "from_file": is_file,
            "from_glob": is_file and source.from_glob,
            "files": tuple(absolute_paths(paths)),
        }
        return [
            self._checked(replace(member, **options), joined, test_joined) for member in members
        ]

    def _checked(self, member: Imported, joined: bool, test_joined: bool) -> Imported:
        folds = member.folds if member.header and member.folds else self.folds or member.folds
        # Files on the same folds share one copy of them.
        member = replace(member, folds=self._seen_folds.setdefault(folds, folds))
        member = self.auditor.audit(member, oof_by_id=joined, test_by_id=test_joined)
        # Whether a blending file covers enough is for the run to say, which sets the holdout.
        if self.request.level == 1 and not member.is_from_holdout:
            member.require_rows(self.definition.first_folds, self.definition.dataset)
        return member


def _admit(members: list[Imported], request: Request, results: Results) -> dict[str, Imported]:
    """Leave out copies, and give each of the rest a name that is free or its own to take."""
    have = results.definition.levels.without(*results.duplicates).members
    imports = {name: member for name, member in have.items() if isinstance(member, Imported)}
    # A file that was imported before, or a name that is given again, is an update.
    by_origin = {member.origin: name for name, member in imports.items()}
    updated = {m.name if request.name else by_origin.get(m.origin) for m in members}
    held: dict[str, Predictions | Imported] = {**results.predictions, **imports}
    known = {
        name: (member.oof, member.test) for name, member in held.items() if name not in updated
    }
    admitted: dict[str, Imported] = {}
    # Of two copies, the first version is the one to keep.
    for member in sorted(members, key=lambda member: member.is_revision):
        if copy := find_copy(member.oof, member.test, known):
            notice(f"Leaving out {member.origin}: it is a duplicate of {copy!r}.")
            continue
        name = member.name
        if request.name and name in have and name not in imports:
            raise KstackError(
                f"The stack already fits a member called {name!r}. Choose another name."
            )
        if not request.name:
            if member.header and name in have:
                name = member.versioned_name
            candidates = (name if k == 1 else f"{name}_{k}" for k in numbers(1))
            name = by_origin.get(member.origin) or next(
                n for n in candidates if n not in {*have, *admitted}
            )
        admitted[name], known[name] = replace(member, name=name), (member.oof, member.test)
    return admitted
