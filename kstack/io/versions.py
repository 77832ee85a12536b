"""Several exports of one member: what each is called, and which of your own are superseded."""

import platform
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from kstack.data.dataset import Dataset
from kstack.data.tables import subsample, take
from kstack.engine.fingerprint import UnreadableError, fingerprint
from kstack.io.sources import FoundFiles, Source
from kstack.members.imported import VERSION_MARK, Imported
from kstack.messages import count, notice, some


def with_stable_names(members: Sequence[Imported]) -> list[Imported]:
    """Add the version to each name, except that of a member's only first export.

    Names then do not depend on the order of the files, and a later export never takes one over.
    """
    first_versions: dict[str, set[str]] = {}
    for member in members:
        if not member.is_revision:
            first_versions.setdefault(member.name, set()).add(member.version)
    for name, versions in first_versions.items():
        if len(versions) > 1:
            notice(
                f"{len(versions)} different files are called {name!r}, and none "
                f"is known to be the first. They are imported as {name}{VERSION_MARK}<hash>."
            )
    return [
        replace(member, name=member.versioned_name)
        if member.is_revision or len(first_versions[member.name]) > 1
        else member
        for member in members
    ]


def provenance(dataset: Dataset) -> dict[str, str]:
    """Digests of where a stack runs and of its features. They tell apart two people called root."""
    digests = {"place": sha256(ascii((platform.node(), Path.cwd())).encode()).hexdigest()[:16]}
    with suppress(UnreadableError):
        rows = subsample(np.arange(dataset.X.shape[0]), 1000)
        digests["features"] = fingerprint(take(dataset.X, rows)).parameters[:16]
    return digests


def without_superseded(
    found: FoundFiles, author: str, members: Collection[str], dataset: Dataset
) -> FoundFiles:
    """A team's files, less those of ``author`` that a run of the recipe supersedes."""
    here = provenance(dataset)
    authored = [
        (source, source.header)
        for source in found.sources
        if source.header and source.header["author"] == author and source.header["level"] == 1
    ]
    latest = {
        header["name"]: source
        for source, header in sorted(authored, key=lambda pair: _export_time(*pair))
        if not _is_from_recipe(header)
    }

    def is_superseded(source: Source, header: Mapping[str, Any]) -> bool:
        same_features = "features" in here and header.get("features") == here["features"]
        if same_features and header.get("place") != here["place"]:
            # It may be from a teammate of the same name, and it used no feature that is gone now.
            return False
        if _is_from_recipe(header) or (header["name"] in members and not same_features):
            return True
        return source is not latest[header["name"]]

    superseded = [source.path for source, header in authored if is_superseded(source, header)]
    if not superseded:
        return found
    text = (
        f"Leaving out {count(len(superseded), 'superseded file')} of your own "
        f"({some([path.name for path in superseded], 3)}). If a teammate is also called "
        f"{author!r}, choose another name with --author."
    )
    sources = [source for source in found.sources if source.path not in superseded]
    return replace(found, sources=sources, notices=[*found.notices, text])


def _export_time(source: Source, header: Mapping[str, Any]) -> float:
    return float(header.get("exported") or source.path.stat().st_mtime)


def _is_from_recipe(header: Mapping[str, Any]) -> bool:
    """Whether the member is a pipeline that starts as all those of the default recipe do."""
    match header.get("estimator"):
        case {"parameters": {"steps": [["tidy", _], *_]}}:
            return True
    return False
