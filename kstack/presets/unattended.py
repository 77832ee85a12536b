"""The default recipe as the command runs it: within a time limit, and dropping what fails."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kstack import presets
from kstack.engine.levels import Mode
from kstack.exceptions import MemberError
from kstack.io.sources import find_sources
from kstack.io.versions import without_superseded
from kstack.members.imported import IN_SAMPLE
from kstack.messages import notice
from kstack.scoring.thresholds import seconds_to_fit
from kstack.stack import Stack


@dataclass(frozen=True)
class Limit:
    """The seconds that a whole command may take."""

    seconds: float
    #: When the command began, by `time.monotonic`.
    began: float
    #: Whether it will also write a report.
    report: bool

    def left(self, stack: Stack) -> float:
        """The seconds left for fitting, after a guess at those for scoring and writing."""
        dataset, n_members = stack.dataset, len(list(stack))
        writing = 2e-6 * dataset.n_outputs * dataset.n_test
        scoring = 1e-7 * dataset.n_outputs * n_members * dataset.n_rows
        # Each member's score needs a decision for each fold. Under a short limit, few will finish.
        per_decision = sum(
            seconds_to_fit(target, dataset.metric, dataset.n_rows) for target in dataset.targets
        )
        deciding = min(per_decision * len(stack.folds) * n_members, self.seconds / 2)
        reporting = 1.5 if self.report else 0.0
        reserved = 0.5 + writing + scoring + deciding + reporting
        spent = time.monotonic() - self.began
        return max(self.seconds - spent - reserved, 1e-3)


def run_recipe(
    stack: Stack, mode: Mode | None, holdout: float | None, team: Path | None, limit: Limit | None
) -> list[str]:
    """Fit the recipe beside the team's files, and return those of its members that finished."""
    recipe = presets.base_level(stack, time_limit=limit.seconds if limit else None)
    stack.add_level(recipe)
    if team:
        files = without_superseded(find_sources(team), stack.author, recipe, stack.dataset)
        stack.add_predictions(files)
    if team and mode == "stacking":
        for name in [name for name in stack if name not in recipe]:
            if stack[name].covered.sum() < stack.folds.times_validated.astype(bool).sum():
                notice(f"Leaving out {name!r}: it is from a blending run, and this one stacks.")
                stack.remove(name)
    imported = [name for name in stack if name not in recipe]
    run_under_top(stack, imported, check=True, limit=limit, mode=mode, holdout=holdout)
    return [name for name in stack if name in recipe]


def run_under_top(
    stack: Stack,
    imported: Sequence[str],
    *,
    check: bool,
    limit: Limit | None = None,
    mode: Mode | None = None,
    holdout: float | None = None,
) -> None:
    """Add the default top level and run, without the members that fail.

    With ``check``, also without the ``imported`` members that look in-sample.
    """
    working = set(stack)
    stack.add_level(presets.top_level(stack, imported))
    while True:
        try:
            stack.run(mode=mode, holdout=holdout, time_limit=limit.left(stack) if limit else None)
        except MemberError as error:
            working.difference_update(error.causes)
            if not working:
                raise
            unwanted = list(error.causes)
            for name, cause in error.causes.items():
                notice(f"Leaving out {name!r}, which failed: {cause}")
        else:
            if not check:
                return
            remaining = [name for name in imported if name in stack]
            unwanted = [name for name in remaining if IN_SAMPLE in stack[name].caveats]
            for name in unwanted:
                notice(
                    f"Leaving out {name!r}, which {IN_SAMPLE}. `kstack blend --no-check` keeps it."
                )
        if not unwanted:
            return
        for name in unwanted:
            stack.remove(name)
