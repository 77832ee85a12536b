"""Running units side by side, with the cores shared out among them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor

from joblib import cpu_count
from sklearn.utils.parallel import Parallel, delayed

from kstack.engine.unit import Failure, Unit, limit_threads, perform, quietly
from kstack.messages import KstackError, some
from kstack.problem.job import Fit

#: Guessed seconds of work in all that do not earn back the start of worker processes.
_TRIVIAL = 5.0
#: Guessed seconds of one fit that may be left to end by itself after Ctrl-C, as a thread must be.
_BRIEF = 10.0
#: More threads than this spend their time waiting for the GIL.
_MOST_THREADS = 4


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
    with quietly():
        pooled = [unit for unit in waiting.values() if cores > 1 and unit.parcel.pack()]
        for wave in _waves(pooled, costs, cores):
            workers = min(cores, len(wave))
            parallel = Parallel(
                workers,
                prefer="threads" if _suit_threads(pooled, costs, workers) else "processes",
                batch_size=1,
                return_as="generator_unordered",
            )
            threads = cores // workers
            calls = (delayed(perform)(u, threads) for u in wave if u.member not in failed)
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


def _waves(units: list[Unit], costs: Mapping[Unit, float], cores: int) -> list[list[Unit]]:
    """The units to run side by side, in one wave or two.

    Equal fits end together, so the fifth fold of five would run on one core of two. Held back,
    such a remainder shares out all the cores.
    """
    left = len(units) % cores
    equal = len(units) > cores and costs[units[0]] <= 1.2 * costs[units[-1]]
    held = equal and 0 < left <= cores // 2 and units[-1].job.gains_from_threads()
    waves = [units[:-left], units[-left:]] if held else [units]
    return [wave for wave in waves if len(wave) > 1]


def _suit_threads(units: Sequence[Unit], costs: Mapping[Unit, float], workers: int) -> bool:
    """Whether threads will do, which saves the second or two that processes take to start."""
    seconds = [costs[unit] for unit in units]
    light = sum(seconds) < _TRIVIAL or (max(seconds) < _BRIEF and workers <= _MOST_THREADS)
    jobs = {unit.job: unit.parcel.own_code for unit in units}
    return light and all(job.suits_threads() and not own_code for job, own_code in jobs.items())
