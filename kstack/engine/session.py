"""What all the levels of one run share."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kstack.engine.cache import Cache
from kstack.engine.keys import Digests
from kstack.engine.pool import Pool
from kstack.engine.progress import Progress
from kstack.problem.job import Fit


@dataclass(frozen=True)
class Session:
    cache: Cache | None
    pool: Pool
    progress: Progress
    #: None leaves all seeding to the user.
    seed: int | None
    #: The members to fit again whatever the cache holds.
    refresh: Collection[str] = ()
    keep_models: bool = False
    #: Fits that still have their models, by key. The cache holds none.
    kept: dict[str, Fit] = field(default_factory=dict)
    digests: Digests = field(default_factory=Digests)


@dataclass(frozen=True)
class Resources:
    """What the user has given runs to work with."""

    #: The first is written to.
    caches: Sequence[Path]
    cores: int
    progress: Progress
    #: The most fits to run at once, if that is fewer than ``cores``.
    width: int | None = None

    @contextmanager
    def session(self, seed: int | None, **options: Any) -> Iterator[Session]:
        """Open the cache and the pool."""
        with (
            Cache(*self.caches) if self.caches else nullcontext() as cache,
            Pool(self.cores, self.width) as pool,
        ):
            yield Session(cache, pool, self.progress, seed, **options)


def cache_folders(cache: Any) -> list[Path]:
    """The folders in what was passed as ``cache=``."""
    folders = cache if isinstance(cache, list | tuple) else [] if cache is None else [cache]
    return [Path(folder).expanduser().absolute() for folder in folders]
