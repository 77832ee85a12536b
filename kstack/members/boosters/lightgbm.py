"""LightGBM."""

import inspect
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from lightgbm.basic import _ConfigAliases
from lightgbm.callback import EarlyStopException

from kstack._typing import Table
from kstack.exceptions import KstackError
from kstack.members.boosters import Booster, Training, as_list, count_present
from kstack.members.early_stopping import Stopper
from kstack.members.preprocessing import InputTags

_OTHER_SEEDS = (
    "bagging_seed",
    "feature_fraction_seed",
    "extra_seed",
    "drop_seed",
    "data_random_seed",
    "objective_seed",
)
_NO_METRIC = ("none", "na", "null", "custom")


def _aliases() -> dict[str, tuple[str, ...]]:
    """Each parameter's names, in the order in which the scikit-learn classes obey them."""
    # LightGBM's own order holds, but for these, which the classes drop in favour of any alias.
    weakest = ("n_estimators", "n_jobs", "objective")
    return {
        main: tuple(sorted(names, key=lambda name: name in weakest))
        for main, names in _ConfigAliases._get_all_param_aliases().items()
    }


_ALIASES = _aliases()


def _stop(stopper: Stopper, metrics: slice, env: Any) -> None:
    losses: dict[str, list[float]] = {}
    for rows, _, value, maximised, *_ in env.evaluation_result_list:
        losses.setdefault(rows, []).append(-value if maximised else value)
    if not losses:
        raise KstackError("Early stopping needs a metric. Set LightGBM's metric= parameter.")
    stopper.start = env.begin_iteration
    if stopper.done([of_set[metrics] for of_set in losses.values()]):
        # Naming the last round as the best keeps every tree, so that any round can be asked for.
        raise EarlyStopException(env.iteration, env.evaluation_result_list)


def _is_stopping(callback: Any) -> bool:
    return hasattr(callback, "stopping_rounds")


def _stopping_callback(fit_params: Mapping[str, Any]) -> Any:
    """The user's early-stopping callback, unless there is none or it is switched off."""
    stopping = filter(_is_stopping, fit_params.get("callbacks") or ())
    return next((callback for callback in stopping if callback.stopping_rounds > 0), None)


