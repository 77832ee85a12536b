"""The adapter for LightGBM."""

import inspect
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from lightgbm import LGBMModel, LGBMRanker
from lightgbm.callback import CallbackEnv, EarlyStopException

from kstack._compat import lightgbm_aliases, remove_lightgbm_kwargs
from kstack._typing import Array, Subset, Table
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members.boosters import Booster, ClassCodes, Training, as_list, count_present
from kstack.members.early_stopping import Stopper, StopperOptions
from kstack.members.preprocessing import InputTags

_OTHER_SEEDS = (
    "bagging_seed",
    "feature_fraction_seed",
    "extra_seed",
    "drop_seed",
    "data_random_seed",
    "objective_seed",
)
#: Objectives whose margins are neither plain logits nor logarithms.
_OTHER_LINKS = (
    "multiclassova",
    "multiclass_ova",
    "ova",
    "ovr",
    "cross_entropy_lambda",
    "xentlambda",
)
_NO_METRIC = ("none", "na", "null", "custom")
#: The scikit-learn classes drop these names in favour of any alias.
_WEAKEST_NAMES = ("n_estimators", "n_jobs", "objective")
#: Each parameter's names, in the order in which the scikit-learn classes obey them.
_ALIASES = {
    main: tuple(sorted(names, key=lambda name: name in _WEAKEST_NAMES))
    for main, names in lightgbm_aliases().items()
}


