"""A study on disk: one Optuna journal file, which is only ever given finished trials."""

import re
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import optuna
from filelock import FileLock, Timeout
from optuna import Study as Study
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.study import StudyDirection

from kstack.engine.cache import Cache, maps_text_to_text
from kstack.engine.reads import ReadChecker, Reads
from kstack.exceptions import KstackError
from kstack.messages import notice

FORMAT = 1
_FOLDER = "studies"


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Keep Optuna from logging each step, and from calling its samplers' options experimental."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            yield
    finally:
        optuna.logging.set_verbosity(before)


@contextmanager
def open_study(
    caches: Sequence[Path],
    identity: str,
    name: str,
    direction: StudyDirection,
    attrs: Mapping[str, object],
) -> Iterator[tuple[Study, Path | None]]:
    """The study with this identity, and its file. No other process adds to it meanwhile."""
    if not caches:
        yield _with_attrs(optuna.create_study(study_name=name, direction=direction), attrs), None
        return
    folder, ending = caches[0] / _FOLDER, f"-{identity[:16]}.log"
    with explaining_disk_errors(folder):
        folder.mkdir(exist_ok=True)
        # The system frees this lock when its holder is killed, which Optuna's own it does not.
        lock = FileLock(folder / f"{identity[:16]}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            notice(f"Waiting for another process that is tuning {name!r} in the same way.")
            lock.acquire()
    try:
        with explaining_disk_errors(folder):
            found = [file for cache in caches for file in (cache / _FOLDER).glob(f"*{ending}")]
            file = folder / (found[0].name if found else re.sub(r"\W+", "_", name)[:30] + ending)
            if found and found[0] != file:
                shutil.copyfile(found[0], file)
            study = _with_attrs(read_study(file, name, direction), attrs)
        yield study, file
    finally:
        lock.release()


def is_current(study: Study, name: str, cache: Cache | None, *, may_read: bool) -> bool:
    """Say whether a study's trials still hold, and in a new one note what will tell that later.

    They do not once the member has been refreshed, or something that their fits read has changed.
    """
    if cache is None:
        return True
    attrs = study.user_attrs
    if not study.get_trials(deepcopy=False):
        if cache.refresh_ids:
            study.set_user_attr("refreshes", cache.refresh_ids)
        if may_read:
            study.set_user_attr("reads", {})
        return True
    if attrs.get("outdated"):
        return False
    if cache.predates_refresh((name, study.study_name), attrs.get("refreshes"), read_only=True):
        # The refresh may be known only to a folder that the next call goes without.
        study.set_user_attr("outdated", True)
        return False
    if "reads" not in attrs:
        return not may_read  # kstack 0.1.0 did not note reads.
    return maps_text_to_text(attrs["reads"]) and not ReadChecker().first_change(attrs["reads"])


def note_reads(study: Study, reads: Reads) -> None:
    """Add to the files and environment variables that a study's trials depend on."""
    noted = study.user_attrs.get("reads", {})
    if reads.keys() - noted.keys():
        study.set_user_attr("reads", {**reads, **noted})


def read_study(file: Path, name: str, direction: StudyDirection) -> Study:
    """Open a journal, less whatever a kill left of its last line, or begin one."""
    Path(f"{file}.lock").unlink(missing_ok=True)
    with file.open("ab+") as journal:
        journal.seek(0)
        journal.truncate(journal.read().rfind(b"\n") + 1)
    try:
        storage = JournalStorage(JournalFileBackend(str(file), JournalFileOpenLock(str(file))))
        name = next(iter(optuna.get_all_study_names(storage)), name)
        study = optuna.create_study(
            storage=storage, study_name=name, direction=direction, load_if_exists=True
        )
    except (ValueError, KeyError, TypeError, AssertionError) as error:
        raise KstackError(
            f"The study {file} is damaged ({error!r}). Delete it and tune again: its fits are "
            "still in the cache."
        ) from error
    if (version := study.user_attrs.get("format", FORMAT)) != FORMAT:
        raise KstackError(
            f"The study {file} has format {version}, and this kstack reads format {FORMAT}. "
            "Upgrade kstack, or use another cache folder."
        )
    return study


@contextmanager
def explaining_disk_errors(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KstackError(
            f"Cannot write the study in {path}: {error.strerror}. Free some space, and tune again. "
            "Finished trials are kept."
        ) from error


def _with_attrs(study: Study, attrs: Mapping[str, object]) -> Study:
    for key, value in {"format": FORMAT, **attrs}.items():
        if key not in study.user_attrs:
            study.set_user_attr(key, value)
    return study
