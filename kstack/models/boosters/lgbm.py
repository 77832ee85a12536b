"""LightGBM."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from lightgbm.callback import EarlyStopException

from kstack.messages import KstackError
from kstack.models.boosters.base import Booster, Training
from kstack.models.prepare import Diet
from kstack.models.stopping import Stopper

_THREADS = ("num_threads", "num_thread", "nthread", "nthreads")


def _stop(stopper: Stopper, own_function: bool, env: Any) -> None:
    # The first metric decides: the one in fit_params, else in the parameters, else the objective.
    # The user's own function is listed last.
    losses: dict[str, float] = {}
    for rows, _, value, maximised, *_ in env.evaluation_result_list:
        if own_function or rows not in losses:
            losses[rows] = -value if maximised else value
    if not losses:
        raise KstackError("Early stopping needs a metric. Set LightGBM's metric= parameter.")
    if stopper.done(list(losses.values())):
        # Naming the last round as the best keeps every tree, so that any round can be asked for.
        raise EarlyStopException(env.iteration, env.evaluation_result_list)


class LightGBM(Booster):
    library = "lightgbm"
    # An alias beats the named parameter, so the aliases come first.
    seed_names = ("seed", "random_seed", "random_state")
    round_names = (
        *("num_iterations", "num_iteration", "n_iter", "num_tree", "num_trees", "num_round"),
        *("num_rounds", "nrounds", "num_boost_round", "max_iter", "n_estimators"),
    )
    patience_names = (
        *("early_stopping_round", "early_stopping_rounds", "early_stopping", "n_iter_no_change"),
    )
    column_options = ("categorical_feature",)
    synonyms = (
        ("eta", "shrinkage_rate", "learning_rate"),
        ("num_leaf", "max_leaves", "max_leaf", "max_leaf_nodes", "num_leaves"),
        ("min_data_in_leaf", "min_data", "min_samples_leaf", "min_child_samples"),
        ("min_sum_hessian_in_leaf", "min_sum_hessian", "min_hessian", "min_child_weight"),
        ("min_gain_to_split", "min_split_gain"),
        ("bagging_fraction", "sub_row", "bagging", "subsample"),
        ("bagging_freq", "subsample_freq"),
        ("feature_fraction", "sub_feature", "colsample_bytree"),
        ("lambda_l1", "l1_regularization", "reg_alpha"),
        ("lambda_l2", "lambda", "l2_regularization", "reg_lambda"),
    )
    to_sample_rows: ClassVar[Mapping[str, Any]] = {"subsample_freq": 1}

    def can_sample_rows(self, estimator: Any) -> bool:
        return "goss" not in map(str, self.params(estimator).values())

    def device(self, estimator: Any) -> str:
        params = self.params(estimator)
        named: Sequence[int] = range(params["num_gpu"]) if params.get("num_gpu", 1) > 1 else ()
        named = [params["gpu_device_id"]] if params.get("gpu_device_id", -1) >= 0 else named
        return f"{self.setting(estimator, ('device_type', 'device'))[1]}:{list(named)}"

    def patience(self, estimator: Any, fit_params: Mapping[str, Any]) -> int | None:
        own = [one for one in fit_params.get("callbacks") or () if hasattr(one, "stopping_rounds")]
        return int(own[0].stopping_rounds) if own else super().patience(estimator, fit_params)

    def can_rewind(self, estimator: Any) -> bool:
        return str(self.setting(estimator, ("boosting", "boost", "boosting_type"))[1]) != "dart"

    def relabel(self, estimator: Any, codes: Mapping[Any, int | None]) -> None:
        if isinstance(weights := estimator.class_weight, dict):
            coded = {codes[label]: weight for label, weight in weights.items()}
            estimator.set_params(class_weight={k: w for k, w in coded.items() if k is not None})

    def configure(self, estimator: Any, threads: int) -> None:
        self.clear(estimator, _THREADS)
        estimator.set_params(n_jobs=threads)
        if self.setting(estimator, ("verbose", "verbosity"))[1] is None:
            estimator.set_params(verbosity=-1)

    def diet(
        self, estimator: Any, columns: Sequence[Hashable], fit_params: Mapping[str, Any]
    ) -> Diet:
        return Diet("category", gaps=True, infinities=True, plain_names=True, floats=True)

    def fit(self, estimator: Any, training: Training) -> None:
        X, y, weights = training.train
        options = {"sample_weight": weights, **training.fit_params}
        given = options.get("callbacks") or ()
        options["callbacks"] = [one for one in given if not hasattr(one, "stopping_rounds")]
        if training.stopper:
            tables, ys, set_weights = zip(*training.watched, strict=True)
            if "eval_X" in inspect.signature(estimator.fit).parameters:
                options |= {"eval_X": tables, "eval_y": ys}
            else:
                options["eval_set"] = list(zip(tables, ys, strict=True))
            options["eval_sample_weight"] = list(set_weights)
            own_function = callable(options.get("eval_metric"))
            options["callbacks"].append(partial(_stop, training.stopper, own_function))
        estimator.fit(X, y, **options)

    def at_round(self, rounds: int | None, threads: int) -> dict[str, Any]:
        return {"num_iteration": rounds} if rounds else {}


ADAPTER = LightGBM()