class LightGBM(Booster):
    library = "lightgbm"
    seed_names = _ALIASES["seed"]
    round_names = _ALIASES["num_iterations"]
    patience_names = _ALIASES["early_stopping_round"]
    column_options = ("categorical_feature",)
    synonyms = tuple(_ALIASES.values())
    to_sample_rows: ClassVar[Mapping[str, Any]] = {"subsample_freq": 1}

    def other_seeds(self, estimator: Any) -> dict[str, int]:
        settings = (self.setting(estimator, self.names_for(name)) for name in _OTHER_SEEDS)
        return {name: int(seed) for name, seed in settings if seed is not None}

    def ignored_params(self, estimator: Any) -> Collection[str]:
        ignored = ["subsample"] if self._uses_goss(estimator) else []
        if self._choice(estimator, "boosting") in ("rf", "random_forest"):
            ignored.append("learning_rate")
        return ignored

    def depends_on_threads(self, estimator: Any) -> bool:
        # Both draw their random numbers for one block of rows in each thread.
        return self._uses_goss(estimator) or self._is_on(estimator, "use_quantized_grad")

    def global_threads(self, estimator: Any) -> int | None:
        return int(self.value(estimator, "num_threads") or 0)

    def gpus(self, estimator: Any) -> list[int] | None:
        if self._choice(estimator, "device_type") not in ("gpu", "cuda"):
            return None
        params = self.params(estimator)
        if listed := ",".join(map(str, as_list(params.get("gpu_device_id_list")))):
            return [int(number) for number in listed.split(",")]
        if (n_gpus := int(params.get("num_gpu") or 1)) > 1:
            return list(range(n_gpus))
        return [int(number) for number in as_list(params.get("gpu_device_id")) if int(number) >= 0]

    def patience(self, estimator: Any, fit_params: Mapping[str, Any]) -> int | None:
        if callback := _stopping_callback(fit_params):
            return int(callback.stopping_rounds)
        return super().patience(estimator, fit_params)

    def stopper_options(self, estimator: Any, fit_params: Mapping[str, Any]) -> dict[str, Any]:
        callback = _stopping_callback(fit_params)
        given = (
            callback.min_delta if callback else self.value(estimator, "early_stopping_min_delta")
        )
        deltas = as_list(given)[: 1 if self._first_metric_only(estimator, fit_params) else None]
        return {"min_delta": deltas} if any(deltas) else {}

    def why_cannot_stop(self, estimator: Any) -> str | None:
        if self._choice(estimator, "boosting") != "dart":
            return None
        return "Dart changes its earlier rounds as it trains. Give it a fixed number of rounds."

    def kinds(self, estimator: Any, fit_params: Mapping[str, Any], stops: bool) -> Iterator[str]:
        if not stops:
            return
        if fit_params.get("init_model") is not None:
            yield "warm starts"
        given = fit_params.get("eval_metric")
        metrics = {*self._metrics(estimator), *as_list(given)}
        if self._first_metric_only(estimator, fit_params):
            other_metric = callable(given) and self._choice(estimator, "metric") not in _NO_METRIC
        else:
            listed_function = not callable(given) and any(map(callable, metrics))
            other_metric = len(metrics) > 1 or (
                listed_function and self.value(estimator, "metric") is None
            )
        if other_metric or self.stopper_options(estimator, fit_params):
            yield "stopping options"

    def relabel(self, estimator: Any, codes: Mapping[Any, int | None]) -> None:
        if isinstance(weights := estimator.class_weight, dict):
            coded = {codes[label]: weight for label, weight in weights.items()}
            estimator.set_params(class_weight={k: w for k, w in coded.items() if k is not None})
        if self._choice(estimator, "objective").startswith(("multiclass", "softmax", "ov")):
            self._remove(estimator, self.names_for("num_class"))
            estimator.set_params(num_class=count_present(codes))

    def configure(self, estimator: Any, threads: int) -> None:
        unset = [name for name, value in self.params(estimator).items() if value is None]
        unset_rounds = set(unset) & set(self.round_names)
        self._remove(estimator, [*self.names_for("num_threads"), *unset_rounds])
        estimator.set_params(n_jobs=threads)
        if self.value(estimator, "verbosity") is None:
            estimator.set_params(verbosity=-1)

    def input_tags(
        self, estimator: Any, columns: Sequence[Hashable], fit_params: Mapping[str, Any]
    ) -> InputTags:
        return InputTags("category", gaps=True, infinities=True, plain_names=True, floats=True)

    def fit(self, estimator: Any, training: Training) -> None:
        X, y, weights = training.train
        options = {"sample_weight": weights, **training.fit_params}
        self._remove(estimator, self.patience_names)
        options["callbacks"] = [
            callback for callback in options.get("callbacks") or () if not _is_stopping(callback)
        ]
        if training.stopper:
            tables, ys, set_weights = zip(*training.watched, strict=True)
            if "eval_X" in inspect.signature(estimator.fit).parameters:
                options |= {"eval_X": tables, "eval_y": ys}
            else:
                options["eval_set"] = list(zip(tables, ys, strict=True))
            options["eval_sample_weight"] = list(set_weights)
            metrics = self._choose_metrics(estimator, training.fit_params)
            options["callbacks"].append(partial(_stop, training.stopper, metrics))
        estimator.fit(X, y, **options)

    def predict(
        self, estimator: Any, method: str, X: Table, rounds: int | None, threads: int
    ) -> Any:
        return getattr(estimator, method)(X, **({"num_iteration": rounds} if rounds else {}))

    def _choose_metrics(self, estimator: Any, fit_params: Mapping[str, Any]) -> slice:
        """Set up the metrics, and return which of each round's results decide when to stop."""
        if self._first_metric_only(estimator, fit_params):
            return slice(1)
        given = fit_params.get("eval_metric")
        deltas = self.stopper_options(estimator, fit_params).get("min_delta", 0)
        if given and self.value(estimator, "metric") is None and np.size(deltas) == 1:
            # LightGBM would add the objective's metric, which the user did not ask to stop on.
            estimator.set_params(metric="None")
        # A lone function may report several results, and is judged by its last.
        return slice(-1, None) if callable(given) and not self._metrics(estimator) else slice(None)

    def _metrics(self, estimator: Any) -> list[str]:
        """The metrics that the parameters name."""
        names = ",".join(as_list(self.value(estimator, "metric"))).lower().split(",")
        return [name for name in names if name and name not in _NO_METRIC]

    def _first_metric_only(self, estimator: Any, fit_params: Mapping[str, Any]) -> bool:
        if callback := _stopping_callback(fit_params):
            return bool(callback.first_metric_only)
        return self._is_on(estimator, "first_metric_only")

    def _uses_goss(self, estimator: Any) -> bool:
        return any(
            self._choice(estimator, name) == "goss" for name in ("boosting", "data_sample_strategy")
        )

    def _is_on(self, estimator: Any, name: str) -> bool:
        return self._choice(estimator, name) in ("true", "+", "1")

    def _choice(self, estimator: Any, name: str) -> str:
        """A parameter as LightGBM reads it: as text in lower case, which is empty if unset."""
        value = self.value(estimator, name)
        return "" if value is None else str(value).lower()

    def _remove(self, estimator: Any, names: Collection[str]) -> None:
        """Take out keyword arguments. Left as None, they would still override their aliases."""
        self.clear(estimator, names)
        for name in names:
            estimator._other_params.pop(name, None)


ADAPTER = LightGBM()
