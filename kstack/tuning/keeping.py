"""Which further trials of a study are worth a place beside the winner."""

from collections.abc import Sequence

from optuna.trial import FrozenTrial

from kstack.combiners.base import Combiner
from kstack.combiners.weights import BestWeights
from kstack.models.model import Model
from kstack.problem.predictions import Predictions
from kstack.tuning.judge import blend
from kstack.tuning.race import Race, Runner

#: A trial with less weight than this in the blend is not worth a member.
_LEAST_WEIGHT = 0.02


def worth_keeping(
    race: Race,
    trials: Sequence[FrozenTrial],
    best: FrozenTrial,
    others: Sequence[Predictions],
    keep: int,
) -> dict[str, Model | Combiner]:
    """The trials with the most weight in a blend with the winner and the rest of the level.

    The race drops most trials that differ from the winner, and those are the ones that add to
    it. So each is weighed on the split that it ran first, and the likely ones then run the rest.
    """
    scored = [trial for trial in trials if trial.value is not None and trial.number != best.number]
    numbers = {race.runner_of(trial): trial.number for trial in scored}
    winner = race.finish([race.runner_of(best)], race.n_laps)
    # Unlike a metric that moves in steps, log loss gives each member its due.
    combiner = BestWeights(None if race.judge.inputs.problem.task == "regression" else "logloss")

    def weigh(among: Sequence[Runner], splits: Sequence[int]) -> dict[Runner, float]:
        own = [race.judge.alone(one.plan, race.ledger.fits, splits) for one in (*winner, *among)]
        weights = blend([*others, *own], combiner).weights
        assert weights is not None
        return dict(zip(among, weights.iloc[len(weights) - len(among) :], strict=True))

    def heaviest(weights: dict[Runner, float], most: int) -> list[Runner]:
        ranked = sorted(weights, key=lambda one: -weights[one])
        return [one for one in ranked[:most] if weights[one] >= _LEAST_WEIGHT]

    started, first = race.finish(list(numbers), 1), dict[Runner, float]()
    for split in range(race.n_laps):
        first |= weigh([one for one in started if one.first(1) == [split]], [split])
    likely = race.finish(heaviest(first, 2 * keep), race.n_laps)
    kept = heaviest(weigh(likely, range(race.n_laps)), keep)
    return {f"{race.name}_{numbers[one]}": one.member for one in kept}
