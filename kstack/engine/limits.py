"""Refusing a run that cannot fit in memory, before it begins."""

from collections.abc import Mapping, Sequence

from kstack.engine.devices import total_memory
from kstack.messages import KstackError
from kstack.problem.folds import Folds
from kstack.problem.job import Job
from kstack.problem.problem import Problem


def check_memory(
    levels: Sequence[Mapping[str, Sequence[Job]]], problem: Problem, folds: Folds
) -> None:
    """Only what a run is sure to hold counts, at four bytes a number, so no refusal is wrong."""
    width = len(problem.columns) or 1
    validated = sum(len(valid) for _, valid in folds.splits)
    seeds = sum(jobs[0].n_seeds for jobs in levels[0].values())
    fits = seeds * (validated + len(folds) * problem.n_test)
    members = len(levels[0]) * (problem.n_rows + problem.n_test)
    predictions = 4 * width * (fits + members)
    name, table = max(
        ((name, jobs[0].table_bytes()) for name, jobs in levels[0].items()),
        key=lambda pair: pair[1],
        default=("", 0),
    )
    if max(predictions, table) <= (memory := total_memory()):
        return
    cause = (
        f"The predictions of level 1 would take {predictions / 1e9:,.0f} GB",
        "Use fewer members, seeds or folds, or blending",
    )
    if table > predictions:
        cause = (
            f"The table of {name!r} would take {table / 1e9:,.0f} GB once it is dense",
            "Pass a SciPy sparse matrix, as from frame.sparse.to_coo(), or fewer features",
        )
    raise KstackError(f"{cause[0]}, and this machine has {memory / 1e9:,.0f} GB. {cause[1]}.")
