"""Running the default recipe with nobody watching: on time, and past whatever would stop it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    #: On the monotonic clock.
    began: float
    report: bool

    def left(self, stack: Stack) -> float:
        """The seconds for fitting, less a guess at those for scoring, writing and ending."""
        dataset, members = stack.dataset, len(list(stack))
        width = dataset.n_outputs
        after = 0.5 + 2e-6 * width * dataset.n_test + 1e-7 * width * members * dataset.n_rows
        # Each member's score needs a decision for each fold. Under a short limit, few will finish.
        each = sum(seconds_to_fit(one, dataset.metric, dataset.n_rows) for one in dataset.targets)
        after += min(each * len(stack.folds) * members, self.seconds / 2)
        spent = time.monotonic() - self.began
        return max(self.seconds - spent - after - 1.5 * self.report, 1e-3)


def run_recipe(
    stack: Stack, mode: Mode | None, holdout: float | None, team: Path | None, limit: Limit | None
) -> list[str]:
    """Fit the recipe beside the team's files, and return those of its members that finished."""
    own = presets.base_level(stack, time_limit=limit.seconds if limit else None)
    stack.add_level(own)
    if team:
        files = without_superseded(find_sources(team), stack.author, own, stack.dataset)
        stack.add_predictions(files)
        for name in [name for name in stack if name not in own and mode == "stacking"]:
            if stack[name].covered.sum() < stack.folds.times_validated.astype(bool).sum():
                notice(f"Leaving out {name!r}: it is from a blending run, and this one stacks.")
                stack.remove(name)
    imported = [name for name in stack if name not in own]
    run_under_top(stack, imported, check=True, limit=limit, mode=mode, holdout=holdout)
    return [name for name in stack if name in own]


def run_under_top(
    stack: Stack, imported: Sequence[str], *, check: bool, limit: Limit | None = None, **how: Any
) -> None:
    """Run under the default top level, without members that fail or imports that look in-sample."""
    base = set(stack)
    stack.add_level(presets.top_level(stack, imported))
    while True:
        try:
            stack.run(time_limit=limit.left(stack) if limit else None, **how)
        except MemberError as error:
            if not (base := base - {*error.causes}):
                raise
            unwanted = list(error.causes)
            for name, cause in error.causes.items():
                notice(f"Leaving out {name!r}, which failed: {cause}")
        else:
            unwanted = [
                n for n in imported if check and n in stack and IN_SAMPLE in stack[n].caveats
            ]
            for name in unwanted:
                notice(
                    f"Leaving out {name!r}, which {IN_SAMPLE}. `kstack blend --no-check` keeps it."
                )
        if not unwanted:
            return
        for name in unwanted:
            stack.remove(name)
