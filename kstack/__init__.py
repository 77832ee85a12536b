"""Cached, parallel stacking and blending for Kaggle-style competitions."""

from importlib import import_module
from typing import TYPE_CHECKING

from kstack.version import __version__ as __version__

if TYPE_CHECKING:
    from kstack.combiners.average import Average, Vote
    from kstack.combiners.linear import Linear, Shrunk
    from kstack.combiners.weights import BestWeights
    from kstack.engine.results import Results
    from kstack.estimators import StackingClassifier, StackingRegressor
    from kstack.exceptions import KstackError
    from kstack.members.function import Fold
    from kstack.members.model import Model
    from kstack.report.majority import majority_vote_error, plot_majority_vote_error
    from kstack.scoring.metrics import Metric
    from kstack.scoring.predictions import Predictions
    from kstack.stack import Stack, load

__all__ = [
    "Average",
    "BestWeights",
    "Fold",
    "KstackError",
    "Linear",
    "Metric",
    "Model",
    "Predictions",
    "Results",
    "Shrunk",
    "Stack",
    "StackingClassifier",
    "StackingRegressor",
    "Vote",
    "load",
    "majority_vote_error",
    "plot_majority_vote_error",
]

# Imported on first use, so that `kstack --help` does not wait for pandas and scikit-learn.
_HOMES = {
    "Average": "combiners.average",
    "BestWeights": "combiners.weights",
    "Fold": "members.function",
    "KstackError": "exceptions",
    "Linear": "combiners.linear",
    "Metric": "scoring.metrics",
    "Model": "members.model",
    "Predictions": "scoring.predictions",
    "Results": "engine.results",
    "Shrunk": "combiners.linear",
    "Stack": "stack",
    "StackingClassifier": "estimators",
    "StackingRegressor": "estimators",
    "Vote": "combiners.average",
    "load": "stack",
    "majority_vote_error": "report.majority",
    "plot_majority_vote_error": "report.majority",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kstack' has no attribute {name!r}")
    return getattr(import_module(f"kstack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
