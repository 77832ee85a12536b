"""What a cache holds, by member."""

from collections.abc import Sequence

import pandas as pd
from tqdm import tqdm

from kstack.engine.cache import Entry
from kstack.messages import count


def usage(entries: Sequence[Entry]) -> pd.DataFrame:
    """The cache's size for each member, the largest first."""
    by_member: dict[str, list[Entry]] = {}
    for entry in entries:
        # A renamed member's fits count under the name that uses them.
        owners = sorted(entry.users) or [entry.member or "(damaged)"]
        by_member.setdefault(", ".join(owners), []).append(entry)
    largest_first = sorted(by_member.items(), key=lambda item: -sum(fit.size for fit in item[1]))
    return pd.DataFrame(
        {
            "member": member,
            "fits": len(fits),
            "size": _size(fits),
            "outdated": _size([entry for entry in fits if not entry.users]),
            "seconds to fit": round(sum(entry.seconds for entry in fits), 1),
        }
        for member, fits in largest_first
    )


def describe(entries: Sequence[Entry]) -> str:
    """The number and size of some cache entries."""
    return f"{count(len(entries), 'fit')}, {_size(entries)}"


def _size(entries: Sequence[Entry]) -> str:
    size = sum(entry.size for entry in entries)
    return tqdm.format_sizeof(size, "B") if size else "0B"
