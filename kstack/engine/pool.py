"""Running units side by side, with the cores shared out among them."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import BrokenExecutor

from joblib import cpu_count
from sklearn.utils.parallel import Parallel, delayed

from kstack.engine.unit import Failure, Unit, limit_threads, perform, quietly
from kstack.messages import KstackError, some
from kstack.problem.job import Fit

#: Workers take a second or two to start, which shorter work than this does not earn back.
#: Longer work needs them, since only a process can be stopped in the middle of a fit.
_SHORT_SECONDS = 20.0


def count_cores(n_jobs: int | None) -> int:
    """How many cores ``n_jobs`` means. As in scikit-learn, -1 is all of them and None is one."""
    if n_jobs == 0:
        raise KstackError("n_jobs=0 leaves no core to work on. Use -1 for all of them.")
    n_jobs = n_jobs or 1
    return n_jobs if n_jobs > 0 else max(1, int(cpu_count()) + 1 + n_jobs)


def run_units(
    units: Sequence[Unit], cores: int, failed: Collection[str]
) -> Iterator[tuple[Unit, Fit | Failure]]:
    """Yield each unit's outcome as it finishes, longest first.

    Units of the members in ``failed``, which may grow meanwhile, are not started.
    """
    costs = {unit: unit.job.cost(len(unit.train)) for unit in units}
    waiting = {unit.key: unit for unit in sorted(units, key=lambda unit: -costs[unit])}
    short = sum(costs.values()) < _SHORT_SECONDS * cores
    in_threads = short and all(u.job.suits_threads() and not u.parcel.own_code for u in units)
    pooled = [unit for unit in waiting.values() if unit.parcel.pack()]
    workers = min(cores, len(pooled))
    with quietly():
        if workers > 1:
            threads = cores // workers
            parallel = Parallel(
                workers,
                prefer="threads" if in_threads else "processes",
                batch_size=1,
                return_as="generator_unordered",
            )
            calls = (delayed(perform)(u, threads) for u in pooled if u.member not in failed)
            try:
                with limit_threads(threads):
                    for key, outcome in parallel(calls):
                        if outcome is not None:
                            yield waiting.pop(key), outcome
            except BrokenExecutor as error:
                members = dict.fromkeys(unit.member for unit in waiting.values())
                raise KstackError(
                    f"A worker died with {some(members)} still to finish, most likely for lack of "
                    "memory. Finished folds are cached. Run again with a lower n_jobs."
                ) from error
        # What is left cannot leave this process, or has no other unit to run beside.
        for unit in waiting.values():
            if unit.member not in failed and (outcome := perform(unit, cores)[1]) is not None:
                yield unit, outcome
