"""Stable names for those of kstack's classes and functions that are stored.

Cache keys and saved stacks go by this table, and never by where the code lives. After moving or
renaming something in it, change its ``location``. After renaming one of its attributes, add that
to ``renamed``, and after adding one, to ``added``. Nothing else in a row may ever change.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Tag:
    """One stored class or function. Locations are ``module:qualified name``, within kstack."""

    #: How a saved stack names it.
    name: str
    location: str
    #: Its location in 0.1.0, if it had one. Cache keys hash this, and else ``name``.
    first_location: str = ""
    #: Today's name for each attribute that had another in 0.1.0. Cache keys hash the first names.
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: The attributes that 0.1.0 lacked. Cache keys leave out those that have their default.
    added: tuple[str, ...] = ()

    def resolve(self) -> Any:
        """The class or function itself."""
        module, _, name = self.location.partition(":")
        return getattr(import_module(f"kstack.{module}"), name)


_COMBINER_RENAMED = {"setting": "context_", "columns_": "row_shape_"}

TAGS = (
    # Public names, which the user's own code may refer to.
    Tag("stack", "stack:Stack", "stack:Stack"),
    Tag("load", "stack:load", "stack:load"),
    Tag(
        "model",
        "members.model:Model",
        "models.model:Model",
        added=(
            *("kind", "encode", "train_on", "target", "offset", "multi_output"),
            *("pseudo_labels", "pseudo_weight", "pseudo_confidence", "allow_test_rows"),
        ),
    ),
    Tag("fold", "members.function:Fold"),
    Tag("error", "exceptions:KstackError", "messages:KstackError"),
    Tag("predictions", "scoring.predictions:Predictions", "problem.predictions:Predictions"),
    Tag("stacking classifier", "estimators:StackingClassifier", "estimators:StackingClassifier"),
    Tag("stacking regressor", "estimators:StackingRegressor", "estimators:StackingRegressor"),
    # Data and metrics.
    Tag("target", "data.target:Target", "problem.target:Target", added=("labelled",)),
    Tag("folds", "data.folds:Folds", "problem.folds:Folds"),
    Tag("packed folds", "data.folds:PackedFolds", "problem.folds:PackedFolds"),
    Tag("column types", "data.column_types:ColumnTypes"),
    Tag("number column", "data.column_types:Numbers"),
    Tag("date column", "data.column_types:Dates"),
    Tag("category column", "data.column_types:Categories"),
    Tag("id parts", "data.dataset:IdParts"),
    Tag("shift", "data.shift:Shift"),
    Tag("metric", "scoring.metrics:Metric", "problem.metrics:Metric"),
    Tag("scoring", "scoring.metrics:Scoring", "problem.metrics:Scoring", added=("reads", "data")),
    Tag("find metric", "scoring.metrics:find_metric", "problem.metrics:find_metric"),
    Tag(
        "metric formula",
        "scoring.metrics:_formula.<locals>.<lambda>",
        "problem.metrics:_formula.<locals>.<lambda>",
    ),
    Tag(
        "scorer formula",
        "scoring.metrics:_from_scorer.<locals>.signed",
        "problem.metrics:_from_scorer.<locals>.signed",
    ),
    Tag("search space", "tuning.spaces:BuiltIn", "tuning.spaces:BuiltIn"),
    Tag("search range", "tuning.spaces:Range", "tuning.spaces:Range"),
    # Combiners.
    Tag("average", "combiners.average:Average", "combiners.average:Average", _COMBINER_RENAMED),
    Tag("vote", "combiners.average:Vote", "combiners.vote:Vote", _COMBINER_RENAMED),
    Tag(
        "best weights",
        "combiners.weights:BestWeights",
        "combiners.weights:BestWeights",
        _COMBINER_RENAMED | {"scoring": "scoring_"},
    ),
    Tag("linear", "combiners.linear:Linear", "combiners.linear:Linear", _COMBINER_RENAMED),
    Tag("shrunk", "combiners.linear:Shrunk", "combiners.shrunk:Shrunk", _COMBINER_RENAMED),
    Tag("combiner context", "combiners.base:CombinerContext", "combiners.base:Setting"),
    # Members and their fitted models.
    Tag(
        "imported",
        "members.imported:Imported",
        "problem.imported:Imported",
        {"swept_up": "from_glob"},
    ),
    Tag(
        "estimator spec",
        "members.estimator:EstimatorSpec",
        "models.fitting:Recipe",
        added=("encode", "train_on", "kind", "metric"),
    ),
    Tag("fitted function", "members.function:FittedFunction"),
    Tag("skorch wrapper", "members.skorch:SkorchWrapper"),
    Tag("stacked estimator", "estimators:StackedEstimator", "models.plain:Call"),
    Tag("fitted combiner", "members.combiner:FittedCombiner", "combiners.job:_Fitted"),
    Tag(
        "fitted estimator",
        "members.estimator:FittedEstimator",
        "models.fitting:_Fitted",
        {"learner": "wrapper"},
    ),
    Tag("constant model", "members.estimator:ConstantModel"),
    Tag(
        "estimator wrapper",
        "members.estimator:EstimatorWrapper",
        "models.learner:Learner",
        {
            "lesson": "response",
            "taught": "classes",
            "head": "transformers",
            "prepare": "preparation",
        },
    ),
    Tag(
        "booster wrapper",
        "members.boosters.fitting:BoosterWrapper",
        "models.learner:BoosterLearner",
        {
            "lesson": "response",
            "taught": "classes",
            "head": "transformers",
            "prepare": "preparation",
            "watched": "eval_sets",
        },
    ),
    Tag("last step stub", "members.estimator:_LastStepStub", "models.learner:_Tap"),
    Tag("response method", "members.estimator:ResponseMethod", "models.outputs:Lesson"),
    Tag("stopper", "members.early_stopping:Stopper", "models.stopping:Stopper"),
    Tag("lightgbm", "members.boosters.lightgbm:LightGBM", "models.boosters.lgbm:LightGBM"),
    Tag("catboost", "members.boosters.catboost:CatBoost", "models.boosters.cat:CatBoost"),
    Tag("xgboost", "members.boosters.xgboost:XGBoost", "models.boosters.xgb:XGBoost"),
    Tag(
        "xgboost callback", "members.boosters.xgboost:_StopperCallback", "models.boosters.xgb:_Stop"
    ),
    Tag("preprocessor", "members.preprocessing:Preparation", "models.prepare:Preparation"),
    Tag("encode numbers", "members.preprocessing:_numbers", "models.prepare:_numbers"),
    Tag(
        "encode plain numbers",
        "members.preprocessing:_plain_numbers",
        "models.prepare:_plain_numbers",
    ),
    Tag("encode days", "members.preprocessing:_days", "models.prepare:_days"),
    Tag("encode days since", "members.preprocessing:_days_since", "models.prepare:_days_since"),
    Tag("encode untouched", "members.preprocessing:_raw", "models.prepare:_untouched"),
    Tag("encode strings", "members.preprocessing:_strings", "models.prepare:_strings"),
    Tag("encode categories", "members.preprocessing:_categories", "models.prepare:_categories"),
    Tag("encode codes", "members.preprocessing:_codes", "models.prepare:_codes"),
    Tag("encode indicators", "members.preprocessing:_one_hot", "models.prepare:_indicators"),
    # The default recipe.
    Tag(
        "table cleaner",
        "presets.transformers:TableCleaner",
        "models.recipe.tidy:Tidy",
        {"plain_": "numeric_", "readers_": "splitters_"},
    ),
    Tag("calendar parts", "presets.transformers:_calendar", "models.recipe.tidy:_calendar"),
    Tag("text pieces", "presets.transformers:_pieces", "models.recipe.tidy:_pieces"),
    Tag(
        "ratio features",
        "presets.transformers:RatioFeatures",
        "models.recipe.ratios:Ratios",
        {"scout": "probe"},
    ),
    Tag(
        "target mean encoder",
        "presets.transformers:TargetMeanEncoder",
        "models.recipe.encoding:TargetMeans",
        {"scout": "probe"},
    ),
    Tag("encoder levels", "presets.transformers:_Levels", "models.recipe.encoding:_Levels"),
    Tag(
        "feature scaler",
        "presets.transformers:FeatureScaler",
        "models.recipe.scaling:Scaled",
        {"gappy_": "has_missing_", "tailed_": "long_tailed_"},
    ),
    Tag(
        "importance scaler",
        "presets.transformers:ImportanceScaler",
        "models.recipe.scaling:Emphasised",
        {"scout": "probe"},
    ),
    Tag(
        "log if skewed",
        "presets.transformers:LogIfSkewed",
        "models.recipe.scaling:LogIfSkewed",
        {"most_": "cap_"},
    ),
    Tag("one-hot imputer", "presets.transformers:OneHotImputer", "models.prepare:Numeric"),
    Tag(
        "kernel classifier",
        "presets.estimators:KernelClassifier",
        "models.recipe.kernel:KernelClassifier",
    ),
    Tag(
        "kernel regressor",
        "presets.estimators:KernelRegressor",
        "models.recipe.kernel:KernelRegressor",
    ),
    Tag(
        "annealed classifier",
        "presets.estimators:AnnealedClassifier",
        "models.recipe.network:AnnealedClassifier",
    ),
    Tag(
        "annealed regressor",
        "presets.estimators:AnnealedRegressor",
        "models.recipe.network:AnnealedRegressor",
    ),
)
#: By module and qualified name, as Python gives them.
BY_LOCATION = {tuple(f"kstack.{tag.location}".split(":")): tag for tag in TAGS}
