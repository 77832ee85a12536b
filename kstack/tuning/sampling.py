"""What to try next. It follows from the seed and the earlier trials, never from timing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial, TrialState, create_trial

from kstack.combiners.base import Combiner
from kstack.engine.fingerprint import digest
from kstack.exceptions import KstackError
from kstack.members.introspection import describe
from kstack.members.model import Model
from kstack.members.parameters import get_param
from kstack.tuning.spaces import BuiltIn, Range, Space

Choice = TypeVar("Choice")

#: The sampler draws at random until it has seen this many trials.
_RANDOM_TRIALS = 8
#: How often to draw for a setting that has not been tried, before taking the space for used up.
_DRAWS = 200


@dataclass(frozen=True)
class Proposal:
    """A trial's values as Optuna has them, and the parameters that the space made of them."""

    params: dict[str, object]
    distributions: dict[str, BaseDistribution]
    settings: Mapping[str, object]
    user_attrs: dict[str, object]


class _Trial:
    """What a space is handed: a trial that also takes choices which JSON cannot hold."""

    def __init__(self, trial: BaseTrial, number: int) -> None:
        self._trial, self.number = trial, number

    def __getattr__(self, name: str) -> object:
        return getattr(self._trial, name)

    def suggest_categorical(self, name: str, choices: Sequence[Choice]) -> Choice:
        labels = [_label(choice, k) for k, choice in enumerate(choices)]
        return choices[labels.index(self._trial.suggest_categorical(name, labels))]


def _label(choice: object, position: int) -> str | float | None:
    """A choice as Optuna stores it."""
    if isinstance(choice, str | int | float | None):
        return choice
    return f"{position}: {describe(choice)}"


def n_known_trials(number: int) -> int:
    """How many of the first trials a proposal learns from.

    It goes without the latest few, so that those can still be running, on any number of cores.
    """
    known = number - 3 - number // 10
    return known if known >= _RANDOM_TRIALS else 0


class Sampler:
    """Proposes each trial's parameters with Optuna's TPE, seeded by the trial's number."""

    def __init__(self, space: Space, seed: int, direction: StudyDirection) -> None:
        self._space, self._seed = space, seed
        # A pruned trial goes in here with its estimated score, which tells the sampler more.
        self._sampler_study = optuna.create_study(direction=direction)
        self._learned = 0

    def propose(
        self, number: int, history: Sequence[FrozenTrial], tried: Sequence[Mapping[str, object]]
    ) -> Proposal | None:
        """A setting that is not among ``tried``, or None if there seems to be none."""
        for trial in history[self._learned : n_known_trials(number)]:
            # Trial 0 may lie outside the space, and then has only some of its values.
            has_all_params = trial.number or trial.params.keys() == history[1].params.keys()
            if trial.value is not None and has_all_params:
                self._sampler_study.add_trial(
                    create_trial(
                        value=trial.value, params=trial.params, distributions=trial.distributions
                    )
                )
            self._learned += 1
        for draw in range(_DRAWS):
            seed = int(digest(self._seed, number, draw)[:8], 16)
            self._sampler_study.sampler = (
                TPESampler(n_startup_trials=_RANDOM_TRIALS, multivariate=True, seed=seed)
                if draw < 3
                else RandomSampler(seed)
            )
            asked = self._sampler_study.ask()
            try:
                settings = self.settings(asked, number)
            except optuna.TrialPruned:  # The space itself turns this setting down.
                continue
            finally:
                # As failed, so that the sampler ignores it until it has a score.
                self._sampler_study.tell(asked, state=TrialState.FAIL)
            proposal = Proposal(asked.params, asked.distributions, settings, asked.user_attrs)
            if proposal.params not in tried:
                return proposal
        return None

    def settings(self, trial: BaseTrial, number: int) -> Mapping[str, object]:
        settings = self._space(_Trial(trial, number))
        if not isinstance(settings, Mapping) or not trial.params:
            raise KstackError(
                "space(trial) must return a dict of parameters, drawn with trial.suggest_float, "
                f"suggest_int or suggest_categorical. It returned {settings!r}."
            )
        return settings

    def replay(self, trial: FrozenTrial) -> Mapping[str, object]:
        """The parameters of a stored trial."""
        return self.settings(FixedTrial(trial.params), trial.number) if trial.number else {}

    def as_given(self, member: Model | Combiner) -> Proposal:
        """Trial 0, with those of the member's own values that lie in the space."""
        example = self.propose(0, [], [])
        if example is None:
            raise KstackError("space(trial) raised TrialPruned for every setting that was drawn.")
        params, built_in = {}, isinstance(self._space, BuiltIn)
        # A space that also sets something else does not hold the member, whatever its values.
        more = {
            name: value for name, value in example.settings.items() if name not in example.params
        }
        inside = built_in or all(describe(get_param(member, k)) == describe(more[k]) for k in more)
        if not inside:
            return Proposal({}, {}, {}, {})
        for name, distribution in example.distributions.items():
            value = get_param(member, name)
            dimension = self._space.dimensions[name] if isinstance(self._space, BuiltIn) else None
            if isinstance(dimension, Range):
                value = dimension.default if value is None else value
                if name.endswith("subsample") and not all(get_param(member, k) for k in more):
                    value = 1.0  # It has no effect without the space's fixed settings.
            elif dimension and value in dimension:
                value = _label(value, dimension.index(value))
            elif example.settings.get(name) != example.params[name]:
                continue  # The space works something else out from it.
            try:
                create_trial(value=0, params={name: value}, distributions={name: distribution})
            except (ValueError, TypeError):
                continue
            params[name] = value
        return Proposal(params, {name: example.distributions[name] for name in params}, {}, {})