class LightGBM(Booster):
    library = "lightgbm"
    ranker = LGBMRanker
    log_objectives = ("poisson", "gamma", "tweedie")
    logit_objectives = ("binary", "cross_entropy", "xentropy")
    seed_names = _ALIASES["seed"]
    round_names = _ALIASES["num_iterations"]
    patience_names = _ALIASES["early_stopping_round"]
    column_options = ("categorical_feature",)
    synonyms = tuple(_ALIASES.values())
    subsample_params: ClassVar[Mapping[str, object]] = {"subsample_freq": 1}

    def other_seeds(self, estimator: LGBMModel) -> dict[str, int]:
        settings = (self.setting(estimator, self.names_for(name)) for name in _OTHER_SEEDS)
        return {name: int(seed) for name, seed in settings if seed is not None}

    def ignored_params(self, estimator: LGBMModel) -> Collection[str]:
        ignored = ["subsample"] if self._uses_goss(estimator) else []
        if self._choice(estimator, "boosting") in ("rf", "random_forest"):
            ignored.append("learning_rate")
        return ignored

    def depends_on_threads(self, estimator: LGBMModel) -> bool:
        # Both draw their random numbers for one block of rows in each thread.
        return self._uses_goss(estimator) or self._is_on(estimator, "use_quantized_grad")

    def global_threads(self, estimator: LGBMModel) -> int | None:
        return int(self.value(estimator, "num_threads") or 0)

    def gpus(self, estimator: LGBMModel) -> list[int] | None:
        if self._choice(estimator, "device_type") not in ("gpu", "cuda"):
            return None
        params = self.params(estimator)
        if listed := ",".join(map(str, as_list(params.get("gpu_device_id_list")))):
            return [int(number) for number in listed.split(",")]
        if (n_gpus := int(params.get("num_gpu") or 1)) > 1:
            return list(range(n_gpus))
        return [int(number) for number in as_list(params.get("gpu_device_id")) if int(number) >= 0]

    def patience(self, estimator: LGBMModel, fit_params: Mapping[str, Any]) -> int | None:
        if callback := _stopping_callback(fit_params):
            return int(callback.stopping_rounds)
        return super().patience(estimator, fit_params)

    def stopper_options(
        self, estimator: LGBMModel, fit_params: Mapping[str, Any]
    ) -> StopperOptions:
        if callback := _stopping_callback(fit_params):
            deltas = as_list(callback.min_delta)
        else:
            deltas = as_list(self.value(estimator, "early_stopping_min_delta"))
        if self._first_metric_only(estimator, fit_params):
            deltas = deltas[:1]
        return {"min_delta": deltas} if any(deltas) else {}

    def why_cannot_stop(self, estimator: LGBMModel) -> str | None:
        if self._choice(estimator, "boosting") != "dart":
            return None
        return "Dart changes its earlier rounds as it trains. Give it a fixed number of rounds."

    def option_against_offset(self, estimator: LGBMModel, target: Target) -> str | None:
        objective = self._choice(estimator, "objective")
        against = {
            "reg_sqrt": self._is_on(estimator, "reg_sqrt"),
            "sigmoid": self.value(estimator, "sigmoid") not in (None, 1),
            "a random forest": self._choice(estimator, "boosting") in ("rf", "random_forest"),
            f"the objective {objective}": objective in _OTHER_LINKS,
        }
        return next((option for option, is_set in against.items() if is_set), None)

    def takes_soft_labels(self, estimator: LGBMModel, *, has_text: bool) -> bool:
        return not self._is_on(estimator, "is_unbalance")

    def version_names(
        self, estimator: LGBMModel, fit_params: Mapping[str, Any], stops: bool
    ) -> Iterator[str]:
        if not stops:
            return
        if fit_params.get("init_model") is not None:
            yield "warm starts"
        given = fit_params.get("eval_metric")
        metrics = {*self._metrics(estimator), *as_list(given)}
        # Whether version 1 would have stopped on another metric.
        if self._first_metric_only(estimator, fit_params):
            other_metric = callable(given) and self._choice(estimator, "metric") not in _NO_METRIC
        else:
            listed_function = not callable(given) and any(map(callable, metrics))
            other_metric = len(metrics) > 1 or (
                listed_function and self.value(estimator, "metric") is None
            )
        if other_metric or self.stopper_options(estimator, fit_params):
            yield "stopping options"

    def relabel(self, estimator: LGBMModel, codes: ClassCodes) -> None:
        if isinstance(weights := estimator.class_weight, dict):
            coded = {codes[label]: weight for label, weight in weights.items()}
            estimator.set_params(class_weight={k: w for k, w in coded.items() if k is not None})
        if self._choice(estimator, "objective").startswith(("multiclass", "softmax", "ov")):
            self._remove(estimator, self.names_for("num_class"))
            estimator.set_params(num_class=count_present(codes))

    def configure(self, estimator: LGBMModel, threads: int) -> None:
        unset = [name for name, value in self.params(estimator).items() if value is None]
        unset_rounds = set(unset) & set(self.round_names)
        self._remove(estimator, [*self.names_for("num_threads"), *unset_rounds])
        estimator.set_params(n_jobs=threads)
        if self.value(estimator, "verbosity") is None:
            estimator.set_params(verbosity=-1)

    def input_tags(
        self, estimator: LGBMModel, columns: Sequence[Hashable], fit_params: Mapping[str, Any]
    ) -> InputTags:
        return InputTags("category", allow_nan=True, allow_inf=True, plain_names=True, floats=True)

    def fit(self, estimator: LGBMModel, training: Training) -> None:
        train, eval_sets = training.train, training.eval_sets
        options: dict[str, Any] = {"sample_weight": train.weights, "init_score": train.offset}
        if train.groups is not None:
            options["group"] = _query_sizes(train)
        options |= training.fit_params
        self._remove(estimator, self.patience_names)
        options["callbacks"] = [
            callback for callback in options.get("callbacks") or () if not _is_stopping(callback)
        ]
        if training.stopper:
            tables, ys = tuple(part.X for part in eval_sets), tuple(part.y for part in eval_sets)
            if "eval_X" in inspect.signature(estimator.fit).parameters:
                options |= {"eval_X": tables, "eval_y": ys}
            else:
                options["eval_set"] = list(zip(tables, ys, strict=True))
            options["eval_sample_weight"] = [part.weights for part in eval_sets]
            options["eval_init_score"] = [part.offset for part in eval_sets]
            if train.groups is not None:
                options["eval_group"] = [_query_sizes(part) for part in eval_sets]
            metrics = self._choose_metrics(estimator, training.fit_params)
            options["callbacks"].append(partial(_report_losses, training.stopper, metrics))
        estimator.fit(train.X, train.y, **options)

    def predict(
        self, estimator: LGBMModel, method: str, X: Table, rounds: int | None, threads: int
    ) -> Array:
        options = {"num_iteration": rounds} if rounds else {}
        return np.asarray(getattr(estimator, method)(X, **options))

    def margins(
        self, estimator: LGBMModel, X: Table, offset: Array, rounds: int | None, threads: int
    ) -> Array:
        return np.asarray(offset + estimator.predict(X, raw_score=True, num_iteration=rounds))

    def _choose_metrics(self, estimator: LGBMModel, fit_params: Mapping[str, Any]) -> slice:
        """Set up the metrics, and return which of each round's results decide when to stop."""
        if self._first_metric_only(estimator, fit_params):
            return slice(1)
        if isinstance(estimator, LGBMRanker):
            return slice(-1, None)  # It reports each cutoff from 1 up, and the first are noisy.
        given = fit_params.get("eval_metric")
        deltas = self.stopper_options(estimator, fit_params).get("min_delta", 0)
        if given and self.value(estimator, "metric") is None and np.size(deltas) == 1:
            # LightGBM would add the objective's metric, which the user did not ask to stop on.
            estimator.set_params(metric="None")
        # A lone function may report several results, and its last one decides.
        return slice(-1, None) if callable(given) and not self._metrics(estimator) else slice(None)

    def _metrics(self, estimator: LGBMModel) -> list[str]:
        """The metrics that the parameters name."""
        names = ",".join(as_list(self.value(estimator, "metric"))).lower().split(",")
        return [name for name in names if name and name not in _NO_METRIC]

    def _first_metric_only(self, estimator: LGBMModel, fit_params: Mapping[str, Any]) -> bool:
        if callback := _stopping_callback(fit_params):
            return bool(callback.first_metric_only)
        return self._is_on(estimator, "first_metric_only")

    def _uses_goss(self, estimator: LGBMModel) -> bool:
        return any(
            self._choice(estimator, name) == "goss" for name in ("boosting", "data_sample_strategy")
        )

    def _is_on(self, estimator: LGBMModel, name: str) -> bool:
        return self._choice(estimator, name) in ("true", "+", "1")

    def _choice(self, estimator: LGBMModel, name: str) -> str:
        """A parameter as LightGBM reads it: as text in lower case, which is empty if unset."""
        value = self.value(estimator, name)
        return "" if value is None else str(value).lower()

    def _remove(self, estimator: LGBMModel, names: Collection[str]) -> None:
        """Take out keyword arguments. Left as None, they would still override their aliases."""
        self.clear(estimator, names)
        remove_lightgbm_kwargs(estimator, names)


