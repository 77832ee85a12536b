"""Tuning a member with Optuna."""

import warnings

with warnings.catch_warnings():
    # In a notebook without widgets, Optuna's own progress bar complains as it is imported.
    warnings.filterwarnings("ignore", "IProgress not found")
    import optuna  # noqa: F401
