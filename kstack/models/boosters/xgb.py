"""XGBoost."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from xgboost.callback import EarlyStopping, TrainingCallback

from kstack.models.boosters.base import Booster, Training
from kstack.models.prepare import Diet
from kstack.models.stopping import Stopper

_MAXIMISED = ("auc", "aucpr", "pre", "map", "ndcg")


class _Stop(TrainingCallback):
    def __init__(self, stopper: Stopper, own: EarlyStopping | None) -> None:
        super().__init__()
        self.stopper = stopper
        self.metric, self.maximise = (own.metric_name, own.maximize) if own else (None, None)

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        # As in XGBoost's own early stopping, the last metric decides unless one is named.
        name = self.metric or list(next(iter(evals_log.values())))[-1]
        usual = name.partition("@")[0] in _MAXIMISED or name.endswith("_score")
        sign = -1 if (usual if self.maximise is None else self.maximise) else 1
        return self.stopper.done([sign * metrics[name][-1] for metrics in evals_log.values()])


def _own_stop(estimator: Any) -> EarlyStopping | None:
    return next((one for one in estimator.callbacks or () if isinstance(one, EarlyStopping)), None)


class XGBoost(Booster):
    library = "xgboost"
    seed_names = ("seed", "random_state")
    round_names = ("n_estimators",)
    patience_names = ("early_stopping_rounds",)
    column_options = ("monotone_constraints", "interaction_constraints")
    synonyms = (
        ("eta", "learning_rate"),
        ("min_split_loss", "gamma"),
        ("alpha", "reg_alpha"),
        ("lambda", "reg_lambda"),
    )

    def patience(self, estimator: Any, fit_params: Mapping[str, Any]) -> int | None:
        own = _own_stop(estimator)
        return own.rounds if own else super().patience(estimator, fit_params)

    def can_rewind(self, estimator: Any) -> bool:
        params = self.params(estimator)
        dropping = params.get("rate_drop") or params.get("one_drop")
        return params.get("booster") in (None, "gbtree") and not dropping

    def configure(self, estimator: Any, threads: int) -> None:
        self.clear(estimator, ["nthread"])
        estimator.set_params(n_jobs=threads, verbosity=estimator.verbosity or 0)

    def diet(
        self, estimator: Any, columns: Sequence[Hashable], fit_params: Mapping[str, Any]
    ) -> Diet:
        if estimator.booster == "gblinear":
            return Diet("indicators", gaps=True, plain_names=True)
        exact = estimator.tree_method == "exact"
        return Diet("code" if exact else "category", gaps=True, plain_names=True)

    def fit(self, estimator: Any, training: Training) -> None:
        X, y, weights = training.train
        options = {"sample_weight": weights, "verbose": False, **training.fit_params}
        estimator.set_params(enable_categorical=estimator.tree_method != "exact")
        callbacks = [one for one in estimator.callbacks or () if not isinstance(one, EarlyStopping)]
        if training.stopper:
            callbacks.append(_Stop(training.stopper, _own_stop(estimator)))
            options["eval_set"] = [(part.X, part.y) for part in training.watched]
            options["sample_weight_eval_set"] = [part.weights for part in training.watched]
        estimator.set_params(callbacks=callbacks or None).fit(X, y, **options)

    def at_round(self, rounds: int | None, threads: int) -> dict[str, Any]:
        return {"iteration_range": (0, rounds)} if rounds else {}


ADAPTER = XGBoost()