ADAPTER = LightGBM()


def _report_losses(stopper: Stopper, metrics: slice, env: CallbackEnv) -> None:
    """A callback that gives the stopper each round's losses, and stops when it says so."""
    results = env.evaluation_result_list or []
    losses: dict[str, list[float]] = {}
    for eval_set, _, value, maximised, *_ in results:
        losses.setdefault(eval_set, []).append(-value if maximised else value)
    if not losses:
        raise KstackError("Early stopping needs a metric. Set LightGBM's metric= parameter.")
    stopper.start = env.begin_iteration
    if stopper.done([set_losses[metrics] for set_losses in losses.values()]):
        # Naming the last round as the best keeps every tree, so that any round can be asked for.
        raise EarlyStopException(env.iteration, results)


def _query_sizes(part: Subset) -> Array:
    assert part.groups is not None
    return np.asarray(np.unique(part.groups, return_counts=True)[1])


def _is_stopping(callback: object) -> bool:
    return hasattr(callback, "stopping_rounds")


def _stopping_callback(fit_params: Mapping[str, Any]) -> Any:
    """The user's early-stopping callback, unless there is none or it is switched off."""
    stopping = filter(_is_stopping, fit_params.get("callbacks") or ())
    return next((callback for callback in stopping if callback.stopping_rounds > 0), None)
