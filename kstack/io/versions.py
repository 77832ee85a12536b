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
from kstack.io.sources import Found, Source
from kstack.members.imported import VERSION_MARK, Imported
from kstack.messages import count, notice, some


def with_stable_names(members: Sequence[Imported]) -> list[Imported]:
    """Add its version to the name of each member that is not the only first one of that name.

    No name then depends on the order of the files, and a later export takes none over.
    """
    firsts: dict[str, set[str]] = {}
    for member in members:
        if not member.is_revision:
            firsts.setdefault(member.name, set()).add(member.version)
    for name, versions in firsts.items():
        if len(versions) > 1:
            notice(
                f"{len(versions)} different files are called {name!r}, and none "
                f"is known to be the first. They are imported as {name}{VERSION_MARK}<hash>."
            )
    return [
        replace(member, name=member.versioned_name)
        if member.is_revision or len(firsts[member.name]) > 1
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
    found: Found, author: str, members: Collection[str], dataset: Dataset
) -> Found:
    """A team's files, less those of ``author`` that a run of the recipe supersedes."""
    here = provenance(dataset)
    own = [
        (source, source.header)
        for source in found.sources
        if source.header and source.header["author"] == author and source.header["level"] == 1
    ]
    latest = {
        header["name"]: source
        for source, header in sorted(own, key=lambda pair: _exported(*pair))
        if not _is_of_recipe(header)
    }

    def is_superseded(source: Source, header: Mapping[str, Any]) -> bool:
        same_features = "features" in here and header.get("features") == here["features"]
        if same_features and header.get("place") != here["place"]:
            return False  # It may be a namesake's, and it has seen nothing that this run does not.
        if _is_of_recipe(header) or (header["name"] in members and not same_features):
            return True
        return source is not latest[header["name"]]

    superseded = [source.path for source, header in own if is_superseded(source, header)]
    if not superseded:
        return found
    text = (
        f"Leaving out {count(len(superseded), 'superseded file')} of your own "
        f"({some([path.name for path in superseded], 3)}). If a teammate is also called "
        f"{author!r}, choose another name with --author."
    )
    sources = [source for source in found.sources if source.path not in superseded]
    return replace(found, sources=sources, notices=[*found.notices, text])


def _exported(source: Source, header: Mapping[str, Any]) -> float:
    return float(header.get("exported") or source.path.stat().st_mtime)


def _is_of_recipe(header: Mapping[str, Any]) -> bool:
    """Whether the member is a pipeline that starts as all those of the default recipe do."""
    match header.get("estimator"):
        case {"parameters": {"steps": [["tidy", _], *_]}}:
            return True
    return False
