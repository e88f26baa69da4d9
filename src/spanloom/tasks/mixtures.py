"""Expands a mixture, which may contain other mixtures, into its tasks and their sampling probabilities."""

from collections import defaultdict
from collections.abc import Mapping

from spanloom.errors import SettingError
from spanloom.tasks.mixture_settings import MixtureSettings

Mixtures = Mapping[str, MixtureSettings]


def expand_mixture(name: str, mixtures: Mixtures, parents: tuple[str, ...] = ()) -> list[str]:
    """Return `name`, followed by all the tasks and mixtures nested in it."""
    if name in parents:
        raise SettingError(f"mixtures.{parents[-1]}.tasks", f"{name} contains itself: {' > '.join([*parents, name])}.")
    children = mixtures[name].tasks if name in mixtures else []
    nested = [member for child in children for member in expand_mixture(child, mixtures, (*parents, name))]
    return list(dict.fromkeys([name, *nested]))


def tasks_in(name: str, mixtures: Mixtures) -> list[str]:
    return [member for member in expand_mixture(name, mixtures) if member not in mixtures]


def task_probabilities(name: str, mixtures: Mixtures, sizes: Mapping[str, int]) -> dict[str, float]:
    """Return each task's sampling probability. A task with no training rows is only evaluated, and is left out."""
    if name not in mixtures:
        return {name: 1.0} if sizes.get(name) else {}
    mixture = mixtures[name]
    nested = {child: task_probabilities(child, mixtures, sizes) for child in mixture.tasks}
    rates = {child: _rate(mixture, child, sum(sizes[t] for t in tasks)) for child, tasks in nested.items() if tasks}
    probabilities: dict[str, float] = defaultdict(float)
    for child, rate in rates.items():
        if rate:
            for task, probability in nested[child].items():
                probabilities[task] += probability * rate / sum(rates.values())
    return dict(probabilities)


def _rate(mixture: MixtureSettings, child: str, size: int) -> float:
    """Return the unnormalized sampling weight of a member of `mixture` that has `size` training rows."""
    if isinstance(mixture.rates, dict):
        return mixture.rates[child]
    if mixture.rates == "equal":
        return 1.0
    return float(min(size, mixture.cap or size) ** (1 / (mixture.temperature or 1)))
