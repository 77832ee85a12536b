"""The versions of kstack's own numerics, which are part of each cache key.

When a change in kstack changes predictions, raise the version of the kind of fit that it affects.
If it affects only some fits of a kind, add a narrower kind, so that all the others stay cached.
`Job.kinds` says which kinds a fit belongs to.
"""

from collections.abc import Iterable

VERSIONS = {
    "estimators": 1,
    "lightgbm": 1,
    "xgboost": 1,
    "catboost": 1,
    "the recipe's steps": 1,
    "combiners": 1,
    "decisions among many classes": 2,
    "scikit-learn's stacking": 1,
    # Narrower kinds. Each holds only the fits that its version 2 changed.
    "boosters that depend on their threads": 2,
    "catboost's automatic learning rate": 2,
    "catboost's class order": 2,
    "catboost's model shrinkage": 2,
    "margins of a single class": 2,
    "stopping on a single class": 2,
    "stopping on training rows": 2,
    "stopping options": 2,
    "warm starts": 2,
}


def raised_versions(kinds: Iterable[str]) -> dict[str, int]:
    """The versions above 1. The others are left out of keys, so adding a kind changes no key."""
    return {kind: VERSIONS[kind] for kind in kinds if VERSIONS[kind] > 1}
