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
    "scikit-learn's stacking": 1,
}


def raised_versions(kinds: Iterable[str]) -> dict[str, int]:
    """The versions above 1. The others are left out of keys, so adding a kind changes no key."""
    return {kind: VERSIONS[kind] for kind in kinds if VERSIONS[kind] > 1}
