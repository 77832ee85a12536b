"""What a run says while it works."""

import sys
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm


@dataclass(frozen=True)
class Progress:
    """Lines and a progress bar, or nothing at all."""

    verbose: bool

    def say(self, text: str) -> None:
        if self.verbose:
            print(text)

    def bar(self, title: str, total: int, unit: str = "fit") -> Any:
        """A bar made of text, which needs no widgets and so also shows in a saved notebook."""
        notebook = "ipykernel" in sys.modules
        return tqdm(
            desc=title,
            total=total,
            unit=unit,
            # A notebook shows standard error in red, and a log has no use for a bar.
            file=sys.stdout if notebook else sys.stderr,
            disable=not (self.verbose and total and (notebook or sys.stderr.isatty())),
            leave=notebook,
        )
